"""The `cuda` provider: ONNX Runtime's CUDA execution provider on a GPU lane."""

import functools
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Annotated, Any

from msgspec import Meta

from flowlane import Context, ModelError, ProviderError
from flowlane.device import CudaDevice, CudaStream, capture_lock
from flowlane_nodes.inference.cuda_lane import Arrays, Buffer, CudaLane
from flowlane_nodes.inference.provider import Inputs
from flowlane_nodes.inference.runtime import INSTALL_CUDA, create_session, onnxruntime
from flowlane_nodes.models.model import Model

_PROVIDER = "CUDAExecutionProvider"
_NO_GRAPH = -1


class CudaProvider:
    """ONNX Runtime on an NVIDIA GPU, replaying CUDA graphs unless `graphs` is false."""

    def __init__(self, *, device: Annotated[int, Meta(ge=0)] = 0, graphs: bool = True) -> None:
        self._index, self._graphs = device, graphs

    def lanes(self, threads: int) -> int:
        return 2  # one copies while the other computes

    def open(self, model: Model, example: Inputs, batch: int, ctx: Context) -> CudaLane:
        if _PROVIDER not in onnxruntime().get_available_providers():
            raise ProviderError(f"this ONNX Runtime is built without CUDA. Run: {INSTALL_CUDA}")
        device = CudaDevice(self._index)
        _load_libraries()
        _ = model.weights  # a download should not hold up other lanes behind the lock

        def lane(graphs: bool) -> CudaLane:
            runner = functools.partial(_OrtRunner, model, device, graphs, ctx)
            return CudaLane(device, runner, model, example, batch, ctx, graphs=graphs)

        if not ctx.shared.get("cuda graphs", self._graphs):
            return lane(graphs=False)
        reason = "its shapes or steps depend on the data"
        if not model.is_data_dependent:
            with capture_lock.exclusive():  # whatever the exception holds is freed in here
                try:
                    return lane(graphs=True)
                except ModelError:
                    raise
                except Exception as error:
                    reason = str(error)
        eager = lane(graphs=False)
        ctx.shared["cuda graphs"] = False
        ctx.event("eager", "warning", reason=f"the model cannot be captured: {reason}")
        return eager


@functools.cache
def _load_libraries() -> None:
    with redirect_stdout(sys.stderr):  # it prints its failures
        onnxruntime().preload_dlls()


class _OrtRunner:
    """Graphs belong to a session, a thread and an id, and replay ignores later bindings."""

    def __init__(
        self, model: Model, device: CudaDevice, graphs: bool, ctx: Context, stream: CudaStream
    ) -> None:
        settings = {
            "device_id": str(device.index),
            "user_compute_stream": str(stream.handle),
            "enable_cuda_graph": str(int(graphs)),
        }
        self._session = create_session(model, _PROVIDER, settings, threads=1)
        self._device = device.index
        self._names = [spec.name for spec in model.outputs]
        self._eagerly = _run_options(_NO_GRAPH)
        self._graphs: dict[int, tuple[Any, Any]] = {}
        placed: Counter[str] = Counter()
        for part in self._session.get_provider_graph_assignment_info():
            placed[part.ep_name] += len(part.get_nodes())
        if placed and not placed[_PROVIDER]:
            self.close()
            raise ProviderError("ONNX Runtime placed the whole model on the CPU")
        on_cpu = placed.total() - placed[_PROVIDER]
        if on_cpu and "placement" not in ctx.shared:
            ctx.shared["placement"] = placed
            ctx.event("operators_on_cpu", on_cpu=on_cpu, on_gpu=placed[_PROVIDER])

    def eager(self, inputs: Arrays) -> Arrays:
        outputs = self._session.run(self._names, dict(inputs), self._eagerly)
        return dict(zip(self._names, outputs, strict=True))

    def capture(
        self, key: int, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
    ) -> None:
        binding = self._session.io_binding()
        for bind, buffers in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, (address, shape, dtype) in buffers.items():
                bind(name, "cuda", self._device, dtype, shape, address)
        self._session.run_with_iobinding(binding, _run_options(key))  # warms up and captures
        unwaited = _run_options(key)
        unwaited.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._graphs[key] = binding, unwaited

    def replay(self, key: int) -> None:
        self._session.run_with_iobinding(*self._graphs[key])

    def close(self) -> None:
        self._graphs.clear()
        del self._session


def _run_options(graph: int) -> Any:
    options = onnxruntime().RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options
