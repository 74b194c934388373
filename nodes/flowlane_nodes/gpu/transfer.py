"""Getting tensors onto a GPU, through pooled pinned memory."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike, NDArray

from flowlane import Tensor
from flowlane.device import CudaDevice, CudaStream
from flowlane_nodes.runtime.session import Host


class Transfers:
    """Allocates pooled buffers for one CUDA stream, and queues copies into them."""

    def __init__(self, device: CudaDevice, stream: CudaStream, host: Host) -> None:
        self.device, self.stream, self._host = device, stream, host

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        return self._host.empty(shape, dtype, self.device.memory)

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        return self._host.empty(shape, dtype, self.device.pinned)

    def staged(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or a copy of it, in memory that `send` can read."""
        is_in_reach = tensor.memory == self.device.pinned.name or tensor.device == self.device.index
        if is_in_reach and tensor.is_contiguous:
            return tensor
        copy = self.pinned(tensor.shape, tensor.dtype)
        copy[...] = tensor.numpy()
        return copy

    def send(self, staged: Tensor, address: int) -> None:
        """Queue the copy. Keep `staged` until the stream has finished, or its pool may reuse it."""
        copy = self.stream.upload if staged.device is None else self.stream.copy
        copy(address, staged.address, staged.nbytes)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        staged, target = self.staged(Tensor(array)), self.empty(array.shape, array.dtype)
        with self.stream.working():
            self.send(staged, target.address)
        return target
