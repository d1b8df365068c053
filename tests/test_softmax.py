"""softmax at every row length, along every axis."""

import random
from itertools import pairwise

import pytest
import torch

import softfuse
from routes import shifted, verified
from softfuse.pytorch import accuracy

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def logits(*shape, dtype=torch.float16, device="cuda"):
    return (3 * torch.randn(shape, device=device)).to(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("first", range(1, 1101, 275))
def test_every_length(dtype, first):
    for n in range(first, first + 275):
        verified(softfuse.softmax, logits(137, n, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [1, 5, 140])
def test_around_every_switch_between_kernels(dtype, rows):
    """Kernels and block shapes change where a row passes a power of two."""
    strategies = set()
    for power in range(10, 23 if rows < 100 else 20):
        for n in (2**power - 1, 2**power, 2**power + 1, 3 * 2 ** (power - 1) + 8):
            x = logits(rows, n, dtype=dtype)
            x[-1, -1] = x[0, 0] = 25
            out, _ = verified(softfuse.softmax, x, return_lse=True)
            assert torch.allclose(out.float().sum(-1), torch.ones((), device="cuda"), atol=8e-3)
            strategies.add(softfuse.explain(softfuse.softmax, x).strategy)
    assert strategies >= ({"held", "split"} if rows < 100 else {"held"})


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "n"), [(4301, 20001), (1501, 120_000)])
def test_blocks_that_take_several_long_rows(rows, n):
    x = logits(rows, n)
    verified(softfuse.softmax, x)
    verified(softfuse.softmax, x, lengths=torch.randint(0, n + 1, (rows,), device="cuda"), return_lse=True)


@pytest.mark.parametrize("shape", [(3, 150, 16, 20), (5000, 3, 1, 9), (2, 70000, 1, 5)])
@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_any_dim(device, shape, dim):
    x = logits(*shape, device=device)
    out, _ = verified(softfuse.softmax, x, dim, bias=x[0].flip(0), mask=x[:, :, :1] > -3, return_lse=True)
    assert out.is_contiguous()
    verified(softfuse.softmax, x.permute(3, 1, 0, 2), dim, scale=-0.5)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (0,), (3, 0)])
def test_few_dimensions(device, shape):
    x = logits(*shape, device=device)
    out, lse = verified(softfuse.softmax, x, return_lse=True)
    assert torch.allclose(out, x.softmax(-1), rtol=2e-3) and lse.shape == shape[:-1]


@pytest.mark.parametrize("n", [10, 77, 1024, 5001, 70001, 3_000_001])
@pytest.mark.parametrize("shift", [0, 3])
def test_in_place(device, n, shift):
    x = shifted(logits(2 if n > 10**5 else 9, n, device=device), shift)
    before = x.clone()
    assert softfuse.softmax(x, out=x) is x
    accuracy.check(x, softfuse.softmax, before)


@pytest.mark.parametrize("n", [10, 77, 1024, 70001])
@pytest.mark.parametrize("dtypes", [*pairwise(DTYPES), (torch.float32, torch.float16)])
def test_mixed_types_and_alignments(device, n, dtypes):
    x = logits(9, n, dtype=dtypes[0], device=device)
    for x_shift, out_shift in [(0, 0), (1, 2), (3, 0)]:
        buffer = torch.full((x.numel() + 16,), 7, dtype=dtypes[1], device=device)
        out = buffer[out_shift : out_shift + x.numel()].view(x.shape)
        verified(softfuse.softmax, shifted(x, x_shift), out=out).fill_(7)
        assert (buffer == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "dim"), [(77, -1), (4096, -1), (1 << 20, -1), (1 << 20, 0)])
def test_offsets_past_32_bits(n, dim):
    x = torch.empty(2**31 // n + 9, n, dtype=torch.float16, device="cuda").normal_()
    last = (slice(-9, None),) if dim else (slice(None), slice(-9, None))
    before = x[last].clone()
    accuracy.check(softfuse.softmax(x, dim, out=x)[last], softfuse.softmax, before, dim)


@pytest.mark.parametrize("seed", range(60))
def test_random_calls(device, seed):
    pick = random.Random(seed).choice
    n, dtype = pick([1, 2, 10, 16, 49, 64, 197, 256, 1001, 4096, 40001]), pick(DTYPES)
    shape = (pick([1, 3]), pick([1, 2]), pick([1, 5, 67] if n > 5000 else [1, 67, 1500]), n)
    wider = logits(*shape[:-1], 2 * n + 3, dtype=dtype, device=device)
    x = pick([wider[..., :n].contiguous()] * 3 + [wider[..., 3 : n + 3], wider[..., : 2 * n : 2], wider[:1, :, :, :n]])
    options = {
        "scale": pick([1.0, 0.0, -2.5]),
        "bias": pick([None, logits(n, dtype=dtype, device=device), logits(*x.shape, dtype=DTYPES[2], device=device)]),
        "mask": pick([None, logits(*x.shape[2:], device=device) > -3, logits(len(x), 1, 1, n, device=device) > 0]),
        "lengths": pick([None, torch.randint(0, n + 1, x.shape[: pick([1, 3])], device=device)]),
        "causal": pick([False, True, "cache_end"]),
        "sink": pick([None, logits(x.shape[1], 1, 1, device=device)]),
        "log": pick([False, True]),
        "return_lse": pick([False, True]),
        "out_dtype": pick([None, *DTYPES]),
    }
    verified(softfuse.softmax, x, **options)
