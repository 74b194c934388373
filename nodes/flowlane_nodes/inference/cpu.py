"""The `cpu` provider."""

from collections.abc import Mapping, Sequence
from typing import Any

from flowlane import Context, Memory, Tensor
from flowlane_nodes.inference.provider import Inputs, joined
from flowlane_nodes.inference.runtime import create_session
from flowlane_nodes.models.model import Model


class CpuProvider:
    """ONNX Runtime on the CPU."""

    def lanes(self, threads: int) -> int:
        return threads  # for throughput, N single-threaded lanes beat one N-threaded session

    def open(self, model: Model, example: Inputs, batch: int, ctx: Context) -> "CpuSession":
        session = ctx.shared.get("cpu session")
        if session is None:
            session = create_session(model, "CPUExecutionProvider", {}, ctx.threads)
            if ctx.threads == 1:  # it then runs on whichever thread calls, so lanes can share it
                ctx.shared["cpu session"] = session
        return CpuSession(session, model, ctx)


class CpuSession:
    memory: Memory | None = None

    def __init__(self, session: Any, model: Model, ctx: Context) -> None:
        self._session, self._model, self._ctx = session, model, ctx
        self._binding = session.io_binding()
        self._shapes_known = not model.is_data_dependent and all(
            spec.shape and None not in spec.shape[1 if model.batch is None else 0 :]
            for spec in model.outputs
        )
        self.facts: Mapping[str, Any] = {"threads_per_lane": ctx.threads}

    def run(self, frames: Sequence[Inputs]) -> Mapping[str, Tensor]:
        arrays, specs = joined(frames, self._model), self._model.outputs
        if not self._shapes_known:
            results = self._session.run([spec.name for spec in specs], arrays)
            return {spec.name: Tensor(x) for spec, x in zip(specs, results, strict=True)}
        for name, array in arrays.items():
            self._binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        outputs = {}
        for spec in specs:
            shape = [size or len(next(iter(arrays.values()))) for size in spec.shape or ()]
            outputs[spec.name] = tensor = self._ctx.empty(shape, spec.dtype)
            address = tensor.numpy().ctypes.data
            self._binding.bind_output(spec.name, "cpu", 0, spec.dtype, shape, address)
        self._session.run_with_iobinding(self._binding)
        return outputs

    def close(self) -> None:
        self._ctx.shared.pop("cpu session", None)
        del self._binding, self._session
