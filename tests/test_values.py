"""What the logit arguments mean, and the values that break other softmax kernels. On every route."""

import math

import pytest
import torch

from routes import shifted

INF = math.inf


def all_close_to(tensor, value):
    expected = torch.full_like(tensor, value, dtype=torch.float64)
    return torch.allclose(tensor.double(), expected, rtol=1.5 * torch.finfo(tensor.dtype).eps, atol=0)


@pytest.mark.parametrize("n", [200, 781])
@pytest.mark.parametrize("scale", [0.125, 0.0, -1.0, 1e-12, 3e10])
def test_any_scale_comes_before_the_mask(route, n, scale):
    out = route(*route.operands((2,), 150, route.fit(n)), scale=scale, causal=True)
    assert torch.allclose(out.float().sum(-1), route.tensor(1.0), atol=2e-3)
    if scale == 0:
        assert all_close_to(out[:, 9, :10], 0.1)
    assert not out[:, 9, 10:].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_scale_and_sink_as_tensors(route, dtype):
    scale, sink = route.tensor(-0.25, dtype=dtype), 4 * route.randn(3, 1, 1, dtype=dtype)
    out, _ = route(*route.operands((2, 3), 70, route.fit(781)), scale=scale, sink=sink, return_lse=True)
    assert (out.float().sum(-1) < 1.002).all()


@pytest.mark.parametrize(("m", "n"), [(1, 8), (2, 5), (5, 2)])
def test_causal_alignments(route, m, n):
    a, b = route.operands((), m, n)
    ones = torch.ones(m, n, dtype=torch.bool, device=route.device)
    for causal, diagonal in [(True, 0), ("top_left", 0), ("bottom_right", n - m), ("cache_end", n - m)]:
        assert torch.equal(route(a, b, scale=0.0, causal=causal) > 0, ones.tril(diagonal))


def test_cache_end_follows_each_length(route):
    out = route(*route.operands((2,), 2, 5), scale=0.0, causal="cache_end", lengths=route.tensor([3, 9]))
    assert (out > 0).sum(-1).tolist() == [[2, 3], [4, 5]]


@pytest.mark.parametrize("causal", [False, True, "cache_end"])
@pytest.mark.parametrize("shape", [(5,), (5, 1, 300), (1, 2)])
def test_lengths_are_clamped_and_line_up_with_the_first_axes(route, shape, causal):
    n = route.fit(781)
    lengths = torch.randint(-50, n + 50, shape, device=route.device, dtype=torch.int32 if causal else torch.int64)
    route(*route.operands((5, 2), 300, n), scale=0.2, lengths=lengths, causal=causal, return_lse=True)


@pytest.mark.parametrize("log", [False, True])
def test_nothing_visible(route, log):
    a, b = route.operands((3,), 20, route.fit(600))
    lengths = route.tensor([0, 2**40, -(2**40)])
    out, lse = route(a, b, lengths=lengths, return_lse=True, log=log)
    assert (out[::2] == (-INF if log else 0)).all() and (lse[::2] == -INF).all() and lse[1].isfinite().all()
    _, lse = route(a, b, lengths=lengths, sink=route.tensor(1.5), return_lse=True, log=log)
    assert (lse[::2] == 1.5).all()


@pytest.mark.parametrize("n", [200, 781])
@pytest.mark.parametrize("shape", ["full", "columns"])
def test_mask_hides_nan(route, n, shape):
    a, b = route.operands((2,), 70, n := route.fit(n))
    mask = torch.rand((2, 70 if shape == "full" else 1, n), device=route.device) < 0.7
    mask[..., 5], mask[1, -1] = False, False
    b[..., 5] = torch.nan
    out = route(a, b, scale=0.2, mask=mask)
    assert not out.isnan().any() and not out[1, -1].any()


def test_nan_past_lengths_is_as_zeros(route):
    a, b = route.operands((2,), 70, route.fit(600))
    clean = route(a, b, lengths=route.tensor([100, 131]))
    b[0, :, 100:], b[1, :, 131:] = torch.nan, INF
    assert torch.equal(route(a, b, lengths=route.tensor([100, 131])), clean)


