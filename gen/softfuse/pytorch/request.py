"""A call's arguments, checked against the contract and lined up with the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from softfuse.attend.choose import DEPTHS
from softfuse.matmul.choose import STRATEGIES
from softfuse.problem import CAUSAL_CODES, INPUTS, ROW_OPS, SIZE_LIMIT
from softfuse.program import Program
from softfuse.pytorch.trace import Form

Result = Tensor | tuple[Tensor, ...]

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
OPTIONAL = ("bias", "mask", "lengths", "sink", "scale_tensor", "out")


@dataclass(frozen=True)
class Request:
    """`tensors` has the arguments that were given. `shape` is the logits'."""

    op: str
    tensors: dict[str, Tensor]
    shape: tuple[int, ...]
    dim: int
    strategy: str
    causal: bool | str
    log: bool
    return_lse: bool
    out_dtype: torch.dtype
    device: torch.device
    return_probs: bool
    program: Program | None
    scale: float
    bias_scale: float
    numbers: tuple[float, ...]  # the program's

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.tensors["value"].shape[-1]) if self.op == "attention" else self.shape

    @property
    def tf32(self) -> bool:
        return self.device.type != "cpu" and allows_tf32(self.op, self.tensors[INPUTS[self.op][0]])

    @property
    def empty(self) -> bool:
        return 0 in self.shape + self.out_shape

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return self.shape[: self.dim] + self.shape[self.dim + 1 :]

    def results(self, device: torch.device | str = "meta") -> dict[str, Tensor]:
        """The results that the call allocates, in the order they are returned."""
        results = {} if "out" in self.tensors else {"out": self.fresh_out(device)}
        if self.return_lse:
            results["lse"] = torch.empty(self.lse_shape, dtype=torch.float32, device=device)
        if self.return_probs:
            results["probs"] = torch.empty(self.shape, dtype=self.out_dtype, device=device)
        return results

    def fresh_out(self, device: torch.device | str) -> Tensor:
        """Attention's heads lie side by side, so that merging them is a view."""
        order = (0, 2, 1, 3) if self.op == "attention" else tuple(range(len(self.shape)))
        return torch.empty_permuted(self.out_shape, order, dtype=self.out_dtype, device=device)


def allows_tf32(op: str, first: Tensor) -> bool:
    return op not in ROW_OPS and first.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def label(name: str) -> str:
    """A tensor's name in the public calls."""
    if name.startswith("capture"):
        return "a tensor that score_mod reads"
    return {"scale_tensor": "scale", "query": "q", "key": "k", "value": "v"}.get(name, name)


def tensor_names(op: str, program: Program | None) -> tuple[str, ...]:
    return (*INPUTS[op], *(program.capture_names if program else ()), *OPTIONAL)


def check(op: str, given: tuple[Any, ...], options: tuple[Any, ...], scalars: list[float]) -> Request:
    """`given` goes with `tensor_names`. `scalars` is scale, bias_scale and the score_mod's numbers."""
    selector, causal, log, return_lse, out_dtype, form = options
    program = form.program if form else None
    named = zip(tensor_names(op, program), given, strict=True)
    tensors = {name: value for name, value in named if value is not None or name in INPUTS[op]}
    first = _check_tensors(tensors)
    return_probs = op == "attention" and selector
    for name, flag in {"log": log, "return_lse": return_lse, "return_probs": return_probs}.items():
        if flag not in (False, True):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if causal not in tuple(CAUSAL_CODES):
        raise ValueError(f"causal must be one of {list(CAUSAL_CODES)}, not {causal!r}")

    if op in ROW_OPS:
        shape, strategy = tuple(first.shape), "auto"
        dim = _check_dim(selector, shape, {"causal": causal, "score_mod": form}, tensors if op == "softmax" else {})
    elif op == "attention":
        shape, strategy, dim = _attention_shape(first, tensors["key"], tensors["value"]), "auto", 3
    else:
        shape, strategy = _product_shape(first, tensors["b"]), selector
        dim = len(shape) - 1
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {list(STRATEGIES)}, not {strategy!r}")
    if causal and len(shape) < 2:
        raise ValueError(f"causal={causal!r} needs logits of shape [..., M, N], not {list(shape)}")
    if causal == "bottom_right" and "lengths" in tensors and shape[-2] != shape[-1]:
        raise ValueError(
            f"causal='bottom_right' with lengths is ambiguous when M={shape[-2]} and N={shape[-1]} differ. "
            "To end the diagonal at each length, as with a KV cache, use causal='cache_end'"
        )

    if form:
        _check_score_mod(form, shape)

    out_dtype = _check_dtypes(tensors, first.dtype, first.dtype if op == "attention" else out_dtype)
    request = Request(
        op=op,
        tensors=_line_up(tensors, shape) if op != "softmax_backward" else tensors,
        shape=shape,
        dim=dim,
        strategy=strategy,
        causal=causal,
        log=bool(log),
        return_lse=bool(return_lse),
        out_dtype=out_dtype,
        device=first.device,
        return_probs=bool(return_probs),
        program=program,
        scale=scalars[0],
        bias_scale=scalars[1],
        numbers=tuple(scalars[2:]),
    )
    if "out" in tensors and tensors["out"].shape != request.out_shape:
        shapes = list(tensors["out"].shape), list(request.out_shape)
        raise ValueError(f"out has shape {shapes[0]}, but the result has shape {shapes[1]}")
    return request


