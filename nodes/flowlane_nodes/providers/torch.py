"""The `torch` provider: a module or an exported program, on the CPU or on a GPU lane."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from flowlane import Memory, Tensor
from flowlane.device import CudaDevice, CudaStream
from flowlane_nodes.gpu.lane import Arrays, Runner
from flowlane_nodes.gpu.options import Index
from flowlane_nodes.models import torch_source
from flowlane_nodes.models.model import Model
from flowlane_nodes.models.torch_source import import_torch
from flowlane_nodes.providers.gpu import GpuProvider
from flowlane_nodes.runtime.libraries import NotReady, library
from flowlane_nodes.runtime.session import Host, Inputs, Session, joined
from flowlane_nodes.runtime.sharing import shared

_WARM_UPS = 3


@dataclass
class _SharedModel:
    """The first lane's model, which the others use so that all have the same weights."""

    model: Model | None = None


class TorchProvider(GpuProvider):
    """PyTorch, on `device`: a GPU's number, `cpu`, or by default GPU 0 if torch has one."""

    formats = ("torch",)

    def __init__(
        self, *, device: Index | Literal["cpu"] | None = None, graphs: bool = True
    ) -> None:
        super().__init__(device=device if isinstance(device, int) else 0, graphs=graphs)
        self._wanted = device

    def _is_on_gpu(self) -> bool:
        if self._wanted is not None:
            return self._wanted != "cpu"
        with suppress(NotReady):
            return bool(import_torch().cuda.is_available())
        return False

    def probe(self) -> None:
        torch = import_torch()
        if self._is_on_gpu() and not torch.cuda.is_available():
            remedy = "install a CUDA build of torch, and check the driver with nvidia-smi"
            raise NotReady("torch finds no GPU", "device present", remedy)
        if self._is_on_gpu():
            self.gpu()

    def is_on_cpu(self) -> bool:
        return not self._is_on_gpu()

    def lanes(self, threads: int) -> int:
        return 2 if self._is_on_gpu() else 1  # its CPU threads are set for the whole process

    def open(self, model: Model, example: Inputs, batch: int, host: Host) -> Session:
        first = shared(host, _SharedModel)
        model = first.model = first.model or model
        if not self._is_on_gpu():
            return _CpuSession(_module(model, "cpu"), model)
        device = self.gpu()

        def runner(stream: CudaStream, graphs: bool) -> Runner:
            return _TorchRunner(model, device, stream, graphs)

        return self.lane(device, runner, model, example, batch, host)


def _module(model: Model, device: str) -> Any:
    loaded, example = model.torch_source
    if example is not None:
        return copy.deepcopy(loaded).to(device)
    passes = library("torch.export.passes", "pip install --upgrade torch")
    return passes.move_to_device_pass(loaded, device).module()


def _run(module: Any, arrays: Arrays, device: str) -> Arrays:
    torch = import_torch()
    with torch.inference_mode():
        # torch has no read-only tensors, and a module may work in place.
        inputs = [torch.tensor(array, device=device) for array in arrays.values()]
        return {
            name: x.cpu().numpy()
            for name, x in torch_source.outputs_by_name(module(*inputs)).items()
        }


class _CpuSession:
    """A Session that runs a torch module on the CPU."""

    memory: Memory | None = None

    def __init__(self, module: Any, model: Model) -> None:
        self._module, self._model = module, model
        self.facts: Mapping[str, Any] = {"device": "cpu"}

    def run(self, frames: Sequence[Inputs]) -> Mapping[str, Tensor]:
        outputs = _run(self._module, joined(frames, self._model.batch), "cpu")
        return {name: Tensor(array) for name, array in outputs.items()}

    def close(self) -> None:
        del self._module


class _TorchRunner:
    """A Runner for a torch module.

    torch captures by itself, so that its allocator keeps the graph's memory for the graph.
    """

    def __init__(self, model: Model, device: CudaDevice, stream: CudaStream, graphs: bool) -> None:
        self.captures_itself = graphs
        self._torch, self._device = import_torch(), f"cuda:{device.index}"
        self._stream = self._torch.cuda.ExternalStream(stream.handle, self._device)
        with self._torch.cuda.stream(self._stream):
            self._module = _module(model, self._device)
        self._buffers: dict[int, tuple[list[Any], dict[str, Any]]] = {}
        self._graphs: dict[int, Any] = {}

    def eager(self, inputs: Arrays) -> Arrays:
        with self._torch.cuda.stream(self._stream):
            return _run(self._module, inputs, self._device)

    def bind(self, key: int, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        torch = self._torch
        self._buffers[key] = (
            [torch.as_tensor(tensor, device=self._device) for tensor in inputs.values()],
            {
                name: torch.as_tensor(tensor, device=self._device)
                for name, tensor in outputs.items()
            },
        )
        if self.captures_itself:
            for _ in range(_WARM_UPS):
                self.launch(key)
            graph = torch.cuda.CUDAGraph()
            self._stream.synchronize()
            with torch.cuda.stream(self._stream):  # torch.cuda.graph stays on it if it fails
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._forward(key)
                finally:
                    graph.capture_end()
            self._graphs[key] = graph

    def launch(self, key: int) -> None:
        with self._torch.cuda.stream(self._stream):
            if key in self._graphs:
                self._graphs[key].replay()
            else:
                self._forward(key)

    def _forward(self, key: int) -> None:
        inputs, outputs = self._buffers[key]
        with self._torch.no_grad():
            for name, value in torch_source.outputs_by_name(self._module(*inputs)).items():
                outputs[name].copy_(value)

    def close(self) -> None:
        self._graphs.clear()
        self._buffers.clear()
        del self._module
        self._torch.cuda.empty_cache()  # its cached blocks are tied to a stream that is about to go
