"""ONNX Runtime with its inputs and outputs in host memory: `cpu`, and any provider by name."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from flowlane import Memory, Tensor
from flowlane_nodes.models.model import Model
from flowlane_nodes.models.onnx_header import TensorSpec, element_type
from flowlane_nodes.providers import ort_sessions
from flowlane_nodes.providers.base import Compiled, Provider
from flowlane_nodes.providers.ort_sessions import CPU, create_session
from flowlane_nodes.runtime.blocks import empty_block, frames_in_a_block
from flowlane_nodes.runtime.libraries import NotReady, onnxruntime
from flowlane_nodes.runtime.session import Host, Inputs, joined, rows_of
from flowlane_nodes.runtime.sharing import shared


@dataclass
class _SharedSession:
    """The single-threaded ONNX Runtime session that all lanes run, once there is one."""

    session: Any = None


class CpuProvider(Provider):
    """ONNX Runtime on the CPU."""

    def probe(self) -> None:
        onnxruntime()

    def open(self, model: Model, example: Inputs, batch: int, host: Host) -> "OrtSession":
        session = shared(host, _SharedSession).session
        if session is None:
            session = create_session(model, [(CPU, {})], host.threads, host)
            if host.threads == 1:  # it then runs on whichever thread calls, so lanes can share it
                shared(host, _SharedSession).session = session
        return OrtSession(session, model, host)

    def compile(self, model: Model, example: Inputs, batch: int, host: Host) -> Compiled:
        return Compiled("onnx", ort_sessions.optimised(model, "ORT_ENABLE_EXTENDED"))


class NamedProvider(Provider):
    """Any provider that is built into this ONNX Runtime. Its options are passed on as they are."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self._name, self._target = name, [(name, ort_sessions.as_settings(options))]

    def probe(self) -> None:
        if self._name not in (known := onnxruntime().get_available_providers()):
            raise NotReady(f"this ONNX Runtime has only {', '.join(known)}")

    def is_on_cpu(self) -> bool:
        return self._name == CPU

    def lanes(self, threads: int) -> int:
        return 1

    def open(self, model: Model, example: Inputs, batch: int, host: Host) -> "OrtSession":
        return OrtSession(create_session(model, self._target, host.threads, host), model, host)

    def compile(self, model: Model, example: Inputs, batch: int, host: Host) -> Compiled:
        return Compiled("onnx", ort_sessions.context_model(model, self._target))


class OrtSession:
    """A Session of ONNX Runtime, which writes its outputs into pooled tensors where it can."""

    memory: Memory | None = None

    def __init__(self, session: Any, model: Model, host: Host) -> None:
        self._session, self._model, self._host = session, model, host
        self._binding = session.io_binding()
        self._shapes_known = not model.is_data_dependent and all(
            spec.shape and None not in spec.shape[1 if model.batch is None else 0 :]
            for spec in model.outputs
        )
        self._takes_numpy = all(spec.dtype.isbuiltin == 1 for spec in model.inputs)  # no bfloat16
        self._operator_times: Counter[str] = Counter()
        self.facts: Mapping[str, Any] = {"threads_per_lane": host.threads}

    def run(
        self, frames: Sequence[Inputs], into: Mapping[str, Tensor] | None = None
    ) -> Mapping[str, Tensor]:
        """Run the model. An output goes straight into its tensor in `into`, if that can be done."""
        arrays, specs = joined(frames, self._model.batch), self._model.outputs
        if not self._shapes_known:
            results = self._session.run([spec.name for spec in specs], arrays)
            return {spec.name: Tensor(x) for spec, x in zip(specs, results, strict=True)}
        for name, array in arrays.items():
            kind = element_type(array.dtype)
            self._binding.bind_input(name, "cpu", 0, kind, array.shape, array.ctypes.data)
        outputs = {}
        for spec in specs:
            shape = tuple(size or len(next(iter(arrays.values()))) for size in spec.shape or ())
            tensor = into.get(spec.name) if into else None
            fits = tensor is not None and tensor.device is None and tensor.is_contiguous
            if tensor is None or not fits or tensor.shape != shape:
                tensor = self._host.empty(shape, spec.dtype)
            outputs[spec.name], kind = tensor, element_type(spec.dtype)
            self._binding.bind_output(spec.name, "cpu", 0, kind, shape, tensor.address)
        self._session.run_with_iobinding(self._binding)
        return outputs

    def run_each(self, frames: Sequence[Inputs]) -> list[dict[str, Tensor]]:
        """Run the model once for each of these frames, whose inputs have the same shapes."""
        rows, specs = rows_of(frames[0]), self._model.outputs
        if not (self._shapes_known and self._takes_numpy and self._model.batch in (None, rows)):
            return [dict(self.run([frame])) for frame in frames]
        shapes = {spec: tuple([size or rows for size in spec.shape or ()]) for spec in specs}
        step = frames_in_a_block(max(prod(shapes[spec]) * spec.dtype.itemsize for spec in specs))
        try:
            runs = (frames[start : start + step] for start in range(0, len(frames), step))
            return [outputs for run in runs for outputs in self._run_into_blocks(run, shapes)]
        finally:
            for name, tensor in frames[0].items():  # or the binding would keep the last buffer
                self._binding.bind_cpu_input(name, np.empty(0, tensor.dtype))

    def _run_into_blocks(
        self, frames: Sequence[Inputs], shapes: Mapping[TensorSpec, tuple[int, ...]]
    ) -> list[dict[str, Tensor]]:
        binding, blocks, results = self._binding, [], []
        for spec, shape in shapes.items():
            block = empty_block(self._host, len(frames), shape, spec.dtype)
            addresses = count(block.address, prod(shape) * spec.dtype.itemsize)
            blocks.append((spec.name, element_type(spec.dtype), shape, block, addresses))
        for index, frame in enumerate(frames):
            for name, tensor in frame.items():
                binding.bind_cpu_input(name, np.asarray(tensor.numpy(), order="C"))
            outputs = {}
            for name, kind, shape, block, addresses in blocks:
                binding.bind_output(name, "cpu", 0, kind, shape, next(addresses))
                outputs[name] = block[index * shape[0] : (index + 1) * shape[0]]
            self._session.run_with_iobinding(binding)
            results.append(outputs)
        return results

    def operator_times(self) -> Mapping[str, float]:
        if path := self._session.end_profiling():
            for event in json.loads(Path(path).read_text()):
                if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
                    self._operator_times[event["args"]["op_name"]] += event["dur"]
        return {name: micros / 1000 for name, micros in self._operator_times.most_common()}

    def close(self) -> None:
        shared(self._host, _SharedSession).session = None
        del self._binding, self._session
