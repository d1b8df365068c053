"""attention against float64, at awkward sizes and with every logit argument."""

import math
import random

import pytest
import torch

import softfuse
from routes import heads, shifted, verified
from softfuse.pytorch import accuracy


def attend(*inputs, **options):
    return verified(softfuse.attention, *inputs, **options)


def test_matches_pytorch_and_merges_heads_as_a_view(device):
    q, k, v = torch.randn(3, 197, 3, 4, 64, device=device).half().permute(2, 0, 3, 1, 4)
    out = attend(q, k, v)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    torch.testing.assert_close(out.double(), expected, rtol=2e-3, atol=1e-3)
    assert out.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("first", range(1, 301, 100))
def test_every_short_length(device, first):
    for n in range(first, first + 100):
        attend(*heads(device, 1 + n * 7 % 150, n, batch=1), return_lse=True)


@pytest.mark.parametrize("depth", [1, 8, 32, 40, 72, 80, 100, 128, 160, 256])
@pytest.mark.parametrize("keys", [50, 500])
def test_depths(device, depth, keys):
    inputs = heads(device, 130, keys, 264, dtype=torch.bfloat16)
    for tensor in inputs:
        tensor[..., depth:] = torch.nan
    attend(*(tensor[..., :depth] for tensor in inputs))


def test_values_may_have_their_own_depth(device):
    q, k, v = heads(device, 70, 300, 128)
    attend(q, k, v[..., :24])
    attend(q[..., :24], k[..., :24], v)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_grouped_queries(device, queries, causal):
    q, k, v = heads(device, queries, 150, count=6, key_heads=2)
    options = {"sink": torch.randn(6, 1, 1, device=device), "causal": causal, "return_lse": True}
    out, _ = attend(q, k, v, **options)
    repeated, _ = attend(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1), **options)
    torch.testing.assert_close(out, repeated, rtol=2e-3, atol=1e-3)
    attend(q, k[:1, :1], v[:1, :1], causal=causal)


@pytest.mark.parametrize("keys", [49, 64, 197, 600])
@pytest.mark.parametrize("shape", ["full", "shared", "columns", "rows"])
def test_bias_layouts(device, keys, shape):
    sizes = {"full": (2, 2, 70, keys), "shared": (2, 70, keys), "columns": (keys,), "rows": (70, 1)}[shape]
    attend(*heads(device, 70, keys), bias=torch.randn(sizes, device=device).half(), bias_scale=-2.5)


@pytest.mark.parametrize("keys", [49, 197, 256, 781])
def test_probabilities_are_returned_last(device, keys):
    inputs, lengths = heads(device, 150, keys), torch.tensor([keys, 30], device=device)
    out, lse, probs = attend(*inputs, lengths=lengths, causal=True, return_lse=True, return_probs=True)
    assert (out.shape, lse.shape, probs.shape) == ((2, 2, 150, 64), (2, 2, 150), (2, 2, 150, keys))
    assert torch.allclose(probs.float().sum(-1), torch.ones((), device=device), atol=2e-3)


@pytest.mark.parametrize("keys", [60, 200, 600])
@pytest.mark.parametrize("per_row", [False, True])
def test_nan_past_lengths_is_as_zeros(device, keys, per_row):
    q, k, v = heads(device, 150, keys, batch=3)
    longest = torch.tensor([keys - 7, 33, 0], device=device)
    lengths = (longest[:, None, None] - torch.arange(150, device=device) % 5) if per_row else longest
    clean = attend(q, k, v, lengths=lengths)
    for entry, length in enumerate([keys - 7, 33, 0]):
        k[entry, :, length:], v[entry, :, length:] = math.inf, torch.nan
    assert torch.equal(attend(q, k, v, lengths=lengths), clean) and not clean[2].any()


@pytest.mark.parametrize("keys", [60, 600])
def test_hidden_rows_and_nan_rows_stay_apart(device, keys):
    q, k, v = heads(device, 70, keys)
    mask = torch.rand(70, keys, device=device) < 0.7
    mask[:, 5], mask[9] = False, False
    k[:, :, 5] = q[:, :, 17] = torch.nan
    out, lse = attend(q, k, v, mask=mask, return_lse=True)
    assert out.isnan().any(-1).nonzero()[:, 2].tolist() == [17] * 4
    assert not out[:, :, 9].any() and (lse[:, :, 9] == -math.inf).all()


@pytest.mark.parametrize("scale", [0.0, -1.0])
@pytest.mark.parametrize("sizes", [(1, 8), (2, 5), (5, 2), (300, 300)])
@pytest.mark.parametrize("causal", [True, "bottom_right"])
def test_causal_with_any_scale(device, scale, sizes, causal):
    attend(*heads(device, *sizes), scale=scale, causal=causal, return_lse=True)


