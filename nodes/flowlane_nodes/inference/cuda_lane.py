"""A GPU lane: one thread, one stream, and fixed buffers that captured graphs replay over."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from flowlane import Context, Memory, ProviderError, Tensor
from flowlane.device import CudaDevice, CudaStream, capture_lock
from flowlane_nodes.inference.provider import Inputs, joined
from flowlane_nodes.models.model import Model

Arrays = Mapping[str, NDArray[Any]]


class Buffer(NamedTuple):
    """Device memory at an address that a graph has captured."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Runner(Protocol):
    """A model runtime, bound to one lane's stream."""

    def eager(self, inputs: Arrays) -> Arrays:
        """Run without a graph, from host arrays to host arrays, and wait for it."""

    def capture(
        self, key: int, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
    ) -> None:
        """Capture a run over these buffers."""

    def replay(self, key: int) -> None:
        """Queue that run on the stream, without waiting."""

    def close(self) -> None: ...


class _Bucket(NamedTuple):
    frames: int
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]


class CudaLane:
    """A Session. With `graphs`, opening raises unless replay agrees with an eager run."""

    def __init__(
        self,
        device: CudaDevice,
        make_runner: Callable[[CudaStream], Runner],
        model: Model,
        example: Inputs,
        batch: int,
        ctx: Context,
        *,
        graphs: bool,
    ) -> None:
        self._device, self._model, self._ctx = device, model, ctx
        self._shapes = {name: tensor.shape for name, tensor in example.items()}
        self._buckets: list[_Bucket] = []
        self._has_warned = False
        self.memory: Memory | None = device.pinned
        self.facts: Mapping[str, Any] = {"device": device.name, "cuda_graphs": graphs}
        with capture_lock.exclusive(), ExitStack() as resources:
            self._stream = device.open_stream()
            resources.callback(self._stream.close)
            self._runner = make_runner(self._stream)
            resources.callback(self._runner.close)
            try:
                for frames in _bucket_sizes(batch, model) if graphs else ():
                    self._capture([example] * frames, resources)
                for bucket in self._buckets:  # after all captures, since a later one could spoil it
                    self._verify([example] * bucket.frames)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # or the session outlives its stream
                raise
            self._resources = resources.pop_all()

    def run(self, frames: Sequence[Inputs]) -> Mapping[str, Tensor]:
        fits = all(tensor.shape == self._shapes[name] for name, tensor in frames[0].items())
        if self._buckets and fits:
            return self._replay(frames)
        if self._buckets and not self._has_warned:
            self._has_warned = True
            shapes = {name: list(tensor.shape) for name, tensor in frames[0].items()}
            reason = f"no graph was captured for {shapes}; give infer that as `shapes`"
            self._ctx.event("eager", "warning", reason=reason)
        return {name: Tensor(array) for name, array in self._eager(frames).items()}

    def close(self) -> None:
        with capture_lock.exclusive():
            self._resources.close()

    def _eager(self, frames: Sequence[Inputs]) -> Arrays:
        arrays = joined(frames, self._model)
        with capture_lock.shared():
            return self._runner.eager(arrays)

    def _capture(self, frames: Sequence[Inputs], resources: ExitStack) -> None:
        def allocate(arrays: Arrays) -> dict[str, Buffer]:
            buffers = {}
            for name, array in arrays.items():  # one allocation each keeps them all aligned
                buffers[name] = Buffer(
                    self._device.allocate(array.nbytes), array.shape, array.dtype
                )
                resources.callback(self._device.free, buffers[name].address)
            return buffers

        inputs, outputs = allocate(joined(frames, self._model)), allocate(self._eager(frames))
        bucket, staged = _Bucket(len(frames), inputs, outputs), self._stage(frames)
        try:  # capturing runs the model, which should not meet uninitialised memory
            self._upload(staged, bucket)
        finally:
            self._stream.wait()
        self._runner.capture(bucket.frames, inputs, outputs)
        self._stream.wait()
        self._buckets.append(bucket)

    def _verify(self, frames: Sequence[Inputs]) -> None:
        """On two inputs, since the classic fault is a replay that repeats its first result."""
        random = np.random.default_rng(0)
        for scale in (1, 16):
            noise = [{name: _noise(t, random, scale) for name, t in f.items()} for f in frames]
            replayed = self._replay(noise)
            for name, expected in self._eager(noise).items():
                tolerance = 1e-4 * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
                if not np.allclose(replayed[name], expected, 1e-3, tolerance, equal_nan=True):
                    raise ProviderError(f"replay disagrees with an eager run on '{name}'")

    def _replay(self, frames: Sequence[Inputs]) -> dict[str, Tensor]:
        bucket = next(bucket for bucket in self._buckets if bucket.frames >= len(frames))
        # Both stay referenced until the wait is over, so the pool cannot hand them out meanwhile.
        staged = self._stage(frames)
        outputs = {}
        for name, (_, shape, dtype) in bucket.outputs.items():
            outputs[name] = self._ctx.empty(shape, dtype, self._device.pinned)
        with capture_lock.shared():
            try:
                self._upload(staged, bucket)
                self._runner.replay(bucket.frames)
                for name, tensor in outputs.items():
                    array, buffer = tensor.numpy(), bucket.outputs[name]
                    used = _bytes_used(buffer, len(frames), bucket.frames)
                    self._stream.download(array.ctypes.data, buffer.address, used)
            finally:
                self._stream.wait()
        return outputs

    def _stage(self, frames: Sequence[Inputs]) -> list[dict[str, NDArray[Any]]]:
        return [{name: self._pinned(tensor) for name, tensor in f.items()} for f in frames]

    def _pinned(self, tensor: Tensor) -> NDArray[Any]:
        if tensor.memory == self._device.pinned.name and tensor.numpy().flags.c_contiguous:
            return tensor.numpy()
        copy = self._ctx.empty(tensor.shape, tensor.dtype, self._device.pinned).numpy()
        copy[...] = tensor.numpy()
        return copy

    def _upload(self, frames: Sequence[Arrays], bucket: _Bucket) -> None:
        """Each frame goes straight to its row, so a batch is never assembled on the host."""
        for row, frame in enumerate(frames):
            for name, array in frame.items():
                address = bucket.inputs[name].address + row * array.nbytes
                self._stream.upload(address, array.ctypes.data, array.nbytes)


def _bucket_sizes(batch: int, model: Model) -> list[int]:
    """Few, because a graph cannot be released: powers of two, and the full batch."""
    if model.batch is not None:
        return [model.batch]
    return sorted({batch, *(2**power for power in range(batch.bit_length()))})


def _bytes_used(buffer: Buffer, frames: int, room: int) -> int:
    size = math.prod(buffer.shape) * buffer.dtype.itemsize
    return size // room * frames if buffer.shape[:1] == (room,) else size


def _noise(like: Tensor, random: np.random.Generator, scale: int) -> Tensor:
    if like.dtype.kind != "f" and like.dtype != np.uint8:  # an index or a mask must stay valid
        return like
    top = 256 if like.dtype == np.uint8 else scale
    return Tensor(np.asarray(random.random(like.shape, np.float32) * top).astype(like.dtype))
