"""A workload's inputs, its floor, and the same job written for softfuse and for PyTorch."""

import time
import tomllib
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import softfuse
from softfuse import mods
from softfuse.pytorch import accuracy
from softfuse.pytorch.timing import gpu_microseconds

# What an H200 was measured to sustain, per microsecond.
BYTES_PER_US, FLOP_PER_US = 4.3e6, 790e6
MODES = {"compiled": None, "autotuned": "max-autotune-no-cudagraphs"}
BACK_ENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
}


class Workload:
    @cached_property
    def score_mod(self):
        slopes = torch.rand(getattr(self, "heads", None) or self.batch, device=self.device) / 16
        ready = {"alibi": mods.alibi(slopes), "soft cap": mods.soft_cap(50.0), "window": mods.sliding_window(32, 32)}
        return ready.get(self.mod)

    def input_sets(self):
        """Enough sets to overflow L2 several times over, within reason for tiny ones."""
        return [self.inputs() for _ in range(min(32, max(3, 400_000_000 // self.bytes)))]

    def randn(self, *shape):
        return torch.randn(shape, dtype=getattr(torch, self.dtype), device=self.device)

    @property
    def floor(self):
        return 1 + max(self.bytes / BYTES_PER_US, self.flop / FLOP_PER_US)

    def time(self, function, sets):
        # No contender should inherit power throttling, or the driver's work on memory that was just freed.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        time.sleep(0.1)
        return gpu_microseconds([partial(function, *inputs) for inputs in sets])

    def time_softfuse(self, sets, **options):
        """Checks the result first."""
        self.check(self.softfuse(*sets[0], **options), *sets[0], **options)
        return self.time(partial(self.softfuse, **options), sets)

    def time_peers(self, sets, modes):
        times = {name: self.time(getattr(self, name), sets) for name in ("bare", "eager")}
        return times | {name: self.time(self.compiled(MODES[name]), sets) for name in modes}

    def time_training(self, sets):
        """Forward and backward, for the gradients of the operands."""

        def step(function, *inputs):
            leaves = [tensor.detach().requires_grad_() for tensor in inputs[:2]]
            return torch.autograd.grad(function(*leaves, *inputs[2:]), leaves, gradient)

        gradient = torch.randn_like(self.softfuse(*sets[0]))
        contenders = {"softfuse": self.softfuse, "eager": self.eager, "compiled": self.compiled()}
        return {name: self.time(partial(step, function), sets) for name, function in contenders.items()}

    def compiled(self, mode=None):
        torch.compiler.reset()
        return torch.compile(self.formula, dynamic=False, mode=mode)


@dataclass
class Gemm(Workload):
    name: str
    batch: int
    m: int
    n: int
    k: int
    dtype: str = "float16"
    bias: str | None = None
    mask: str | None = None
    mod: str | None = None
    layout: str = "tn"  # as in BLAS: "tn" has K contiguous in both operands
    device: str = "cuda"

    @property
    def bytes(self):
        scores = self.m * self.n * (2 if self.bias == "full" else 1)
        return getattr(torch, self.dtype).itemsize * self.batch * ((self.m + self.n) * self.k + scores)

    @property
    def flop(self):
        return 2 * self.batch * self.m * self.n * self.k

    def inputs(self):
        batch = (self.batch,) * (self.batch > 1)
        a = self.randn(*batch, self.m, self.k) if self.layout[0] == "t" else self.randn(*batch, self.k, self.m).mT
        b = self.randn(*batch, self.n, self.k).mT if self.layout[1] == "n" else self.randn(*batch, self.k, self.n)
        bias = self.bias and self.randn(*((*batch, self.m) if self.bias == "full" else ()), self.n)
        lengths = torch.randint(self.n // 2, self.n + 1, batch, device=self.device) if self.mask == "lengths" else None
        return a, b, bias, lengths

    def arguments(self, bias, lengths):
        return {"scale": self.k**-0.5, "bias": bias, "lengths": lengths, "causal": self.mask == "causal"}

    def softfuse(self, a, b, bias, lengths, **options):
        return softfuse.matmul_softmax(a, b, **self.arguments(bias, lengths), score_mod=self.score_mod, **options)

    def eager(self, a, b, bias, lengths):
        multiply = torch.baddbmm if self.batch > 1 else torch.addmm
        if bias is None:
            logits = multiply(a.new_empty(()), a, b, beta=0, alpha=self.k**-0.5)
        else:
            logits = multiply(bias, a, b, alpha=self.k**-0.5)
        return self.finish(logits, lengths)

    def formula(self, a, b, bias, lengths):
        """What torch.compile does best with: it pads a plain product, and fuses the rest."""
        logits = (a @ b) * self.k**-0.5
        return self.finish(logits if bias is None else logits + bias, lengths)

    def finish(self, logits, lengths):
        def counting(*shape):
            return torch.arange(shape[0], dtype=torch.int32, device=logits.device).view(shape)

        if self.mod:
            position = counting(self.batch, 1, 1), counting(self.m, 1), counting(self.n)
            return self.score_mod.function(logits.float(), 0, *position).softmax(-1).to(logits.dtype)
        if self.mask:
            end = counting(self.m, 1) + 1 if self.mask == "causal" else lengths[..., None, None]
            logits = logits.masked_fill_(counting(self.n) >= end, -torch.inf)
        return logits.softmax(-1)

    def bare(self, a, b, *_):
        return a @ b

    def check(self, result, a, b, bias, lengths, **options):
        """Every row's sum, and up to 2**25 elements against float64: the first and last batch, or their first rows."""
        out, *lse = result if isinstance(result, tuple) else (result,)
        sums = (out.exp() if options.get("log") else out).sum(-1, dtype=torch.float32)
        assert (sums - 1).abs().max() < 0.05 if options.get("log") else (sums - 1).abs().max() < 0.01
        rows = slice(max(1, 2**24 // self.n))
        # A slice renumbers the heads, so a score_mod is checked on the first.
        for batch in {0, 0 if self.mod else self.batch - 1} if self.batch > 1 else [...]:
            part = (batch, rows) if self.batch > 1 else rows
            arguments = self.arguments(
                bias[part] if self.bias == "full" else bias, None if lengths is None else lengths[batch]
            )
            piece = (out[part], lse[0][part]) if lse else out[part]
            accuracy.check(
                piece, softfuse.matmul_softmax, a[part], b[batch], score_mod=self.score_mod, **arguments, **options
            )


@dataclass
class Rows(Workload):
    """With `inner`, the tensor is [rows, n, inner] and the softmax runs along its middle axis."""

    name: str
    rows: int
    n: int
    dtype: str = "float16"
    inner: int = 1
    device: str = "cuda"
    flop = 0

    @property
    def bytes(self):
        return 2 * self.rows * self.n * self.inner * getattr(torch, self.dtype).itemsize

    def inputs(self):
        return (self.randn(self.rows, self.n, self.inner).squeeze(2),)

    def softfuse(self, x, **options):
        return softfuse.softmax(x, 1, **options)

    def eager(self, x):
        return x.softmax(1)

    formula = eager

    def bare(self, x):
        """A copy as a kernel. In a graph, clone() becomes a memcpy, which is slower at some sizes."""
        return x.neg()

    def check(self, result, x, **options):
        rows = max(1, 2**22 // (self.n * self.inner))
        for part in (slice(rows), slice(-rows, None)):
            accuracy.check(result[part], softfuse.softmax, x[part], 1, **options)


@dataclass
class Attention(Workload):
    """Q, K and V lie as [batch, length, heads, depth]."""

    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    dtype: str = "float16"
    bias: str | None = None
    mask: str | None = None
    mod: str | None = None
    device: str = "cuda"

    @property
    def bytes(self):
        scores = self.queries * self.keys if self.bias else 0
        elements = self.batch * self.heads * (2 * (self.queries + self.keys) * self.depth + scores)
        return getattr(torch, self.dtype).itemsize * elements

    @property
    def flop(self):
        return 4 * self.batch * self.heads * self.queries * self.keys * self.depth

    def inputs(self):
        """PyTorch takes `lengths` as a mask, which is made here so that it is not timed."""
        sizes = (self.queries, self.keys, self.keys)
        q, k, v = (self.randn(self.batch, size, self.heads, self.depth).transpose(1, 2) for size in sizes)
        bias = mask = self.bias and self.randn(self.batch, self.heads, self.queries, self.keys)
        lengths = None
        if self.mask == "lengths":
            lengths = torch.randint(self.keys // 2, self.keys + 1, (self.batch,), device=self.device)
            hidden = torch.arange(self.keys, device=self.device) >= lengths[:, None, None, None]
            mask = (q.new_zeros(()) if bias is None else bias).masked_fill(hidden, -torch.inf)
        return q, k, v, bias, lengths, mask

    def softfuse(self, q, k, v, bias, lengths, _, **options):
        options |= {"causal": self.mask == "causal", "score_mod": self.score_mod}
        return softfuse.attention(q, k, v, bias=bias, lengths=lengths, **options)

    def eager(self, q, k, v, _bias, _lengths, mask):
        return scaled_dot_product_attention(q, k, v, mask, is_causal=self.mask == "causal")

    def formula(self, q, k, v, bias, *_):
        def biased(score, *position):
            return self.score_mod.function(score, *position) + bias[position]

        return flex_attention(q, k, v, self.score_mod.function if bias is None else biased)

    def time_peers(self, sets, _modes):
        if self.mod:
            return {"compiled": self.time(self.compiled(), sets)}
        times = {}
        for name, backend in BACK_ENDS.items():
            with sdpa_kernel(backend), suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                times[name] = self.time(self.eager, sets)  # unless it cannot serve this shape
        return times

    def check(self, result, q, k, v, bias, lengths, _, **options):
        """The first and last batch entry, against float64."""
        for batch in (slice(1), slice(-1, None)):
            *parts, own_bias = (None if tensor is None else tensor[batch] for tensor in (q, k, v, bias))
            arguments = {"bias": own_bias, "lengths": None if lengths is None else lengths[batch]}
            arguments["score_mod"] = self.score_mod
            pieces = tuple(tensor[batch] for tensor in (result if isinstance(result, tuple) else [result]))
            accuracy.check(pieces, softfuse.attention, *parts, **arguments, causal=self.mask == "causal", **options)


def load():
    table = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text(encoding="utf-8"))
    kinds = {"gemm": Gemm, "rows": Rows, "attention": Attention}
    return {entry["name"]: kind(**entry) for key, kind in kinds.items() for entry in table[key]}