def test_a_peak_in_each_tile_in_turn_picks_its_value(device):
    peaks = torch.arange(0, 4100, 31, device=device)
    q, k, v = heads(device, len(peaks), 4100, batch=1)
    bias = torch.zeros(len(peaks), 4100, device=device).scatter_(1, peaks[:, None], 60)
    bias[1::2] = bias[1::2].where(bias[1::2] > 0, torch.finfo(torch.float32).min)
    bias[2::4] = bias[2::4].where(bias[2::4] > 0, -math.inf)
    assert torch.equal(attend(q, k, v, bias=bias), v[:, :, peaks])


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 40), (torch.bfloat16, 133120)])
@pytest.mark.parametrize("keys", [4, 600])
def test_huge_equal_logits_average_the_values(device, dtype, value, keys):
    q, k, v = heads(device, 20, keys, dtype=dtype)
    out = softfuse.attention(q.fill_(value), k.fill_(value), v, scale=0.3)
    mean = v.double().mean(2, keepdim=True).expand(out.shape)
    torch.testing.assert_close(out.double(), mean, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize(("first", "step"), [(8, 1), (3, 1), (1, 2)])
def test_nothing_is_stored_outside_out(device, first, step):
    buffer = torch.full((2, 2, 75, 96), 7.0, dtype=torch.float16, device=device)
    out = buffer[:, :, 2:72, first : first + 40 * step : step]
    inputs = heads(device, 70, 77, 40)
    assert attend(*(shifted(tensor, i + 1) for i, tensor in enumerate(inputs)), out=out) is out
    assert torch.equal(out, attend(*inputs))
    out.fill_(7)
    assert (buffer == 7).all()


def test_out_may_be_the_bias(device):
    inputs, bias = heads(device, 70, 64), torch.randn(2, 2, 70, 64, device=device).half()
    expected = attend(*inputs, bias=bias, return_probs=True)
    assert all(map(torch.equal, softfuse.attention(*inputs, bias=bias, out=bias, return_probs=True), expected))


@pytest.mark.parametrize("sizes", [(0, 8, 64, 2), (4, 0, 64, 2), (4, 8, 0, 2), (4, 8, 64, 0)])
def test_empty_sizes(device, sizes):
    out, _ = attend(*heads(device, *sizes), return_lse=True)
    assert not out.any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(32768, 16, 16), (40, 4000, 77), (500, 450, 197), (1, 700, 9000)]
)
def test_many_blocks_passes_and_tiles_give_the_same_bits(batch, queries, keys):
    inputs = heads("cuda", queries, keys, batch=batch)
    options = {"lengths": torch.randint(0, keys + 1, (batch,), device="cuda"), "causal": "cache_end"}
    attend(*inputs, **options, bias=torch.randn(queries, keys, device="cuda").half(), return_probs=True)
    first = attend(*inputs)
    assert all(torch.equal(softfuse.attention(*inputs), first) for _ in range(100))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    q = torch.empty(1, 1, 2**31 // 64 + 300, 64, dtype=torch.float16, device="cuda").normal_()
    k, v = q[:, :, :77], q[:, :, -77:]
    accuracy.check(softfuse.attention(q, k, v)[:, :, -400:], softfuse.attention, q[:, :, -400:], k, v)


@pytest.mark.gpu
def test_graph_replay_follows_new_input():
    inputs, graph = heads("cuda", 70, 300), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = softfuse.attention(*inputs)
    inputs[0].normal_()
    graph.replay()
    accuracy.check(out, softfuse.attention, *inputs)


@pytest.mark.parametrize("seed", range(20))
def test_random_calls(device, seed):
    pick = random.Random(seed).choice
    m, n, dtype = pick([1, 7, 64, 65, 200, 1000]), pick([1, 9, 64, 150, 257, 1000]), pick([torch.half, torch.bfloat16])
    inputs = heads(device, m, n, pick([16, 64, 72, 128, 200]), count=4, key_heads=pick([1, 2, 4]), dtype=dtype)

    def randn(*shape):
        return torch.randn(shape, device=device)

    options = {
        "scale": pick([None, -0.1, randn() / 8]),
        "bias": pick([None, randn(n).to(dtype), randn(2, 4, m, n).to(pick([dtype, torch.float32]))]),
        "mask": pick([None, None, randn(m, n) > -1, randn(2, 1, 1, n) > 0]),
        "lengths": pick([None, torch.randint(0, n + 1, (2, 4, m)[: pick([1, 2, 3])], device=device)]),
        "causal": pick([False, True, "cache_end"]),
        "sink": pick([None, randn(4, 1, 1)]),
        "return_lse": pick([False, True]),
        "return_probs": pick([False, True]),
    }
    attend(*inputs, **options)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 8, 16)] * 3, r"\[batch, heads, length, depth\]"),
        ([(2, 4, 8, 16), (3, 4, 8, 16), (3, 4, 8, 16)], "batch sizes"),
        ([(2, 4, 8, 16), (2, 3, 8, 16), (2, 3, 8, 16)], "divides"),
        ([(2, 4, 8, 16), (2, 4, 8, 16), (2, 4, 9, 16)], "same heads and length"),
        ([(2, 4, 8, 16), (2, 4, 8, 32), (2, 4, 8, 32)], "same depth"),
        ([(2, 4, 8, 257)] * 3, "at most 256"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        softfuse.attention(*map(torch.zeros, shapes))
