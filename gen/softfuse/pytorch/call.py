"""A prepared GPU call: all the work that tensors of the same shapes, strides and alignment share."""

from typing import Any

import torch

from softfuse import driver
from softfuse.launch import bind
from softfuse.pytorch import overlap
from softfuse.pytorch.lower import aligned_copy, lower
from softfuse.pytorch.request import Request, Result, tensor_names

# Each public twin of these costs about as much as the launch. They are what torch.compile's own code calls.
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
_allocate: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined,unused-ignore]


class GpuCall:
    def __init__(self, request: Request) -> None:
        self._ordinal = request.device.index
        gpu = driver.gpu(self._ordinal)
        lowered, results = lower(request, gpu.device), request.results()
        self._results = [(tuple(result.shape), result.stride(), result.dtype) for result in results.values()]

        # A call's values come in this order: the scalars, the given tensors, the ones allocated here.
        program = request.program
        scalars = ["scale", "bias_scale", *(program.numbers if program else ())]
        names, allocated = list(request.tensors), [*results, "workspace"]
        indices = [f"{name}_index" for name in program.positions] if program else []
        variables = [*scalars, *(f"{name}.address" for name in names + allocated + indices)]
        self._scalars, self._indices = len(scalars), [0] * len(indices)
        launchers: dict[str, Any] = {}
        self._launches = []
        for piece in lowered.pieces:
            alike = repr(piece.problem.views) if len(lowered.pieces) > 1 else ""
            if alike not in launchers:
                launchers[alike] = bind(gpu, piece.problem, request.strategy, variables)
            offsets = [0] * len(scalars) + [piece.offsets.get(name, 0) for name in names + allocated + indices]
            self._launches.append((launchers[alike].launch, offsets if any(offsets) else None))
        self._workspace_bytes = max(launcher.workspace_bytes for launcher in launchers.values())

        places = {name: place for place, name in enumerate(tensor_names(request.op, program))}
        self._copied = [(name, places[name]) for name in lowered.copied]
        self._extents = [(name, places[name], overlap.extent(request.tensors[name])) for name in names]

    def run(self, given: tuple[Any, ...], values: list[float]) -> Result:
        """`values` is the scalars, then the address of each tensor in `given`."""
        if _current_device() != self._ordinal:
            with torch.cuda.device(self._ordinal):
                return self.run(given, values)
        results = []
        if (out := given[-1]) is not None:
            self._check_overlap(given, values)
            torch.autograd.graph.increment_version(out)
            results.append(out)
        for shape, strides, dtype in self._results:
            results.append(result := _allocate(shape, strides, dtype))
            values.append(result.data_ptr())
        # Scratch may be freed on return: the allocator gives it only to later work on this stream.
        if self._workspace_bytes:
            workspace = _allocate((self._workspace_bytes,), (1,), torch.uint8)
            values.append(workspace.data_ptr())
        else:
            values.append(0)
        values += self._indices
        copies = []
        for name, place in self._copied:
            copies.append(aligned_copy(name, given[place]))
            values[self._scalars + place] = copies[-1].data_ptr()

        stream = _current_stream(self._ordinal)
        for launch, offsets in self._launches:
            launch([sum(pair) for pair in zip(values, offsets, strict=True)] if offsets else values, stream)
        return tuple(results) if len(results) > 1 else results[0]

    def _check_overlap(self, given: tuple[Any, ...], values: list[float]) -> None:
        out_start, out_end = values[-1], values[-1] + self._extents[-1][2]
        for start, (name, place, extent) in zip(values[self._scalars : -1], self._extents, strict=False):
            if start < out_end and out_start < start + extent:
                overlap.check_input(name, given[place], given[-1])
