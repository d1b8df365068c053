"""matmul_softmax at awkward sizes, strides and alignments."""

import random

import pytest
import torch

import softfuse
from routes import Route, shifted, verified
from softfuse import driver

GPU = Route("auto", "cuda", "auto")


@pytest.mark.parametrize("n", [10, 24, 81, 82, 600])
def test_small_batches_that_broke_the_cutlass_example(gemm, n):
    gemm(*gemm.operands((16,), 16, gemm.fit(n)), scale=0.125)


@pytest.mark.parametrize("first", range(1, 301, 50))
def test_every_short_row(gemm, first):
    for n in range(first, first + 50):
        gemm(*gemm.operands((2,), 16, gemm.fit(n)), scale=0.25)


@pytest.mark.parametrize("n", [383, 384, 385, 511, 512, 513, 1023, 1025, 4095, 4104])
def test_rows_around_tile_boundaries_sum_to_one(gemm, n):
    a, b = gemm.operands((2,), 129, gemm.fit(n))
    a[:, ::2], b = -a[:, ::2].abs(), b.abs()  # rows of only negative logits
    assert torch.allclose(gemm(a, b, scale=0.5).float().sum(-1), gemm.tensor(1.0), atol=2e-3)


@pytest.mark.parametrize("k", [1, 33, 40, 128, 129, 256, 257, 1000])
def test_depths(gemm, k):
    if gemm.strategy == "resweep" and k > 256 and driver.gpu(0).device.capability == 90:
        with pytest.raises(ValueError, match="K <= 256"):
            gemm(*gemm.operands((), 256, 600, k))
        return
    a, b = gemm.operands((3,), 256, gemm.fit(600), 1000 + 8)
    a[..., k:] = b[:, k:] = torch.nan
    gemm(a[..., :k], b[:, :k], scale=k**-0.5, causal=True)


@pytest.mark.parametrize(("a_by_columns", "b_by_rows"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize(("n", "k"), [(80, 64), (600, 520)])
def test_operand_layouts(gemm, a_by_columns, b_by_rows, n, k):
    k = min(k, 200) if gemm.strategy == "resweep" else k
    a, b = gemm.operands((2,), 248, gemm.fit(n), k, torch.bfloat16)
    gemm(a.mT.contiguous().mT if a_by_columns else a, b.contiguous() if b_by_rows else b, scale=0.1)


@pytest.mark.parametrize("shifts", [(1, 2, 3), (2, 0, 1), (0, 3, 2)])
def test_unaligned_pointers_give_the_same_bits(gemm, shifts):
    a, b = gemm.operands((2,), 70, gemm.fit(600))
    expected = gemm(a, b)
    out = gemm(shifted(a, shifts[0]), shifted(b.mT, shifts[1]).mT, out=shifted(expected * torch.nan, shifts[2]))
    assert torch.equal(out, expected)


def test_operands_with_gaps_and_repeats(gemm):
    a, b = gemm.operands((2,), 70, 2 * gemm.fit(600), 128)
    gemm(a[..., ::2], b[:, ::2, ::2], scale=0.2)
    gemm(a[:, :1, :64].expand(2, 70, 64), b[:, :64, : gemm.fit(600)], scale=0.2)


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((5,), ()), ((), (5,)), ((2, 1), (3,)), ((2, 3, 4), (2, 1, 4)), ((2, 1, 3, 1, 2), (1, 2, 1, 3, 1))],
)
def test_broadcast_batches(gemm, a_batch, b_batch):
    a, b = gemm.operands(a_batch, 70, 8)[0], gemm.operands(b_batch, 8, gemm.fit(600))[1]
    out, _ = gemm(a, b, scale=0.2, return_lse=True)
    expanded = b.expand(*out.shape[:-2], -1, -1)
    assert torch.equal(gemm(a, expanded, scale=0.2), out)
    assert torch.allclose(gemm(a, expanded.mT.contiguous().mT, scale=0.2), out, rtol=4e-3, atol=2e-7)


def test_heads_sliced_from_a_packed_projection(gemm):
    q, k, _ = gemm.randn(3, 197, 3, 4, 64).permute(2, 0, 3, 1, 4)
    gemm(q, k.mT, scale=0.125)


@pytest.mark.parametrize(("n", "first", "step"), [(214, 0, 1), (216, 8, 1), (781, 3, 1), (600, 0, 1), (214, 1, 2)])
def test_nothing_is_stored_outside_out(route, n, first, step):
    n = route.fit(n)
    buffer = torch.full((2, 75, 1024), 7.0, dtype=torch.float16, device=route.device)
    out = buffer[:, 2:72, first : first + n * step : step]
    assert route(*route.operands((2,), 70, n), scale=0.2, out=out) is out
    out.fill_(7)
    assert (buffer == 7).all()


def test_transposed_out(route):
    n = route.fit(600)
    route(*route.operands((2,), 70, n), scale=0.2, out=route.randn(n, 2, 70).permute(1, 2, 0))


