"""Writes the example kernels in this folder. A test fails when they are out of date."""

from pathlib import Path

import torch

import softfuse
from softfuse.render import render


def tensor(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


def sources():
    """Each file's name and text."""
    q, weight, squares = tensor(16, 4096, 64), tensor(50257, 768), tensor(128, 12, 64, 64)
    calls = {
        "resident_bias": ("matmul_softmax", (squares, squares.mT), {"bias": squares}),
        "exchange": ("matmul_softmax", (q, q.mT), {"strategy": "exchange"}),
        "resweep": ("matmul_softmax", (q, q.mT), {"strategy": "resweep"}),
        "two_pass_log": ("matmul_softmax", (tensor(4096, 768), weight.mT), {"strategy": "two_pass", "log": True}),
        "direct": ("matmul_softmax", (q[:, :16], q[:, :81].mT), {}),
        "attention_bias": ("attention", (squares,) * 3, {"bias": squares}),
        "softmax_packed": ("softmax", (tensor(4096, 77),), {}),
        "softmax_held": ("softmax", (tensor(4096, 50257),), {}),
    }
    return {
        f"{name}.cu": render(softfuse.explain(op, *args, **kwargs).config) for name, (op, args, kwargs) in calls.items()
    }


if __name__ == "__main__":
    for name, source in sources().items():
        Path(__file__).with_name(name).write_text(source, encoding="utf-8")
