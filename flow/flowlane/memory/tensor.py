"""The tensor that nodes exchange."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from flowlane.values.transform import Transform


class Tensor:
    """An array that knows its kind of memory and, for an image, how it was made from the frame.

    A pooled tensor's buffer is reused only once the tensor and every view of it are gone.
    """

    __slots__ = ("_array", "memory", "transform")

    def __init__(
        self, array: ArrayLike, *, transform: Transform | None = None, memory: str = "heap"
    ) -> None:
        self._array = np.asarray(array)
        self.transform = transform
        self.memory = memory

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    def numpy(self) -> NDArray[Any]:
        """The data, without a copy."""
        return self._array

    def __getitem__(self, key: Any) -> "Tensor":
        return Tensor(self._array[key], transform=self.transform, memory=self.memory)

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        self._array[key] = value

    def __len__(self) -> int:
        return len(self._array)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._array, dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def to_json(self) -> Any:
        return self._array.tolist()

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)}, memory={self.memory!r})"


def read_only(value: Any) -> Any:
    """A view that cannot be written, if `value` is an array or a tensor; else `value`."""
    if isinstance(value, Tensor):
        return Tensor(read_only(value.numpy()), transform=value.transform, memory=value.memory)
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
