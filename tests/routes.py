"""The ways to a softmax, behind one interface, so that each rule is tested on all of them."""

from dataclasses import dataclass

import torch

import softfuse
from softfuse.pytorch import accuracy


def verified(op, *args, **kwargs):
    """Calls op, and checks the result against float64."""
    if kwargs.get("out") is None and args[0].is_cuda:
        poison(op, *args, **kwargs)
    result = op(*args, **kwargs)
    accuracy.check(result, op, *args, **kwargs)
    return result


def poison(op, *args, **kwargs):
    """Leaves NaN in the memory that the next result is likely to get, so an unwritten element shows."""
    result = op(*args, **kwargs)
    for tensor in result if isinstance(result, tuple) else [result]:
        tensor.fill_(torch.nan)


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def shifted(tensor, elements):
    """A contiguous copy that starts that many elements into its buffer."""
    buffer = tensor.new_empty(tensor.numel() + elements)
    return buffer[elements:].view(tensor.shape).copy_(tensor)


def heads(device, queries, keys, depth=64, batch=2, count=2, key_heads=None, dtype=torch.float16):
    """Q, K and V that lie as [batch, length, heads, depth]."""
    shapes = [(queries, count), *[(keys, key_heads or count)] * 2]
    return [torch.randn(batch, *shape, depth, device=device).to(dtype).transpose(1, 2) for shape in shapes]


@dataclass(frozen=True)
class Route:
    name: str
    device: str
    strategy: str | None = None  # None is softfuse.softmax

    def fit(self, n):
        """A row length near `n` that the route serves, with the same alignment."""
        longest = {"direct": 512, "resident": 256, "exchange": 16384}.get(self.strategy, n)
        return n if n <= longest else longest - 8 + (n % 8 or 8)

    def randn(self, *shape, dtype=torch.float16):
        return torch.randn(shape, device=self.device).to(dtype)

    def tensor(self, values, **kwargs):
        return torch.tensor(values, device=self.device, **kwargs)

    def operands(self, batch, m, n, k=64, dtype=torch.float16):
        return self.randn(*batch, m, k, dtype=dtype), self.randn(*batch, n, k, dtype=dtype).mT

    def call(self, a, b, **kwargs):
        """The operation, its inputs and its options, for softmax(a @ b)."""
        if self.strategy:
            return softfuse.matmul_softmax, (a, b), kwargs | {"strategy": self.strategy}
        return softfuse.softmax, ((a.float() @ b.float()).to(a.dtype),), kwargs

    def __call__(self, a, b, **kwargs):
        op, inputs, options = self.call(a, b, **kwargs)
        return verified(op, *inputs, **options)

    def of_logits(self, logits, **kwargs):
        """The softmax of these float32 logits, which come in as a bias."""
        a, b = self.operands((), *logits.shape[-2:])
        return self(torch.zeros_like(a).expand(*logits.shape[:-1], -1), b, bias=logits.to(self.device), **kwargs)


ROUTES = [
    Route("cpu-matmul", "cpu", "auto"),
    Route("cpu-softmax", "cpu"),
    Route("softmax", "cuda"),
    *(Route(strategy, "cuda", strategy) for strategy in softfuse.STRATEGIES if strategy != "auto"),
]
