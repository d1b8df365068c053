"""Gradients against float64 autograd, and the operators under opcheck, torch.compile and torch.export."""

import math

import pytest
import torch

import softfuse
from routes import heads
from softfuse import compiler, mods
from softfuse.operations import choose
from softfuse.problem import HOPPER
from softfuse.pytorch import api, operators, reference
from softfuse.pytorch.lower import lower
from softfuse.pytorch.request import check
from softfuse.render import render

OPS = ["softmax", "matmul_softmax", "attention"]


@pytest.fixture(autouse=True)
def through_the_operators(monkeypatch, request):
    """CPU calls otherwise use PyTorch's own autograd. This way they test the backward pass too."""
    if "compile" not in request.node.name:
        monkeypatch.setattr(api, "_run", lambda op, *arguments: operators.call(op, *api._gather(op, *arguments)))


def inputs_of(op, device, m=37, n=45, dtype=torch.float32):
    q, k, v = heads(device, m, n, 16, count=4, key_heads=2 if op == "attention" else 4, dtype=dtype)
    return (q @ k.mT / 4,) if op == "softmax" else (q, k, v) if op == "attention" else (q, k[:1].mT)


def in_float64(op, inputs, options):
    request = api.describe_call(op, inputs, options)
    result, lse = reference.normalize(request, reference.logits(request, torch.float64))
    out = reference.mix(request, result) if op == "attention" else result
    return [out, *[lse] * request.return_lse, *[result] * request.return_probs]


def assert_gradients(op, inputs, options, wanted=None, used=slice(None)):
    tensors = [t for t in (*inputs, *options.values()) if isinstance(t, torch.Tensor) and t.is_floating_point()]
    wanted = [tensor.requires_grad_() for tensor in wanted or tensors]
    results = getattr(softfuse, op)(*inputs, **options)
    results = list(results) if isinstance(results, tuple) else [results]
    weights = [torch.randn_like(result).where(result.isfinite(), 0) for result in results]
    got = torch.autograd.grad(results[used], wanted, weights[used])
    expected = torch.autograd.grad(in_float64(op, inputs, options)[used], wanted, [w.double() for w in weights[used]])
    tolerance = max(4 * torch.finfo(inputs[0].dtype).eps, 2e-5)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == theirs.dtype and ours.shape == theirs.shape
        assert (ours.double() - theirs).abs().max() <= tolerance * theirs.abs().max()


def logit_arguments(device):
    return {
        "scale": torch.tensor(0.3, device=device),
        "bias": torch.randn(4, 1, 45, device=device),
        "bias_scale": -2.0,
        "sink": torch.randn(4, 1, 1, device=device),
        "lengths": torch.tensor([45, 20], device=device),
        "causal": "cache_end",
        "return_lse": True,
    }


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_plain(device, op, dtype):
    assert_gradients(op, inputs_of(op, device, dtype=dtype), {"scale": 0.25})


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("more", [False, True])
def test_every_logit_argument_and_result(device, op, more):
    options = logit_arguments(device) | {"return_probs" if op == "attention" else "log": more}
    assert_gradients(op, inputs_of(op, device), options)


@pytest.mark.parametrize("op", OPS)
def test_only_the_logsumexp_is_used_and_only_the_bias_wants_one(device, op):
    options = logit_arguments(device)
    assert_gradients(op, inputs_of(op, device), options, [options["bias"]], slice(1, 2))


@pytest.mark.parametrize("op", OPS)
def test_score_mod_and_the_tensors_it_reads(device, op):
    inputs, table = inputs_of(op, device), torch.randn(32, 4, device=device)
    score_mod = mods.compose(mods.soft_cap(2), mods.t5_bias(table, row_offset=8), mods.sliding_window(9, row_offset=8))
    assert_gradients(op, inputs, {"score_mod": score_mod, "scale": 0.5}, [*inputs, table])


def test_every_step_has_its_slope(device):
    gain = torch.tensor(0.7, device=device)

    def score_mod(x, batch, head, row, column):
        size = 1 + x.abs()
        first = (-x).exp2().clamp(max=9) + size.log() * size.log2() - size.sqrt() / size**gain + (x.floor() * 0).float()
        return torch.where(column % 2 == 0, first, torch.maximum(x.sigmoid().exp(), x) * gain)

    inputs = inputs_of("softmax", device)
    assert_gradients("softmax", inputs, {"score_mod": score_mod}, [*inputs, gain])


@pytest.mark.parametrize(
    "shape",
    [(5, 1), (301, 10), (9, 77), (70, 64), (3, 1025), (4, 4096), (2, 70001), (40, 9000), (70, 9001), (33, 150, 7), ()],
)
@pytest.mark.parametrize("log", [False, True])
def test_rows_of_every_kind(device, shape, log):
    x = torch.randn(shape, device=device).bfloat16() if shape[:1] == (4,) else torch.randn(shape, device=device)
    assert_gradients("softmax", (x,), {"dim": min(1, len(shape)), "log": log, "return_lse": True})


