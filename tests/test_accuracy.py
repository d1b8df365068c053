"""The accuracy check itself: it must fail the results that broken kernels give."""

import pytest
import torch

import softfuse
from softfuse.pytorch import accuracy
from softfuse.pytorch.request import Request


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


def test_attention_may_err_as_tf32_does_only_where_that_is_allowed(monkeypatch):
    q, k, v = torch.randn(3, 2, 4, 49, 32)

    def through(dtype):
        """float16 has TF32's 11 bits."""
        low_q, low_k, low_v = (tensor.to(dtype).float() for tensor in (q, k, v))
        weights = (low_q @ low_k.mT * 32**-0.5).exp()
        return weights.to(dtype).float() @ low_v / weights.sum(-1, keepdim=True)

    with pytest.raises(AssertionError):
        accuracy.check(through(torch.float16), softfuse.attention, q, k, v)
    monkeypatch.setattr(Request, "tf32", True)
    assert accuracy.check(through(torch.float16), softfuse.attention, q, k, v) < 0.7
    with pytest.raises(AssertionError):
        accuracy.check(through(torch.bfloat16), softfuse.attention, q, k, v)
