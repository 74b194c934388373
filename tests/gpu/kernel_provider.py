"""The GPU lane over a CuPy kernel, for a machine whose ONNX Runtime is built without CUDA."""

import math

import numpy as np

from flowlane.device import CudaDevice
from flowlane_nodes.inference.cuda_lane import CudaLane

# y = 2x + 1, as the `affine` model, and slowly, so that a host that does not wait is found out.
SOURCE = """
extern "C" __global__ void affine(const float* x, float* y, int count) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    for (long long start = clock64(); clock64() - start < 4000000;) {}
    if (at < count) y[at] = 2 * x[at] + 1;
}
"""


class KernelProvider:
    def lanes(self, threads):
        return 2

    def open(self, model, example, batch, ctx):
        return CudaLane(CudaDevice(), KernelRunner, model, example, batch, ctx, graphs=True)


class KernelRunner:
    def __init__(self, stream):
        import cupy

        self._cupy, self._graphs = cupy, {}
        self._stream = cupy.cuda.ExternalStream(stream.handle)
        self._kernel = cupy.RawKernel(SOURCE, "affine")

    def eager(self, inputs):
        return {"y": 2 * inputs["x"] + 1}

    def capture(self, key, inputs, outputs):
        count = math.prod(inputs["x"].shape)
        pointers = np.uint64(inputs["x"].address), np.uint64(outputs["y"].address)
        launch = (count // 64 + 1,), (64,), (*pointers, np.int32(count))
        with self._stream:
            self._kernel(*launch)  # compiles it, which a capture would not allow
            self._stream.synchronize()
            self._stream.begin_capture(self._cupy.cuda.runtime.streamCaptureModeThreadLocal)
            try:
                self._kernel(*launch)
            finally:
                self._graphs[key] = self._stream.end_capture()

    def replay(self, key):
        self._graphs[key].launch(self._stream)

    def close(self):
        self._graphs.clear()