@pytest.mark.parametrize("log", [False, True])
def test_visible_nan_and_infinity_stay_in_their_row(route, log):
    logits = torch.randn(40, route.fit(1500))
    logits[3, -1], logits[17, 2], logits[30] = torch.nan, INF, -INF
    logits[30, 150] = torch.nan  # the only thing in its tile
    out, lse = route.of_logits(logits, return_lse=True, log=log)
    assert out.isnan().any(-1).nonzero().flatten().tolist() == [3, 17, 30]
    assert out[[3, 17]].isnan().all() and not lse[[3, 17, 30]].isfinite().any()


def test_tail_lanes_are_not_zeros(route):
    n = route.fit(1500)
    assert all_close_to(route.of_logits(torch.full((4, n), -200.0)), 1 / n)


def test_minus_infinity_in_the_leading_tiles(route):
    n = route.fit(100_000)
    logits = torch.full((2, n), -INF)
    logits[:, n // 2] = -7
    assert torch.equal(route.of_logits(logits).cpu(), logits.isfinite().half())


def test_finfo_min_as_a_mask(route):
    n = route.fit(1500)
    logits = torch.zeros(2, n)
    logits[0] = logits[1, :128] = torch.finfo(torch.float32).min
    out = route.of_logits(logits)
    assert all_close_to(out[0], 1 / n) and not out[1, :128].any() and all_close_to(out[1, 128:], 1 / (n - 128))
    assert torch.allclose(route.of_logits(logits, log=True)[0].float(), route.tensor(-math.log(n)), rtol=1e-3)


def test_a_peak_in_each_tile_in_turn(route):
    n = route.fit(4100)
    peaks = torch.arange(0, n, 31)
    logits = torch.randn(len(peaks), n)
    logits[torch.arange(len(peaks)), peaks] = 40
    out = route.of_logits(logits).cpu()
    assert torch.equal(out.argmax(-1), peaks) and (out.amax(-1) == 1).all()


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 40), (torch.bfloat16, 133120)])
@pytest.mark.parametrize("n", [4, 600])
@pytest.mark.parametrize("scale", [1.0, 0.3, -0.3])
def test_huge_equal_logits_are_uniform(gemm, dtype, value, n, scale):
    n = gemm.fit(n)
    a, b = (t.fill_(value) for t in gemm.operands((), 20, n, dtype=dtype))
    assert all_close_to(gemm(a, b, scale=scale), 1 / n)


@pytest.mark.parametrize("shape", ["full", "columns", "rows", "transposed", "shifted", "shared"])
@pytest.mark.parametrize("n", [43, 600])
def test_bias_layouts(route, shape, n):
    n = route.fit(n)
    bias = {
        "full": route.randn(3, 70, n),
        "columns": route.randn(n),
        "rows": route.randn(3, 70, 1),
        "transposed": route.randn(3, n, 70).mT,
        "shifted": shifted(route.randn(3, 70, n), 3),
        "shared": route.randn(70, n + 9)[:, :n],
    }[shape]
    route(*route.operands((3,), 70, n), scale=0.1, bias=bias, bias_scale=-2.5)


def test_float32_bias_of_minus_infinity_hides(route):
    hidden = torch.rand(40, route.fit(1500)) < 0.5
    for bias_scale in (1.0, 1e-60):
        out = route.of_logits(torch.zeros(hidden.shape).masked_fill(hidden, -INF), bias_scale=bias_scale)
        assert torch.equal(out.cpu() == 0, hidden)


def test_bias_is_not_read_at_scale_zero(route):
    a, b = route.operands((), 20, route.fit(600))
    assert torch.equal(route(a, b, bias=torch.full_like(b[0], torch.nan), bias_scale=0), route(a, b))


@pytest.mark.parametrize("n", [200, 781])
def test_everything_at_once_in_float32(route, n):
    a, b = route.operands((2, 2), 130, n := route.fit(n), dtype=torch.bfloat16)
    options = {"bias": route.randn(2, 130, n, dtype=torch.float32), "mask": route.randn(2, 1, 130, n) > -1}
    options |= {"lengths": route.tensor([n - 3, 90]), "causal": "cache_end", "sink": route.randn(2, 1, 1)}
    route(a, b, scale=0.3, log=n == 200, return_lse=True, out_dtype=torch.float32, **options)
