"""These tests use no entry point and no video library, so they run from a bare source tree."""

import gc
from types import SimpleNamespace

import onnxruntime
import pytest

from flowlane.device import CudaDevice, DeviceError
from tests.gpu import simulated_runtime

CUDA = "flowlane_nodes.inference.cuda:CudaProvider"
KERNEL = "tests.gpu.kernel_provider:KernelProvider"


@pytest.fixture
def simulated(monkeypatch):
    device = simulated_runtime.install(monkeypatch)
    yield SimpleNamespace(provider=CUDA, device=device, faults=device.faults)
    gc.collect()
    CudaDevice().pinned.collect()  # what the test's results held until now
    assert device.faults == []
    assert device.leaks() == []


@pytest.fixture
def hardware():
    try:
        return CudaDevice()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def onnx_runtime(hardware):
    if simulated_runtime.CUDA not in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime is built without CUDA")
    return SimpleNamespace(provider=CUDA, faults=[])


@pytest.fixture
def cupy_kernel(hardware):
    return SimpleNamespace(provider=KERNEL, faults=[])


def _on(*names):
    return [pytest.param(n, marks=[] if n == "simulated" else [pytest.mark.gpu]) for n in names]


@pytest.fixture(params=_on("simulated", "onnx_runtime", "cupy_kernel"))
def gpu(request):
    """Each way to run the lane: its `provider`, and the `faults` that a simulation noted."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=_on("simulated", "onnx_runtime"))
def ort_gpu(request):
    return request.getfixturevalue(request.param)
