"""ONNX Runtime's CUDA and TensorRT providers, on a GPU lane."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any

from flowlane import Tensor
from flowlane.device import CudaDevice, CudaStream
from flowlane_nodes.gpu.lane import Arrays, CudaLane, Runner
from flowlane_nodes.gpu.options import Index
from flowlane_nodes.models.model import Model
from flowlane_nodes.providers import ort_sessions
from flowlane_nodes.providers.base import Compiled
from flowlane_nodes.providers.cache import cache_path
from flowlane_nodes.providers.gpu import GpuProvider
from flowlane_nodes.providers.ort_sessions import INSTALL_CUDA, INSTALL_TENSORRT_10, create_session
from flowlane_nodes.runtime.libraries import NotReady, library, onnxruntime
from flowlane_nodes.runtime.session import Host, Inputs

_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_NO_GRAPH = -1


class CudaProvider(GpuProvider):
    """ONNX Runtime on an NVIDIA GPU."""

    remedy = INSTALL_CUDA

    def probe(self) -> None:
        if _CUDA not in onnxruntime().get_available_providers():
            raise NotReady("this ONNX Runtime is built without CUDA", "installed", INSTALL_CUDA)
        self.gpu()
        _load_libraries()

    def open(self, model: Model, example: Inputs, batch: int, host: Host) -> CudaLane:
        device = self.gpu()
        _ = model.weights  # a download should not hold up other lanes behind the lock

        def runner(stream: CudaStream, graphs: bool) -> Runner:
            settings = {**_on(device, stream), "enable_cuda_graph": str(int(graphs))}
            session = create_session(model, [(_CUDA, settings)], 1, host)
            return _OrtRunner(lambda key: session, device, model, captures=graphs)

        return self.lane(device, runner, model, example, batch, host)

    def compile(self, model: Model, example: Inputs, batch: int, host: Host) -> Compiled:
        return Compiled("onnx", ort_sessions.optimised(model, "ORT_ENABLE_BASIC"))


class OrtTensorRtProvider(CudaProvider):
    """ONNX Runtime with TensorRT 10, and CUDA for the operators that TensorRT lacks."""

    remedy = INSTALL_TENSORRT_10

    def __init__(self, *, device: Index = 0, graphs: bool = True, fp16: bool = True) -> None:
        super().__init__(device=device, graphs=graphs)
        self._fp16 = fp16

    def probe(self) -> None:
        if _TENSORRT not in onnxruntime().get_available_providers():
            raise NotReady("this ONNX Runtime is built without TensorRT", "installed", INSTALL_CUDA)
        version = library("tensorrt", INSTALL_TENSORRT_10).__version__  # it loads the libraries too
        if not version.startswith("10."):
            reason = f"ONNX Runtime needs TensorRT 10, and this is {version}"
            raise NotReady(reason, "libraries load", INSTALL_TENSORRT_10)
        super().probe()

    def open(self, model: Model, example: Inputs, batch: int, host: Host) -> CudaLane:
        device = self.gpu()
        key = {
            **model.hashes(),
            "shapes": {name: tensor.shape for name, tensor in example.items()},
            "fp16": self._fp16,
            "versions": [
                onnxruntime().__version__,
                library("tensorrt", INSTALL_TENSORRT_10).__version__,
            ],
            "gpu": [device.name, device.capability],
        }

        def runner(stream: CudaStream, graphs: bool) -> Runner:
            # A session has one TensorRT context, which a graph freezes, so each bucket has its own.
            @functools.cache
            def session(bucket: int) -> Any:
                rows = bucket if model.batch is None else 0
                folder = cache_path("ort-tensorrt", {**key, "rows": rows})
                folder.mkdir(0o755, parents=True, exist_ok=True)
                cache = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}
                own = {**_on(device, stream), **cache, "trt_fp16_enable": str(self._fp16)}
                return create_session(
                    model, [(_TENSORRT, own), (_CUDA, _on(device, stream))], 1, host
                )

            return _OrtRunner(session, device, model, captures=False)

        return self.lane(device, runner, model, example, batch, host)

    def compile(self, model: Model, example: Inputs, batch: int, host: Host) -> Compiled:
        settings = {"device_id": str(self.gpu().index), "trt_fp16_enable": str(self._fp16)}
        return Compiled("onnx", ort_sessions.context_model(model, [(_TENSORRT, settings)]))


def _on(device: CudaDevice, stream: CudaStream) -> dict[str, str]:
    return {"device_id": str(device.index), "user_compute_stream": str(stream.handle)}


@functools.cache
def _load_libraries() -> None:
    with redirect_stdout(sys.stderr):  # it prints its failures
        onnxruntime().preload_dlls()


class _OrtRunner:
    """A Runner for ONNX Runtime.

    Its own graphs belong to a session, a thread and an id, and replay ignores later bindings.
    """

    def __init__(
        self, session_for: Callable[[int], Any], device: CudaDevice, model: Model, captures: bool
    ) -> None:
        self.captures_itself = captures
        self._session_for, self._device = session_for, device.index
        self._names = [spec.name for spec in model.outputs]
        self._eagerly = _run_options(_NO_GRAPH)
        self._bound: dict[int, tuple[Any, Any]] = {}

    def eager(self, inputs: Arrays) -> Arrays:
        outputs = self._session_for(0).run(self._names, dict(inputs), self._eagerly)
        return dict(zip(self._names, outputs, strict=True))

    def bind(self, key: int, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        binding, graph = (
            self._session_for(key).io_binding(),
            key if self.captures_itself else _NO_GRAPH,
        )
        for bind, buffers in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, buffer in buffers.items():
                bind(name, "cuda", self._device, buffer.dtype, buffer.shape, buffer.address)
        self._session_for(key).run_with_iobinding(binding, _run_options(graph))  # and captures
        unwaited = _run_options(graph)
        unwaited.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._bound[key] = binding, unwaited

    def launch(self, key: int) -> None:
        self._session_for(key).run_with_iobinding(*self._bound[key])

    def close(self) -> None:
        self._bound.clear()
        del self._session_for


def _run_options(graph: int) -> Any:
    options = onnxruntime().RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options
