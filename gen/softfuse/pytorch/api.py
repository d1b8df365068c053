"""The public calls."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from softfuse import driver
from softfuse.expr import evaluate
from softfuse.operations import Config, choose, plan_of
from softfuse.problem import HOPPER, INPUTS
from softfuse.pytorch import dispatch, operators
from softfuse.pytorch.lower import lower
from softfuse.pytorch.request import Request, Result, check, label
from softfuse.pytorch.trace import Traced, trace

_FLOAT32_MAX, _FLOAT32_LEAST = torch.finfo(torch.float32).max, 2.0**-149


def matmul_softmax(
    a: Tensor,
    b: Tensor,
    *,
    scale: float | Tensor = 1.0,
    bias: Tensor | None = None,
    bias_scale: float = 1.0,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    causal: bool | str = False,
    sink: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    log: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    strategy: str = "auto",
) -> Result:
    """softmax(scale * (a @ b) + bias_scale * bias) along the last axis, for a [..., M, K] and b [..., K, N].

    `mask`, `lengths` and `causal` hide positions. docs/api.md describes every argument.
    """
    logit_arguments = scale, bias, bias_scale, mask, lengths, sink, score_mod, out
    return _run("matmul_softmax", (a, b), logit_arguments, (strategy, causal, log, return_lse, out_dtype))


def softmax(
    x: Tensor,
    dim: int = -1,
    *,
    scale: float | Tensor = 1.0,
    bias: Tensor | None = None,
    bias_scale: float = 1.0,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    causal: bool | str = False,
    sink: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    log: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Result:
    """softmax(scale * x + bias_scale * bias) along `dim`. `out=x` works in place.

    `mask`, `lengths` and `causal` hide positions. docs/api.md describes every argument.
    """
    logit_arguments = scale, bias, bias_scale, mask, lengths, sink, score_mod, out
    return _run("softmax", (x,), logit_arguments, (dim, causal, log, return_lse, out_dtype))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    bias_scale: float = 1.0,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    causal: bool | str = False,
    sink: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    return_probs: bool = False,
    out: Tensor | None = None,
) -> Result:
    """softmax(scale * (q @ k.mT) + bias_scale * bias) @ v, for q, k and v of [batch, heads, length, depth].

    `scale` defaults to 1 / sqrt(depth). docs/api.md describes every argument.
    """
    logit_arguments = scale, bias, bias_scale, mask, lengths, sink, score_mod, out
    return _run("attention", (q, k, v), logit_arguments, (return_probs, causal, False, return_lse, None))


def _run(op: str, inputs: tuple[Any, ...], logit_arguments: tuple[Any, ...], options: tuple[Any, ...]) -> Result:
    if not torch.compiler.is_compiling():
        return dispatch.run(op, *_gather(op, inputs, logit_arguments, options))
    score_mod = logit_arguments[-2]
    if torch.compiler.is_dynamo_compiling() and not (score_mod is None or isinstance(score_mod, Traced)):
        reason = "score_mod is a plain function. Pass softfuse.trace(score_mod), made outside the compiled code"
        return torch.compiler.disable(_run, reason=reason)(op, inputs, logit_arguments, options)  # type: ignore[no-any-return]
    return operators.call(op, *_gather(op, inputs, logit_arguments, options))


def _gather(
    op: str, inputs: tuple[Any, ...], logit_arguments: tuple[Any, ...], options: tuple[Any, ...]
) -> tuple[tuple[Any, ...], tuple[Any, ...], list[float]]:
    """Sorts the arguments into tensors, options and scalars."""
    scale, bias, bias_scale, mask, lengths, sink, score_mod, out = logit_arguments
    scale_tensor = None
    if scale is None and op == "attention":
        # Whatever is wrong with a `q` that has no depth is reported with the other checks.
        shape = getattr(inputs[0], "shape", None)
        scale = int(shape[-1]) ** -0.5 if shape and shape[-1] else 1.0
    if type(scale) is not float or not abs(scale) <= _FLOAT32_MAX:
        scale_tensor, scale = (scale, 1.0) if isinstance(scale, Tensor) else (None, _number("scale", scale))
    if type(bias_scale) is not float or bias_scale != 1.0:
        bias_scale = _number("bias_scale", bias_scale)
        bias = bias if bias_scale else None
    if torch._C._is_any_autocast_enabled():
        inputs, options = _autocast(op, inputs, options, out)
    scalars, form = [scale, bias_scale], None
    if score_mod is not None:
        traced = score_mod if isinstance(score_mod, Traced) else trace(score_mod)
        inputs, form = inputs + traced.captures, traced.form
        scalars += traced.numbers
    return (*inputs, bias, mask, lengths, sink, scale_tensor, out), (*options, form), scalars


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:  # type: ignore[operator]
        raise ValueError(f"{name} must be finite in float32, not {value}")
    # A bias_scale that rounded to 0 would turn a bias of -inf into NaN.
    return math.copysign(max(abs(float(value)), _FLOAT32_LEAST), value) if value else 0.0


def _autocast(
    op: str, inputs: tuple[Any, ...], options: tuple[Any, ...], out: Any
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    kind = inputs[0].device.type if all(isinstance(tensor, Tensor) for tensor in inputs) else None
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return inputs, options
    if op == "softmax":
        return inputs, (*options[:-1], torch.float32) if options[-1] is None and out is None else options
    dtype = torch.get_autocast_dtype(kind)
    return tuple(t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in inputs), options


def describe_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    """The request that op(*args, **kwargs) makes."""
    functions: dict[str, Callable[..., Result]] = {f.__name__: f for f in (matmul_softmax, softmax, attention)}
    name = next((name for name, function in functions.items() if op is function or op == name), None)
    if name is None:
        raise ValueError(f"op must be one of softfuse's {list(functions)}, or its name, not {op!r}")
    bound = inspect.signature(functions[name]).bind(*args, **kwargs)
    bound.apply_defaults()

    def pick(*names: str) -> tuple[Any, ...]:
        return tuple(({"log": False, "out_dtype": None} | bound.arguments)[label(argument)] for argument in names)

    logit_arguments = pick("scale", "bias", "bias_scale", "mask", "lengths", "sink", "score_mod", "out")
    selector = {"matmul_softmax": "strategy", "softmax": "dim", "attention": "return_probs"}[name]
    options = pick(selector, "causal", "log", "return_lse", "out_dtype")
    return check(name, *_gather(name, pick(*INPUTS[name]), logit_arguments, options))


@dataclass(frozen=True)
class Explanation:
    """`config` is None where no kernel runs."""

    strategy: str
    reason: str
    config: Config | None = None
    launches: int = 0
    workspace_bytes: int = 0
    copied: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.strategy}, because {self.reason}"]
        if self.config:
            lines.append(f"kernel: {self.config.summary}")
            lines.append(f"launches: {self.launches}, workspace: {self.workspace_bytes} bytes")
        if self.copied:
            lines.append(f"copied first, to align it to 16 bytes: {', '.join(self.copied)}")
        return "\n".join(lines)


def explain(op: Callable[..., Result] | str, *args: Any, **kwargs: Any) -> Explanation:
    """The kernel that op(*args, **kwargs) would run, and why. Meta tensors stand for ones on an H100."""
    request = describe_call(op, args, kwargs)
    if request.device.type not in ("cuda", "meta"):
        return Explanation("pytorch", f"tensors on {request.device} run the plain PyTorch definition")
    if request.empty:
        return Explanation("none", "the result is empty")
    device = HOPPER if request.device.type == "meta" else driver.gpu(request.device.index).device
    lowered = lower(request, device)
    problem = lowered.pieces[0].problem
    config, reason = choose(problem, device, request.strategy)
    plan = plan_of(config)
    workspace = evaluate(plan.workspace_bytes, plan.resolve(problem.values(device)))
    launches = len(plan.launches) * len(lowered.pieces)
    return Explanation(config.strategy, reason, config, launches, workspace, tuple(map(label, lowered.copied)))
