"""Carries out a Plan for one problem. Between calls only addresses and scalars change."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cu

from softfuse.driver import Gpu, checked
from softfuse.expr import Values, evaluate, round_up
from softfuse.kernel import Kernel
from softfuse.lookup import find
from softfuse.plan import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, Launch, TensorMap
from softfuse.problem import Device, Problem

_ELEMENT_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32"}
_SWIZZLES = {16: "NONE", 32: "32B", 64: "64B", 128: "128B"}


@cache
def _functions(gpu: Gpu, kernel: Kernel) -> list[Any]:
    return gpu.load(kernel.cubin, [launch.entry for launch in kernel.plan.launches])


class Launcher:
    """A loaded kernel with its arguments packed. A call passes the values named in `variables`."""

    def __init__(self, gpu: Gpu, kernel: Kernel, values: Values, variables: Sequence[str]) -> None:
        plan = kernel.plan
        self._gpu, self._context, self._lock = gpu, int(gpu.context), threading.Lock()
        self._values = plan.resolve(dict.fromkeys(variables, 0) | dict(values))
        self.workspace_bytes = evaluate(plan.workspace_bytes, self._values)

        self._memory = ctypes.create_string_buffer(plan.argument_bytes + TENSOR_MAP_ALIGNMENT)
        address = round_up(ctypes.addressof(self._memory), TENSOR_MAP_ALIGNMENT)
        start = address - ctypes.addressof(self._memory)
        self._pointer = ctypes.c_void_p(address)
        self._arguments = ctypes.addressof(self._pointer)

        self._setters: list[list[Callable[[Any], object]]] = [[] for _ in variables]
        setters = dict(zip(variables, self._setters, strict=True))
        for offset, slot, member in plan.slots:
            if member in setters:
                setters[member].append(partial(slot.pack_into, self._memory, start + offset))
            else:
                slot.pack_into(self._memory, start + offset, evaluate(member, self._values))
        for index, tensor_map in enumerate(plan.maps):
            descriptor = _Descriptor(tensor_map, self._values, address + index * TENSOR_MAP_BYTES)
            setters[f"{tensor_map.tensor}.address"].append(descriptor.point_at)

        self._launches = [
            (_launch_config(launch, self._values, gpu.device), function)
            for launch, function in zip(plan.launches, _functions(gpu, kernel), strict=True)
        ]
        self._last = plan.launches[-1]
        self._current: list[float | None] = [None] * len(variables)
        self._stream = 0

    def tighter_limits(self, device: Device) -> Device | None:
        """Blocks that wait for each other must all run at once. If they cannot, the limits to choose again with."""
        cluster = evaluate(self._last.cluster, self._values)
        if not self._last.cooperative and cluster <= 2:
            return None
        config, function = (
            _launch_config(replace(self._last, cooperative=False), self._values, device, query=True),
            self._launches[-1][1],
        )
        with self._gpu.current():
            if cluster > 1:
                at_once = cluster * checked(cu.cuOccupancyMaxActiveClusters(function, config))
            else:
                shape = config.blockDimX, config.sharedMemBytes
                at_once = device.sms * checked(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, *shape))
        if not self._last.cooperative:
            return None if at_once else replace(device, largest_cluster=cluster // 2)
        if at_once >= config.gridDimX:
            return None
        return replace(device, sms=min(device.sms - 1, at_once))

    def launch(self, variables: list[float], stream: int) -> None:
        if int(cu.cuCtxGetCurrent()[1]) != self._context:
            with self._gpu.current():
                return self.launch(variables, stream)
        # The driver copies the arguments during the launch. Until then they are this thread's.
        with self._lock:
            if variables != (current := self._current):
                for index, value in enumerate(variables):
                    if value != current[index]:
                        current[index] = None  # in case a setter is interrupted
                        for setter in self._setters[index]:
                            setter(value)
                        current[index] = value
            if stream != self._stream:
                for config, _ in self._launches:
                    config.hStream = stream
                self._stream = stream
            for config, function in self._launches:
                if (status := cu.cuLaunchKernelEx(config, function, self._arguments, 0))[0]:
                    checked(status)


def bind(gpu: Gpu, problem: Problem, strategy: str, variables: Sequence[str]) -> Launcher:
    """Finds and loads a kernel for the problem."""
    device: Device | None = gpu.device
    while device:
        launcher = Launcher(gpu, find(problem, device, strategy), problem.values(device), variables)
        device = launcher.tighter_limits(device)
    return launcher


class _Descriptor:
    """A tensor map inside the argument struct. Encoding it costs eight times as much as moving it."""

    def __init__(self, tensor_map: TensorMap, values: Values, place: int) -> None:
        self._map, self._values, self._place = tensor_map, values, place
        self._encoded: Any = None

    def point_at(self, address: int) -> None:
        if self._encoded is not None:
            checked(cu.cuTensorMapReplaceAddress(self._encoded, address))
            return
        tensor_map, rank = self._map, len(self._map.sizes)
        swizzle = _SWIZZLES[tensor_map.box[0] * tensor_map.element_bytes]
        encoded = cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENT_TYPES[tensor_map.element_bytes]}"),
            rank,
            address,
            [cu.cuuint64_t(evaluate(size, self._values)) for size in tensor_map.sizes],
            [cu.cuuint64_t(evaluate(stride, self._values)) for stride in tensor_map.strides],
            [cu.cuuint32_t(size) for size in tensor_map.box],
            [cu.cuuint32_t(1)] * rank,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self._place, checked(encoded).getPtr(), TENSOR_MAP_BYTES)
        self._encoded = cu.CUtensorMap(_ptr=self._place)


def _launch_config(launch: Launch, values: Values, device: Device, query: bool = False) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.blockDimX = evaluate(launch.blocks, values), evaluate(launch.threads, values)
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = evaluate(launch.shared_bytes, values)
    cluster = evaluate(launch.cluster, values)

    wanted: dict[str, tuple[int, ...]] = {}
    if cluster > 1:
        wanted["CLUSTER_DIMENSION"] = (cluster, 1, 1)
    if launch.cooperative:
        wanted["COOPERATIVE"] = (1,)
    if device.capability >= 90 and not query:
        wanted["PROGRAMMATIC_STREAM_SERIALIZATION"] = (1,)  # see await_earlier_kernels in view.cuh
    config.attrs = [_attribute(name, numbers) for name, numbers in wanted.items()]
    config.numAttrs = len(wanted)
    return config


@cache
def _attribute(name: str, numbers: tuple[int, ...]) -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    packed = struct.pack(f"{len(numbers)}i", *numbers)
    ctypes.memmove(attribute.value.getPtr(), packed, len(packed))
    return attribute
