"""The `annotate` node."""

from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFont

import flowlane
from flowlane import Classes, Context, Detections, Duration, Frame, GraphError
from flowlane_nodes.analytics.line_count import LineCounts
from flowlane_nodes.analytics.recent import RecentTracks
from flowlane_nodes.analytics.shapes import anchors
from flowlane_nodes.analytics.zone import Occupancy
from flowlane_nodes.drawing.pen import Pen, color_of

Drawable = Detections | Classes | LineCounts | Occupancy

_LINE, _CROSSED, _ZONE = (255, 214, 64), (255, 255, 255), (110, 231, 183)
_VISIBLE = 0.5
_LONGEST_TRAIL = 256
# COCO's 17 keypoints: the face, the arms over the shoulders, the legs over the hips, the sides.
_LIMBS = ([3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12])


def _check(font: Path | None = None, **_: Any) -> None:
    try:
        if font is not None:
            ImageFont.truetype(font)
    except OSError:
        raise GraphError(f"option 'font': '{font}' is not a font file") from None


@flowlane.node(per_stream=True, check=_check)
class Annotate:
    """Draw detections, classes, counted lines and zones on a copy of the frame."""

    def __init__(
        self, *, labels: bool = True, trails: Duration = 1.0, font: Path | None = None
    ) -> None:
        self._labels, self._trail_seconds, self._font = labels, trails, font and str(font)
        self._trails: RecentTracks[deque[list[float]]] = RecentTracks(
            lambda: deque(maxlen=_LONGEST_TRAIL)
        )
        self._has_warned = False

    def __call__(
        self, frame: Frame | NDArray[np.uint8], ctx: Context, *values: Drawable | None
    ) -> Frame:
        frame = Frame.of(frame)
        if not any(isinstance(value, Drawable) and value for value in values):
            return frame
        image = Image.fromarray(frame.rgb())
        if (missing := self._draw(image, values, ctx.seconds)) and not self._has_warned:
            self._has_warned = True
            reason = "no font has these; set `font`, or install some, such as Debian's fonts-noto"
            ctx.event("font_missing", "warning", characters=missing[:20], reason=reason)
        return Frame(np.asarray(image))

    @classmethod
    def plot(cls, rgb: NDArray[np.uint8], values: Iterable[Any]) -> Image.Image:
        """Draw the values on a picture with the default options, for `Result.plot`."""
        cls()._draw(image := Image.fromarray(rgb), list(values), 0)
        return image

    def _draw(self, image: Image.Image, values: Iterable[Any], now: float) -> str:
        """Draw the values on the image. Return the characters that could not be drawn."""
        pen = Pen(image, self._font or None)
        stays: dict[int, float] = {}
        for zone in (value for value in values if isinstance(value, Occupancy)):
            pen.area(zone.polygon, _ZONE, 0.16)
            stays |= {visit["track_id"]: visit["seconds"] for visit in zone.inside}
        for value in values:
            if isinstance(value, Detections):
                self._detections(pen, value[np.isfinite(value.box).all(axis=1)][::-1], now, stays)
        for value in values:
            if isinstance(value, Classes):
                for line, row in enumerate(value):
                    words = row.label, f"{row.score:.2f}"
                    pen.tag(words, 0, line * (pen.tag_height + 2), color_of(row.class_id))
            elif isinstance(value, Occupancy):
                left, top = min(value.polygon, key=lambda point: (point[1], point[0]))
                pen.tag([f"{value.count} inside"], left, top - pen.tag_height, _ZONE)
            elif isinstance(value, LineCounts):
                _line(pen, value)
        return pen.missing

    def _detections(
        self, pen: Pen, found: Detections, now: float, stays: Mapping[int, float]
    ) -> None:
        ids = None if found.track_id is None else found.track_id.tolist()
        colors = list(map(color_of, ids or found.class_id.tolist()))
        for mask, color in zip(() if found.mask is None else found.mask, colors, strict=False):
            pen.mask(mask, color)
        self._trails.expire(now - self._trail_seconds)
        feet = anchors(found.box, "bottom").tolist()
        for row, color in enumerate(colors):
            if ids and self._trail_seconds:
                (trail := self._trails.touch(ids[row], now)).append([now, *feet[row]])
                pen.lines([[p[1:] for p in trail if p[0] >= now - self._trail_seconds]], color)
            if found.corners is None:
                pen.box(found.box[row].tolist(), color)
            else:
                pen.lines([found.corners[row][[0, 1, 2, 3, 0]]], color)
            if found.keypoints is not None:
                pen.lines(_skeleton(found.keypoints[row]), color, dots=True)
        texts = [column for name, column in found.columns.items() if column.dtype.kind == "U"]
        # The first tags get the best places, and ids keep their order from frame to frame.
        order = np.argsort(ids or -found.score, kind="stable").tolist()
        for row in order if self._labels else ():
            words = [str(column[row]) for column in texts]
            words.insert(1, f"#{ids[row]}" if ids else f"{found.score[row]:.2f}")
            words += [f"{stays[ids[row]]:.1f} s"] if ids and ids[row] in stays else []
            pen.tag(words, found.box[row, 0], found.box[row, 1] - pen.tag_height, colors[row])


def _skeleton(points: NDArray[Any]) -> list[NDArray[Any]]:
    is_seen = points[:, 2] >= _VISIBLE if points.shape[1] > 2 else np.ones(len(points), bool)
    pairs = [limb[i : i + 2] for limb in _LIMBS for i in range(len(limb) - 1)]
    bones = [points[pair, :2] for pair in pairs if len(points) == 17 and is_seen[pair].all()]
    return [*bones, *points[is_seen, :2]]


def _line(pen: Pen, counts: LineCounts) -> None:
    """Draw a counted line with its totals, and an arrow that points the way in."""
    color, (start, end) = _CROSSED if counts.crossings else _LINE, np.array(counts.line)
    pen.area(counts.line, color)
    middle, along = (start + end) / 2, (end - start) / np.linalg.norm(end - start) * pen.tag_height
    inward = np.array([-along[1], along[0]])
    barbs = [middle + 0.6 * inward + way * 0.3 * along for way in (-1, 1)]
    pen.lines([[middle, middle + inward], [barbs[0], middle + inward, barbs[1]]], color)
    left, top = start + np.array([pen.width * 3, -pen.tag_height - pen.width * 2])
    pen.tag([f"in {counts.entered}", f"out {counts.exited}"], left, top, color)
