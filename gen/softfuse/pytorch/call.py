"""A prepared GPU call: all the work that tensors of the same shapes, strides and alignment share."""

from typing import Any

import torch
from torch import Tensor

from softfuse import driver
from softfuse.launch import bind
from softfuse.pytorch import overlap
from softfuse.pytorch.lower import aligned_copy, lower
from softfuse.pytorch.request import INPUTS, OPTIONAL, Request

# torch.cuda.current_stream() builds an object, which costs as much as the launch.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class GpuCall:
    def __init__(self, request: Request) -> None:
        lowered, self._device = lower(request), request.device
        self._ordinal = request.device.index
        self._shape, self._dtype = request.shape, request.out_dtype
        self._lse_shape = request.lse_shape if request.return_lse else None

        # A call's values come in this order: the scalars, the given tensors, the ones allocated here.
        names = list(request.tensors)
        allocated = ["out"] * ("out" not in names) + ["lse"] * request.return_lse + ["workspace"]
        variables = ["scale", "bias_scale", *(f"{name}.address" for name in names + allocated)]
        gpu = driver.gpu(self._ordinal)
        launchers: dict[str, Any] = {}
        self._launches = []
        for piece in lowered.pieces:
            alike = repr(piece.problem.views) if len(lowered.pieces) > 1 else ""
            if alike not in launchers:
                launchers[alike] = bind(gpu, piece.problem, request.strategy, variables)
            offsets = [0, 0, *(piece.offsets.get(name, 0) for name in names + allocated)]
            self._launches.append((launchers[alike], offsets if any(offsets) else None))
        self._workspace_bytes = max(launcher.workspace_bytes for launcher in launchers.values())

        places = {name: place for place, name in enumerate((*INPUTS[request.op], *OPTIONAL))}
        self._copied = [(name, places[name]) for name in lowered.copied]
        self._extents = [(name, places[name], overlap.extent(request.tensors[name])) for name in names]

    def __call__(self, given: tuple[Any, ...], values: list[float]) -> Tensor | tuple[Tensor, Tensor]:
        """`values` is the two scalars, then the address of each tensor in `given`."""
        out = given[-1]
        if out is None:
            out = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            values.append(out.data_ptr())
        else:
            self._check_overlap(given, values)
            torch.autograd.graph.increment_version(out)
        result = out
        if self._lse_shape is not None:
            lse = torch.empty(self._lse_shape, dtype=torch.float32, device=self._device)
            values.append(lse.data_ptr())
            result = out, lse
        # Scratch may be freed on return: the allocator gives it only to later work on this stream.
        if self._workspace_bytes:
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
            values.append(workspace.data_ptr())
        else:
            values.append(0)
        copies = []
        for name, place in self._copied:
            copies.append(aligned_copy(name, given[place]))
            values[2 + place] = copies[-1].data_ptr()

        stream = _current_stream(self._ordinal)  # type: ignore[misc]
        for launch, offsets in self._launches:
            launch([sum(pair) for pair in zip(values, offsets, strict=True)] if offsets else values, stream)
        return result  # type: ignore[no-any-return]

    def _check_overlap(self, given: tuple[Any, ...], values: list[float]) -> None:
        out_start, out_end = values[-1], values[-1] + self._extents[-1][2]
        for start, (name, place, extent) in zip(values[2:-1], self._extents, strict=False):
            if start < out_end and out_start < start + extent:
                overlap.check_input(name, given[place], given[-1])
