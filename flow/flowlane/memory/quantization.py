"""What a tensor's integers stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class Quantization:
    """`real = (stored - zero_point) * scale`. Both broadcast, so each channel may have its own."""

    scale: ArrayLike
    zero_point: ArrayLike = 0

    def apply(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        offset = np.subtract(stored, self.zero_point, dtype=np.float32)
        real: NDArray[np.float32] = offset * np.asarray(self.scale, np.float32)
        return real

    def of_view(self, shape: tuple[int, ...], key: Any) -> "Quantization":
        def cut(values: ArrayLike) -> ArrayLike:
            if not np.ndim(values):
                return values
            view = np.asarray(np.broadcast_to(values, shape)[key])
            return view[tuple(slice(None if stride else 1) for stride in view.strides)]

        return Quantization(cut(self.scale), cut(self.zero_point))