@pytest.mark.parametrize("op", OPS)
def test_what_is_hidden_gets_zero_whatever_it_holds(device, op):
    inputs, lengths = inputs_of(op, device), torch.tensor([30, 0], device=device)

    def gradients():
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(getattr(softfuse, op)(*leaves, lengths=lengths).square().sum(), leaves)

    clean = gradients()
    for tensor in inputs[op != "softmax" :]:
        tensor.narrow(2 if op == "attention" else 3, 30, 15).fill_(math.nan)
    inputs[0][1] = math.nan
    assert all(map(torch.equal, gradients(), clean)) and clean[0][0].any() and not clean[0][1].any()


def test_a_second_derivative_is_refused(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    (first,) = torch.autograd.grad(softfuse.softmax(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        first.sum().backward()


@pytest.mark.parametrize("op", OPS)
def test_opcheck(device, op, monkeypatch):
    operator, calls = operators._OPERATORS[op], []
    monkeypatch.setitem(operators._OPERATORS, op, lambda *arguments: calls.append(arguments) or operator(*arguments))
    inputs = [tensor.requires_grad_() for tensor in inputs_of(op, device)]
    getattr(softfuse, op)(*inputs)
    options = logit_arguments(device) | {
        "causal": False,
        "score_mod": mods.alibi(torch.rand(4, device=device), row_offset=1),
    }
    options["bias"].requires_grad_()
    results = getattr(softfuse, op)(*inputs, **options)
    for arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    results, wanted = [result.detach() for result in results], [True] * len(inputs) + [False, True] + [False] * 4
    with torch.no_grad():
        arguments = op, results, results, wanted, *calls[1]
        torch.library.opcheck(operators._BACKWARD, arguments, test_utils=("test_schema", "test_faketensor"))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cap = mods.soft_cap(5.0)

    def forward(self, q, k, lengths):
        mixed, lse = softfuse.attention(q, k, k, lengths=lengths, return_lse=True, score_mod=self.cap)
        maps = softfuse.matmul_softmax(mixed, k.mT, scale=0.5, causal=True, sink=lse[..., None])
        return softfuse.softmax(maps * 3, 1, log=True)


def model_inputs(device, batch, m, n):
    return *heads(device, m, n, 16, batch, dtype=torch.float32)[:2], torch.full((batch,), n - 2, device=device)


def test_compile_takes_one_dynamic_graph_forward_and_backward(device):
    torch.compiler.reset()
    compiled = torch.compile(
        Model(), fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for turn, sizes in enumerate([(3, 9, 20), (5, 33, 70)]):
        q, k, lengths = model_inputs(device, *sizes)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = [model(q.requires_grad_(), k, lengths) for model in (compiled, Model())]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(result.square().sum(), q) for result in results), rtol=1e-3, atol=1e-4
        )


def test_compile_by_export_keeps_sizes_dynamic(device):
    batch, m, n = torch.export.dims("batch", "m", "n", min=2)
    shapes = {0: batch, 2: m}, {0: batch, 2: n}, {0: batch}
    exported = torch.export.export(Model(), model_inputs(device, 3, 9, 20), dynamic_shapes=shapes).module()
    inputs = model_inputs(device, 5, 33, 70)
    torch.testing.assert_close(exported(*inputs), Model()(*inputs))


def test_compile_with_out_autocast_and_inference_mode(device):
    def step(a, out):
        with torch.autocast(device, torch.bfloat16):
            maps = softfuse.matmul_softmax(a, a.mT)
        softfuse.softmax(maps, out=out)
        return maps

    a, outs = torch.randn(40, 16, device=device), torch.zeros(2, 40, 40, device=device).unbind()
    with torch.inference_mode():
        maps = torch.compile(step, fullgraph=True, backend="aot_eager")(a, outs[0])
    assert maps.dtype == torch.bfloat16 and torch.equal(maps, step(a, outs[1])) and torch.equal(*outs)


def test_compile_runs_a_plain_score_mod_behind_a_graph_break(device):
    def step(x):
        return softfuse.softmax(x, score_mod=lambda score, b, h, row, column: score * row)

    x = torch.randn(3, 8, device=device)
    assert torch.equal(torch.compile(step, backend="aot_eager")(x), step(x))


@pytest.mark.parametrize(("n", "log"), [(77, False), (1024, True), (50257, False)])
def test_backward_kernels_compile_without_spills(n, log):
    x = torch.empty(4096, n, dtype=torch.float16, device="meta")
    request = check("softmax_backward", (x, x, *[None] * 6), (-1, False, log, log, None, None), [1.0, 1.0])
    _, report = compiler.compile_source(render(choose(lower(request, HOPPER).pieces[0].problem, HOPPER)[0]), "sm_90a")
    assert " 0 bytes spill stores" in report
