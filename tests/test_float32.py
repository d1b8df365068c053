"""float32 operands, with and without TF32."""

import math

import pytest
import torch

import softfuse
from routes import Route, heads, shifted, verified

STRATEGIES = ["auto", "resident", "exchange", "resweep", "two_pass"]
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def precision_restored():
    """monkeypatch would undo it by deleting the attribute, which PyTorch refuses."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture(params=["ieee", "tf32"])
def precision(request):
    torch.backends.cuda.matmul.fp32_precision = request.param


@pytest.fixture(params=STRATEGIES)
def gemm(request):
    return Route(request.param, "cuda", request.param)


@pytest.mark.parametrize(("m", "n", "k"), [(16, 81, 7), (197, 197, 64), (200, 1000, 100)])
def test_sizes(gemm, precision, m, n, k):
    gemm(*gemm.operands((3,), m, min(gemm.fit(n), 200) if gemm.name == "resident" else n, k, torch.float32), scale=0.3)


def test_layouts_and_logit_arguments(gemm, precision):
    n = 120 if gemm.name == "resident" else 600
    a, b = (gemm.randn(2, *shape, dtype=torch.float32) for shape in [(72, 132), (72, n)])
    options = {"bias": shifted(gemm.randn(132, n, dtype=torch.float32), 1), "lengths": gemm.tensor([n, 50])}
    gemm(a.mT, b, scale=0.1, causal="cache_end", return_lse=True, log=True, **options)


@pytest.mark.parametrize("k", [1, 8, 64, 2048])
def test_errors_of_one_sign_do_not_pile_up(precision, k):
    a, b = (1 + torch.rand(shape, device="cuda") / 64 for shape in [(300, k), (600, k)])
    verified(softfuse.matmul_softmax, a, b.mT, scale=4000 / k, return_lse=True)


def test_each_call_follows_the_setting():
    a, b = torch.full((1, 8), 1 + 2**-14, device="cuda"), torch.ones(1, 8, device="cuda").mT
    for setting, logit in [("ieee", 8 + 2**-11), ("tf32", 8), ("ieee", 8 + 2**-11)]:
        torch.backends.cuda.matmul.fp32_precision = setting
        assert softfuse.matmul_softmax(a, b, return_lse=True)[1].item() == logit


def test_infinite_and_greatest_operands(precision):
    b = torch.zeros(4, 8, device="cuda")
    b[:, 0] = torch.tensor([-math.inf, torch.finfo(torch.float32).max, 1, torch.finfo(torch.float32).min])
    a = torch.zeros(2, 8, device="cuda")
    a[:, 0] = torch.tensor([0.5, 0.7])
    assert softfuse.matmul_softmax(a, b.mT).tolist() == [[0, 1, 0, 0]] * 2


@pytest.mark.parametrize(("keys", "depth"), [(49, 32), (197, 64), (700, 72), (300, 128), (90, 256)])
def test_attention(precision, keys, depth):
    inputs = heads("cuda", 150, keys, depth, count=4, key_heads=2, dtype=torch.float32)
    verified(softfuse.attention, *inputs, return_lse=True)
    options = {"bias": torch.randn(150, keys, device="cuda"), "lengths": torch.tensor([keys, 40], device="cuda")}
    verified(softfuse.attention, *inputs, causal=True, return_probs=True, **options)