@pytest.mark.parametrize("n", [43, 600])
def test_out_may_be_the_bias(route, n):
    a, b = route.operands((3,), 70, n := route.fit(n))
    bias = route.randn(3, 70, n)
    expected = route(a, b, bias=bias)
    op, inputs, options = route.call(a, b, bias=bias, out=bias)
    assert torch.equal(op(*inputs, **options), expected)


@pytest.mark.parametrize("shape", [(0, 4, 8, 64), (2, 0, 8, 64), (2, 4, 0, 64), (2, 4, 43, 0)])
def test_empty_sizes(route, shape):
    batch, m, n, k = shape
    bias = route.randn(batch, m, n)
    out, lse = route(*route.operands((batch,), m, n, k), bias=bias, return_lse=True)
    assert torch.allclose(out.float(), bias.float().softmax(-1), rtol=2e-3)
    assert torch.allclose(lse, bias.float().logsumexp(-1))


@pytest.mark.parametrize(("batch", "m", "n", "k"), [(65536, 16, 16, 8), (150, 700, 600, 64), (40, 640, 781, 200)])
def test_blocks_that_go_round_their_rings_many_times(gemm, batch, m, n, k):
    batch = batch if gemm.device == "cuda" else 2
    lengths = torch.randint(0, n + 1, (batch,), device=gemm.device)
    a, b = gemm.operands((batch,), m, gemm.fit(n), k)
    gemm(a, b, scale=0.2, return_lse=True)
    gemm(a, b, scale=0.2, lengths=lengths, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("strategy", "n"), [("resident", 256), *((s, 4097) for s in ("two_pass", "resweep", "exchange"))]
)
def test_offsets_past_32_bits(strategy, n):
    a, b = GPU.operands((), 2**31 // n + 300, n)
    out, lse = softfuse.matmul_softmax(a, b, scale=0.2, strategy=strategy, return_lse=True)
    softfuse.pytorch.accuracy.check((out[-400:], lse[-400:]), "matmul_softmax", a[-400:], b, scale=0.2, return_lse=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(16, 50257, 768), (1100, 50257, 64), (5000, 9000, 512), (3, 2**20 + 1, 8)])
def test_long_rows(m, n, k):
    out = GPU(*GPU.operands((), m, n, k, torch.bfloat16), scale=k**-0.5)
    assert torch.allclose(out.float().sum(-1), GPU.tensor(1.0), atol=8e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("strategy", "n"), [("exchange", 880), ("exchange", 4400), ("two_pass", 4001)])
def test_warpgroups_that_share_a_deep_b(strategy, n):
    a, b = GPU.operands((), 2000, n, 2056)
    config = softfuse.explain("matmul_softmax", a, b, strategy=strategy).config
    assert config.portable or config.abreast == 2
    for causal in (False, True):
        verified(softfuse.matmul_softmax, a, b, scale=0.02, causal=causal, strategy=strategy, return_lse=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(257, 64), (320, 128), (361, 64), (384, 64), (384, 600)])
def test_the_widest_resident_rows(n, k):
    a, b = GPU.operands((40,), 300, n, k)
    GPU(a, b, scale=0.1, lengths=torch.randint(n + 1, (40,), device="cuda"))
    GPU(a, b.contiguous(), scale=0.1, bias=GPU.randn(n), return_lse=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "n", "k"), [(1, 450, 64), (9, 1100, 128), (3, 2112, 64), (2, 1281, 512)])
def test_square_causal_rows_in_mirrored_order(batch, n, k):
    a, b = GPU.operands((batch,), n, n, k)
    verified(softfuse.matmul_softmax, a, b, scale=0.1, causal=True, strategy="exchange", return_lse=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_calls(seed):
    pick = random.Random(seed).choice
    batch, m, k = pick([(), (3,), (2, 5)]), pick([1, 7, 64, 65, 200, 1000]), pick([8, 64, 72, 300, 640])
    n, dtype = pick([1, 9, 64, 150, 256, 257, 1000, 1370, 3000]), pick([torch.float16, torch.bfloat16])
    options = {
        "scale": pick([1.0, k**-0.5, -0.1]),
        "bias": pick([None, GPU.randn(n, dtype=dtype), GPU.randn(*batch, m, n, dtype=pick([dtype, torch.float32]))]),
        "mask": pick([None, None, GPU.randn(m, n) > -1, GPU.randn(*batch, 1, n) > 0]),
        "lengths": pick([None, torch.randint(0, n + 1, (*batch, m)[:1], device="cuda")]),
        "causal": pick([False, True, "cache_end"]),
        "sink": pick([None, GPU.randn(m, 1)]),
        "log": pick([False, True]),
        "return_lse": pick([False, True]),
        "out_dtype": pick([None, torch.float16, torch.bfloat16, torch.float32]),
    }
    verified(softfuse.matmul_softmax, *GPU.operands(batch, m, n, k, dtype), **options)