def _check_tensors(tensors: dict[str, Any]) -> Tensor:
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        name = label(name)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if tensor.is_neg():
            raise ValueError(f"{name} is a lazily negated view. Pass {name}.resolve_neg()")
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device} but {label(first_name)} is on {first.device}. Use one device"
            )
        if any(isinstance(size, int) and size >= SIZE_LIMIT for size in tensor.shape):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but every dimension must be below 2**31")
    return first  # type: ignore[no-any-return]


def _check_dim(dim: Any, shape: tuple[int, ...], options: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    rank = max(1, len(shape))
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim must be an int, not {dim!r}")
    if not -rank <= dim < rank:
        raise ValueError(f"dim={dim} is out of range for x of shape {list(shape)}. Use {-rank} to {rank - 1}")
    for name in ("lengths", "sink", *options):
        if dim % rank != rank - 1 and (options.get(name) or name in tensors):
            raise ValueError(f"{name} needs dim=-1, not dim={dim}")
    return dim % rank


def _check_score_mod(form: Form, shape: tuple[int, ...]) -> None:
    if "batch" in form.program.positions and len(shape) == 3:
        raise ValueError(
            f"score_mod reads batch, but the first axis of logits of shape {list(shape)} counts as head. "
            "Read head, or give the inputs an axis of heads with unsqueeze(1)"
        )
    m, n = (1, 1, *shape)[-2:]
    if form.needs_square and m != n:
        raise ValueError(
            f"{form.needs_square} needs a row_offset when M={m} and N={n} differ. "
            f"Pass row_offset={n - m} if the rows come last, as with a KV cache, or 0 if they come first"
        )


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    shapes = f"a has shape {list(a.shape)} and b has shape {list(b.shape)}"
    if min(a.dim(), b.dim()) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"{shapes}, but they must be [..., M, K] and [..., K, N]. A weight of [N, K] goes in as .mT")
    rank = max(a.dim(), b.dim())
    batches = list(zip(*((1,) * (rank - t.dim()) + tuple(t.shape[:-2]) for t in (a, b)), strict=True))
    if any(left != right and 1 not in (left, right) for left, right in batches):
        raise ValueError(
            f"{shapes}, whose batch dimensions do not broadcast: each pair must be equal, or one of them 1"
        )
    return (*(right if left == 1 else left for left, right in batches), a.shape[-2], b.shape[-1])


def _attention_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    shapes = f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
    if {q.dim(), k.dim(), v.dim()} != {4}:
        raise ValueError(f"{shapes}, but each must be [batch, heads, length, depth]")
    batches = [tensor.shape[0] for tensor in (q, k, v) if tensor.shape[0] != 1] or [1]
    needs = {
        "batch sizes that are equal, or 1": all(batch == batches[0] for batch in batches),
        "the same heads and length in k and v": k.shape[1:3] == v.shape[1:3],
        "a number of heads in k that divides q's": q.shape[1] % k.shape[1] == 0 if k.shape[1] else not q.shape[1],
        "the same depth in q and k": q.shape[3] == k.shape[3],
        f"a depth of at most {DEPTHS[-1]}": max(q.shape[3], v.shape[3]) <= DEPTHS[-1],
    }
    for need, met in needs.items():
        if not met:
            raise ValueError(f"{shapes}, but attention needs {need}")
    return (batches[0], *q.shape[1:3], k.shape[2])


def _check_dtypes(tensors: dict[str, Tensor], dtype: torch.dtype, out_dtype: Any) -> torch.dtype:
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype must be {_either(FLOATS)}, not {out_dtype!r}")
    allowed: dict[str, tuple[torch.dtype, ...]] = {
        **dict.fromkeys(("b", "key", "value"), (dtype,)),
        "bias": (dtype, torch.float32),
        "mask": (torch.bool,),
        "lengths": (torch.int32, torch.int64),
        "sink": (*FLOATS, torch.float64),
        "scale_tensor": (*FLOATS, torch.float64),
        "out": FLOATS if out_dtype is None else (out_dtype,),
    }
    for name, tensor in tensors.items():
        if not name.startswith("capture") and tensor.dtype not in (dtypes := allowed.get(name, FLOATS)):
            raise TypeError(f"{label(name)} has dtype {tensor.dtype}, but must be {_either(dtypes)}")
    return tensors["out"].dtype if "out" in tensors else out_dtype or dtype


def _either(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join(dict.fromkeys(map(str, dtypes)))


def _line_up(tensors: dict[str, Tensor], shape: tuple[int, ...]) -> dict[str, Tensor]:
    if "scale_tensor" in tensors and tensors["scale_tensor"].dim():
        raise ValueError(f"scale has shape {list(tensors['scale_tensor'].shape)}, but must be a number or 0-d")
    lined_up = dict(tensors)
    per_row = (*shape[:-1], 1)
    for name, target in {"bias": shape, "mask": shape, "sink": per_row, "lengths": shape[:-1]}.items():
        if name not in tensors:
            continue
        own = tuple(tensors[name].shape)
        ones = (1,) * (len(target) - len(own))
        padded = own + ones if name == "lengths" else ones + own
        if len(own) > len(target) or any(size not in (1, full) for size, full in zip(padded, target, strict=True)):
            end = "first" if name == "lengths" else "last"
            raise ValueError(f"{name} has shape {list(own)}, but must broadcast to {list(target)} from its {end} axis")
        if name == "lengths":
            lined_up[name] = tensors[name].reshape(padded + (1,) * bool(shape))
    return lined_up
