"""The accuracy check itself: it must fail the results that broken kernels give."""

import pytest
import torch

import softfuse
from softfuse.pytorch import accuracy


def lose_a_tile(out, lse):
    return out / out[:, 128:].sum(-1, keepdim=True), lse


@pytest.mark.parametrize(
    "damage",
    [
        lambda out, lse: (torch.full_like(out, 1 / 4096), lse),
        lambda out, lse: (out * 1.004, lse),
        lambda out, lse: (out.index_fill(1, torch.tensor(7), torch.nan), lse),
        lambda out, lse: (out.index_fill(1, torch.tensor(4095), 6e-8), lse),
        lambda out, lse: (out, lse + 1e-3),
        lambda out, lse: (out.float(), lse),
        lose_a_tile,
    ],
)
def test_wrong_results_fail(damage):
    a, b = torch.randn(8, 64).half(), torch.randn(64, 4096).half()
    options = {"scale": 0.125, "lengths": torch.tensor(4000), "return_lse": True}
    logits = (a.double() @ b.double() / 8).masked_fill(torch.arange(4096) >= 4000, -torch.inf)
    right = logits.softmax(-1).half(), logits.logsumexp(-1).float()
    assert accuracy.check(right, softfuse.matmul_softmax, a, b, **options) < 0.5
    with pytest.raises(AssertionError):
        accuracy.check(damage(*right), softfuse.matmul_softmax, a, b, **options)
