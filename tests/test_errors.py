"""Bad input names the argument, and nothing is written."""

from dataclasses import replace

import pytest
import torch

import softfuse
from softfuse.operations import choose
from softfuse.problem import HOPPER
from softfuse.pytorch.api import describe_call
from softfuse.pytorch.lower import lower


def half(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.float16, device=device)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a must be a torch.Tensor, not list"),
        ({"b": None}, TypeError, "b must be a torch.Tensor"),
        ({"a": half(8)}, ValueError, r"a has shape \[8\]"),
        ({"b": half(6, 8)}, ValueError, r"\.mT"),
        ({"b": half(3, 8, 6)}, ValueError, "do not broadcast"),
        ({"a": half(2, 4, 8).double()}, TypeError, "a has dtype torch.float64"),
        ({"b": half(8, 6).bfloat16()}, TypeError, "b has dtype torch.bfloat16, but must be torch.float16"),
        ({"b": half(8, 6, device="meta")}, ValueError, "b is on meta"),
        ({"bias": half(4, 6).to_sparse()}, TypeError, "bias must be a dense"),
        ({"scale": float("inf")}, ValueError, "scale must be finite"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"scale": "2"}, TypeError, "scale must be a number"),
        ({"scale": half(1)}, ValueError, "scale has shape"),
        ({"bias_scale": half()}, TypeError, "bias_scale must be a number"),
        ({"bias": half(5)}, ValueError, r"bias has shape \[5\], but must broadcast to \[2, 4, 6\]"),
        ({"bias": half(1, 2, 4, 6)}, ValueError, "bias has shape"),
        ({"bias": half(6).bfloat16()}, TypeError, "bias has dtype"),
        ({"mask": half(6)}, TypeError, "mask has dtype torch.float16, but must be torch.bool"),
        ({"lengths": half(2)}, TypeError, "lengths has dtype"),
        ({"lengths": half(4).int()}, ValueError, "lengths has shape .* first axis"),
        ({"sink": half(6)}, ValueError, "sink has shape"),
        ({"causal": "lower"}, ValueError, "causal must be one of"),
        ({"causal": "bottom_right", "lengths": half(2).int()}, ValueError, "cache_end"),
        ({"log": "yes"}, TypeError, "log must be True or False"),
        ({"strategy": "fast"}, ValueError, "strategy must be one of"),
        ({"score_mod": abs}, TypeError, "score_mod"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be"),
        ({"out_dtype": torch.float32}, TypeError, "out has dtype"),
        ({"out": half(2, 4, 7)}, ValueError, "out has shape"),
        ({"bias": half(6).requires_grad_()}, ValueError, "bias requires a gradient"),
        ({"b": half(8, 1).expand(8, 2**31)}, ValueError, r"below 2\*\*31"),
    ],
)
def test_bad_arguments(change, error, message):
    out = half(2, 4, 6)
    with pytest.raises(error, match=message):
        softfuse.matmul_softmax(**{"a": half(2, 4, 8), "b": half(8, 6), "out": out} | change)
    assert not out.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 2}, ValueError, "dim=2 is out of range"),
        ({"dim": 1.0}, TypeError, "dim must be an int"),
        ({"dim": 0, "causal": True}, ValueError, "causal needs dim=-1"),
        ({"dim": 0, "lengths": half(4).int()}, ValueError, "lengths needs dim=-1"),
    ],
)
def test_bad_dim(options, error, message):
    with pytest.raises(error, match=message):
        softfuse.softmax(half(4, 6), **options)


def test_overlap_is_refused_even_after_a_call_without_it(device):
    buffer = half(3, 8, 16, device=device)
    softfuse.softmax(buffer[0], out=buffer[2])
    with pytest.raises(ValueError, match="out overlaps x"):
        softfuse.softmax(buffer[0], out=buffer.view(24, 16)[4:12])
    with pytest.raises(ValueError, match="out overlaps a"):
        softfuse.matmul_softmax(buffer[0], half(16, 16, device=device), out=buffer[0])
    with pytest.raises(ValueError, match="out overlaps bias"):
        softfuse.softmax(buffer[1], bias=buffer[0, 0], out=buffer[0])
    assert not buffer[:2].any()


def test_out_needs_an_address_for_each_element(device):
    x, buffer = half(3, 2, device=device), half(16, device=device)
    for strides in [(0, 1), (1, 1), (1, 2)]:
        with pytest.raises(ValueError, match="share memory"):
            softfuse.softmax(x, out=buffer.as_strided((3, 2), strides))
    assert (softfuse.softmax(x, out=buffer.as_strided((3, 2), (2, 3))) == 0.5).all()


def test_interleaved_views_do_not_overlap(device):
    buffer = half(4, 16, device=device)
    softfuse.softmax(buffer[:, :8], out=buffer[:, 8:])
    assert buffer.sum(0).tolist() == [0] * 8 + [0.5] * 8


@pytest.mark.parametrize(
    ("strategy", "n", "k"), [("direct", 513, 64), ("resident", 385, 64), ("resweep", 64, 264), ("exchange", 10**5, 64)]
)
def test_a_strategy_that_cannot_serve(strategy, n, k):
    with pytest.raises(ValueError, match=f"strategy='{strategy}' cannot serve .* 'two_pass'"):
        softfuse.explain("matmul_softmax", half(4, k, device="meta"), half(k, n, device="meta"), strategy=strategy)


@pytest.mark.parametrize(("op", "inputs"), [("softmax", 1), ("matmul_softmax", 2), ("attention", 3)])
def test_a_gpu_before_ampere_is_refused(op, inputs):
    lowered = lower(describe_call(op, (half(1, 1, 8, 8, device="meta"),) * inputs, {}), HOPPER)
    with pytest.raises(ValueError, match=r"Ampere .* 8\.0.* 7\.5"):
        choose(lowered.pieces[0].problem, replace(HOPPER, capability=75))
