"""The CUDA driver: devices, their contexts and loaded kernels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from softfuse.problem import DEVICES, Device


class DriverError(RuntimeError):
    pass


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call that succeeded."""
    if result[0]:
        raise DriverError(f"the CUDA driver reported {result[0].name}")
    return result[-1]


def describe(ordinal: int) -> Device:
    checked(cu.cuInit(0))
    handle = checked(cu.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute(key, handle)))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    device = Device(
        name=checked(cu.cuDeviceGetName(256, handle)).split(b"\0")[0].decode(),
        capability=capability,
        sms=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        # Beyond the portable 8, only where it is known to work.
        largest_cluster=1 if capability < 90 else 16 if capability == 90 else 8,
    )
    mainloop = os.environ.get("SOFTFUSE_MAINLOOP") or "auto"
    if mainloop not in ("auto", "portable"):
        raise DriverError(f"SOFTFUSE_MAINLOOP must be 'auto' or 'portable', not {mainloop!r}")
    as_ampere = capability >= 80 and (mainloop == "portable" or device.architecture not in DEVICES)
    return device.as_ampere() if as_ampere else device


class Gpu:
    """A device and its primary context, which is the one PyTorch uses."""

    def __init__(self, ordinal: int) -> None:
        self.device = describe(ordinal)
        self.context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(ordinal))))

    @contextmanager
    def current(self) -> Iterator[None]:
        checked(cu.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def load(self, cubin: bytes, entries: list[str]) -> list[Any]:
        """The cubin's functions. They stay loaded, since a CUDA graph may refer to them."""
        attributes = cu.CUfunction_attribute
        with self.current():
            module = checked(cu.cuModuleLoadData(cubin))
            functions = [checked(cu.cuModuleGetFunction(module, entry.encode())) for entry in entries]
            for function in functions:
                limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(cu.cuFuncSetAttribute(function, limit, self.device.shared_bytes))
                if self.device.largest_cluster > 8:
                    large = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                    checked(cu.cuFuncSetAttribute(function, large, 1))
        return functions


@cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)


def device_count() -> int:
    """0 where there is no driver."""
    try:
        checked(cu.cuInit(0))
        return int(checked(cu.cuDeviceGetCount()))
    except (RuntimeError, OSError):
        return 0


def driver_version() -> tuple[int, int]:
    version = checked(cu.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10
