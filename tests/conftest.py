from dataclasses import replace

import pytest
import torch

from routes import ROUTES
from softfuse import driver
from softfuse.problem import DEVICES

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def pytest_addoption(parser):
    parser.addoption("--limits", choices=DEVICES, help="give the GPU no more shared memory than this architecture has")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU, Ampere or newer")
    if item.get_closest_marker("gpu") and (limits := item.config.getoption("--limits")):
        gpu = driver.gpu(0)
        gpu.device = replace(gpu.device, shared_bytes=min(gpu.device.shared_bytes, DEVICES[limits].shared_bytes))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _params(routes):
    return [pytest.param(r, id=r.name, marks=[pytest.mark.gpu] * (r.device == "cuda")) for r in routes]


@pytest.fixture(params=_params(ROUTES))
def route(request):
    """Every operation and strategy, on the GPU and the CPU."""
    return request.param


@pytest.fixture(params=_params(r for r in ROUTES if r.strategy))
def gemm(request):
    """Every strategy of matmul_softmax, and the CPU."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
