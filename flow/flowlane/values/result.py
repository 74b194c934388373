"""What a run hands to its caller."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowlane.config.text import unknown
from flowlane.values.frame import Frame


class Result:
    """The outputs of one frame that is done. `result[name]` is None where a node was skipped."""

    __slots__ = ("_item", "frame", "height", "outputs", "stream", "time", "utc", "width")

    def __init__(
        self,
        stream: str,
        frame: int,
        time: float | None,
        outputs: Mapping[str, Any],
        size: tuple[int, int] | None = None,
        item: object = None,
        utc: datetime | None = None,
    ) -> None:
        self.stream = stream
        self.frame = frame
        self.time = time
        self.utc = utc
        self.outputs = outputs
        self.width = size[0] if size else None
        self.height = size[1] if size else None
        self._item = item

    def __getitem__(self, name: str) -> Any:
        if name not in self.outputs:
            raise KeyError(unknown("output", name, self.outputs))
        return self.outputs[name]

    def __contains__(self, name: object) -> bool:
        return name in self.outputs

    __iter__ = None  # or Python would try result[0]

    @property
    def image(self) -> NDArray[np.uint8] | None:
        """The frame as an RGB array of your own, or None without `keep_frames=True`."""
        if isinstance(self._item, Frame):
            self._item = self._item.rgb().copy()
        return self._item if isinstance(self._item, np.ndarray) else None

    def __repr__(self) -> str:
        return f"Result({self.stream!r}, frame={self.frame}, time={self.time}, {self.outputs})"
