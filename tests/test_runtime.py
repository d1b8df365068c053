"""Streams, graphs, threads and autocast."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import softfuse
from routes import ROUTES
from softfuse.pytorch import accuracy

on_gpu = pytest.mark.parametrize(
    "route", [pytest.param(r, id=r.name, marks=pytest.mark.gpu) for r in ROUTES if r.device == "cuda"]
)


def a_call(route, m=256):
    return route.call(*route.operands((3,), m, route.fit(600)), scale=0.2)


@on_gpu
def test_graph_replay_follows_new_input(route):
    op, inputs, options = a_call(route)
    op(*inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(*inputs, **options)
    for _ in range(2):
        inputs[0].normal_()
        graph.replay()
        accuracy.check(out, op, *inputs, **options)


@on_gpu
def test_repeats_give_the_same_bits(route):
    op, inputs, options = a_call(route, m=20000)
    first = op(*inputs, **options)
    assert all(torch.equal(op(*inputs, **options), first) for _ in range(100))


@on_gpu
def test_each_call_sees_the_one_before(route):
    """Kernels may start early, so a chain of them must still be ordered."""
    n = route.fit(600)
    op, inputs, options = a_call(route)
    chained = stepped = route.randn(3, 256, n)
    for _ in range(20):
        chained = op(*inputs, bias=chained, bias_scale=30.0, **options)
    for _ in range(20):
        stepped = op(*inputs, bias=stepped, bias_scale=30.0, **options)
        torch.cuda.synchronize()
    assert torch.equal(chained, stepped)


@on_gpu
def test_threads_on_their_own_streams_beside_other_work(route):
    calls = [a_call(route, m=20000) for _ in range(4)]
    expected = [op(*inputs, **options) for op, inputs, options in calls]
    busy = route.randn(2048, 2048)
    torch.cuda.synchronize()

    def work(index):
        op, inputs, options = calls[index]
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [(op(*inputs, **options), busy + busy)[0] for _ in range(10)]
            return all(torch.equal(result, expected[index]) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@on_gpu
def test_first_cuda_work_of_a_new_thread(route):
    op, inputs, options = a_call(route)
    out = op(*inputs, **options)
    expected = op(*inputs, **options, out=out).clone()
    out.zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(op, *inputs, **options, out=out).result()
    assert torch.equal(out, expected)


@on_gpu
def test_no_call_synchronises(route):
    op, inputs, options = a_call(route)
    options |= {"scale": route.tensor(0.2), "lengths": route.tensor([5, 100, 200])}
    op(*inputs, **options)
    torch.cuda._sleep(2 * 10**9)
    op(*inputs, **options)
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_first_call_inside_a_capture_with_a_cold_cache(tmp_path):
    script = """
import torch, softfuse
from softfuse.pytorch import accuracy
a, b = torch.randn(2, 600, 64, device="cuda", dtype=torch.float16)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = softfuse.matmul_softmax(a, b.mT)
graph.replay()
accuracy.check(out, softfuse.matmul_softmax, a, b.mT)
"""
    environment = os.environ | {"SOFTFUSE_CACHE_DIR": str(tmp_path)}
    for compiles in (True, False):
        run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        assert ("compiling" in run.stderr) == compiles


def test_autocast_casts_the_operands_only(device):
    a, b, bias = (torch.randn(shape, device=device) for shape in [(16, 64), (64, 24), (16, 24)])
    with torch.autocast(device, torch.bfloat16):
        out = softfuse.matmul_softmax(a, b, bias=bias)
        assert softfuse.softmax(out).dtype == torch.float32
    assert torch.equal(out, softfuse.matmul_softmax(a.bfloat16(), b.bfloat16(), bias=bias))


def test_out_counts_as_a_write(device):
    weight = torch.ones(4, 8, device=device, requires_grad=True)
    x = torch.randn(4, 8, device=device)
    loss = (weight * x).sum()
    softfuse.softmax(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    with torch.inference_mode():
        x = torch.randn(4, 8, device=device)
        expected = softfuse.softmax(x)
        assert torch.equal(softfuse.softmax(x, out=x), expected)


def test_inside_a_compiled_function(device):
    x = torch.randn(4, 8, device=device)
    compiled = torch.compile(lambda x: softfuse.softmax(x + 1) * 2, backend="eager")
    assert torch.equal(compiled(x), softfuse.softmax(x + 1) * 2)


def test_cpu_gradients_are_right_for_hidden_rows_too():
    shapes = [(2, 3, 4), (4, 5), (3, 5)]
    a, b, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    out, lse = softfuse.matmul_softmax(a, b, bias=bias, lengths=torch.tensor([0, 5]), return_lse=True)
    got = torch.autograd.grad(out.square().sum() + lse[1].sum(), (a, b, bias))
    logits = a[1] @ b + bias
    expected = torch.autograd.grad(logits.softmax(-1).square().sum() + logits.logsumexp(-1).sum(), (a, b, bias))
    torch.testing.assert_close(got, expected)


@pytest.mark.gpu
def test_a_warm_call_does_not_hide_the_need_for_a_gradient():
    x = torch.randn(4, 8, device="cuda")
    needy = x.clone().requires_grad_()
    with torch.no_grad():
        softfuse.softmax(x, bias=needy)
    assert softfuse.softmax(x, bias=needy).requires_grad
    with torch.autograd.forward_ad.dual_level():
        softfuse.softmax(x)
        with pytest.raises(ValueError, match="x has a tangent"):
            softfuse.softmax(torch.autograd.forward_ad.make_dual(x, x))
