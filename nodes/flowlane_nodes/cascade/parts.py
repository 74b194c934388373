"""Parts of a frame, at its full resolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ReferenceType

import numpy as np

from flowlane import Detections, Frame, Mask


class Crop(Frame):
    """The pixels of `box`, a part of a frame of `frame_size`."""

    def __init__(self, frame: Frame, box: Sequence[int]) -> None:
        left, top, right, bottom = self.box = tuple(box)
        super().__init__(frame.rgb()[top:bottom, left:right])
        self.frame_size = frame.width, frame.height

    def to_frame(self, found: Detections) -> Detections:
        """Return what was found in this crop, in the whole frame's pixels."""
        left, top = self.box[:2]
        moved: dict[str, Any] = {"box": found.box + np.array([left, top] * 2, np.float32)}
        for name in found.columns.keys() & {"keypoints", "corners"}:
            moved[name] = found.columns[name].astype(np.float32)
            moved[name][..., :2] += left, top
        if found.mask is not None:
            moved["mask"] = [
                Mask(mask.pixels, (mask.origin[0] + left, mask.origin[1] + top), self.frame_size)
                for mask in found.mask
            ]
        return found.replace(**moved)

    def to_json(self) -> dict[str, Any]:
        return {"box": self.box}


@dataclass
class TrackResult:
    """The second stage's result for one track, or the crops in which it is still pending.

    `crop` cuts the track out again if the frame that holds those crops is lost.
    """

    columns: dict[str, Any] | None = None
    pending_in: "ReferenceType[Crops] | None" = None


class Crops(list[Crop | None]):
    """A frame's crops, with one entry for each detection."""

    track_results: Sequence[TrackResult] = ()
