"""`softfuse demo`."""

import time
from functools import partial

import torch

from softfuse import cache, driver
from softfuse.problem import HOPPER
from softfuse.pytorch import accuracy
from softfuse.pytorch.api import explain, matmul_softmax
from softfuse.pytorch.timing import gpu_microseconds
from softfuse.render import render

BATCH, LENGTH, DEPTH = 16, 4096, 64
SCALE = DEPTH**-0.5


def run_demo() -> None:
    runs = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    q, k = torch.randn(2, BATCH, LENGTH, DEPTH, dtype=torch.float16, device="cuda" if runs else "meta")
    explanation = explain(matmul_softmax, q, k.mT, scale=SCALE)
    assert explanation.config
    print(f"softmax(q @ k.mT / {1 / SCALE:g}) for float16 q and k of shape {list(q.shape)}\n{explanation}", flush=True)

    start = time.perf_counter()
    device = driver.gpu(q.device.index).device if runs else HOPPER
    cubin = cache.cubin(explanation.config, device.architecture)
    lines = render(explanation.config).count("\n")
    seconds = time.perf_counter() - start
    print(f"Generated {lines} lines of CUDA, and had their {len(cubin) // 1024} KB cubin in {seconds:.1f} s.")
    if not runs:
        print("PyTorch sees no Ampere or newer GPU here, so nothing was run. `softfuse info` says what is missing.")
        return

    out = matmul_softmax(q, k.mT, scale=SCALE)
    assert isinstance(out, torch.Tensor)
    worst = max(accuracy.check(out[i], matmul_softmax, q[i], k[i].mT, scale=SCALE) for i in range(BATCH))
    print(f"Checked against float64: the worst error is {worst:.0%} of what is allowed.")

    def eager() -> torch.Tensor:
        return torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=SCALE).softmax(-1)

    ours, theirs = (gpu_microseconds([call] * 3) for call in (partial(matmul_softmax, q, k.mT, scale=SCALE), eager))
    print(
        f"On {device.name}: softfuse {ours:.0f} us, eager PyTorch {theirs:.0f} us, a speed-up of {theirs / ours:.1f}x."
    )
