"""`cupy_node`: a function of CuPy arrays as a node on a GPU lane."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

from numpy.typing import NDArray

from flowlane import Context, GraphError, Tensor
from flowlane.device import CudaDevice, CudaStream, cupy
from flowlane_nodes.gpu.lane import Arrays, CudaLane, Workload, open_lane
from flowlane_nodes.gpu.transfer import Transfers

_OUTPUT = "output"


def cupy_node(function: Callable[..., Any]) -> type:
    """Make a node of a function that takes CuPy arrays and returns one, which stays on the GPU.

    It is captured on the first frame and replayed after that, so it must depend only on its inputs
    and options. The node also has the options `device` and `graphs`.
    """
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
    if clash := {p.name for p in own} & {"ctx", "device", "graphs"}:
        raise GraphError(f"a CuPy node cannot have an option named '{clash.pop()}'")

    class Node(_CupyNode):
        def __init__(self, ctx: Context, *, device: int = 0, graphs: bool = True, **options: Any):
            super().__init__(functools.partial(function, **options), ctx, device, graphs)

    fixed = list(inspect.signature(Node).parameters.values())[:-1]
    Node.__signature__ = inspect.Signature([*fixed, *own])  # type: ignore[attr-defined]
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(Node, name, getattr(function, name))
    return Node


class _CupyNode:
    """The base of the classes that `cupy_node` makes. It opens its lane on the first frame."""

    def __init__(self, call: Callable[..., Any], ctx: Context, index: int, graphs: bool) -> None:
        self._call, self._ctx, self._graphs = call, ctx, graphs
        self._device = CudaDevice(index)
        self._lane: CudaLane | None = None
        ctx.prefer_memory(self._device.pinned)
        ctx.ask(gpu=index)

    def __enter__(self) -> Self:
        return self

    def __call__(self, *tensors: Tensor | NDArray[Any]) -> Tensor:
        inputs = {f"input{index}": Tensor(tensor) for index, tensor in enumerate(tensors)}
        if self._lane is None:
            example = {name: tensor.to_host() for name, tensor in inputs.items()}
            work = Workload(example, batch=1, fixed_batch=None, is_static=True)
            self._lane = open_lane(self._device, self._runner, work, self._ctx, graphs=self._graphs)
        output = self._lane.run([inputs], on_device=True)[_OUTPUT]
        output.transform = next((t.transform for t in inputs.values() if t.transform), None)
        return output

    def _runner(self, stream: CudaStream, graphs: bool) -> "_CupyRunner":
        return _CupyRunner(self._call, Transfers(self._device, stream, self._ctx))

    def __exit__(self, *exception: object) -> None:
        if self._lane is not None:
            self._lane.close()


class _CupyRunner:
    """A Runner for a function of CuPy arrays."""

    captures_itself = False

    def __init__(self, call: Callable[..., Any], transfers: Transfers) -> None:
        self._call, self._transfers, self._cupy = call, transfers, cupy()
        # A graph keeps using its temporaries after CuPy thinks them free, so they are ours alone.
        # The warm-up fills this pool, and the capture then has no need to allocate.
        self._temporaries = self._cupy.cuda.MemoryPool()
        self._bound: dict[int, tuple[list[Any], Tensor]] = {}

    def _compute(self, arrays: list[Any]) -> Any:
        module = self._cupy
        with self._transfers.stream.as_cupy, module.cuda.using_allocator(self._temporaries.malloc):
            result = self._call(*arrays)
            if not isinstance(result, module.ndarray):
                raise TypeError(f"a CuPy node returns one CuPy array, not {type(result).__name__}")
            return result if result.flags.c_contiguous else module.ascontiguousarray(result)

    def eager(self, inputs: Arrays) -> Arrays:
        uploaded = [self._cupy.asarray(self._transfers.to_device(x)) for x in inputs.values()]
        with self._transfers.stream.working():
            result = self._compute(uploaded)
        index = self._transfers.device.index
        tensor = Tensor.from_device(result.data.ptr, result.shape, result.dtype, index, result)
        return {_OUTPUT: tensor.to_host().numpy()}

    def bind(self, key: int, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        self._bound[key] = [self._cupy.asarray(x) for x in inputs.values()], outputs[_OUTPUT]

    def launch(self, key: int) -> None:
        arrays, output = self._bound[key]
        result = self._compute(arrays)
        if (result.shape, result.dtype) != (output.shape, output.dtype):
            raise ValueError("a CuPy node's result must not change its shape with the data")
        self._transfers.stream.copy(output.address, result.data.ptr, output.nbytes)

    def close(self) -> None:
        self._bound.clear()
        self._temporaries.free_all_blocks()
