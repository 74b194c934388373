"""The `annotate` node."""

import colorsys
import functools

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from flowlane import Classes, Detections, Frame

_GOLDEN = 0.61803  # stepping the hue by this keeps any run of class numbers apart

Rgb = tuple[int, ...]


def annotate(
    frame: Frame | NDArray[np.uint8], found: Detections | Classes | None, *, labels: bool = True
) -> Frame:
    """Draw detections, or the best classes, on a copy of the frame."""
    frame = frame if isinstance(frame, Frame) else Frame(frame)
    if found is None or not len(found):
        return frame
    image = Image.fromarray(frame.rgb())
    pen = _Pen(image)
    if isinstance(found, Classes):
        for line, row in enumerate(found):
            pen.tag(f"{row.label} {row.score:.2f}", 0, line * pen.tag_height, _color(row.class_id))
        return Frame(np.asarray(image))
    rows = list(found[np.isfinite(found.box).all(axis=1)])[::-1]  # the best end up on top
    for row in rows:
        pen.box(row.box, _color(row.class_id))
    for row in rows if labels else ():
        left, top = row.box[0], row.box[1] - pen.tag_height
        pen.tag(f"{row.label} {row.score:.2f}", left, top, _color(row.class_id))
    return Frame(np.asarray(image))


class _Pen:
    def __init__(self, image: Image.Image) -> None:
        self._draw, self._size = ImageDraw.Draw(image), image.size
        self._line = max(1, round(sum(image.size) / 700))
        points = max(10, round(sum(image.size) / 110))
        self._font = _font(points)
        self.tag_height = round(points * 1.35)

    def box(self, box: list[float], color: Rgb) -> None:
        (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
        self._draw.rectangle((left, top, right, bottom), outline=color, width=self._line)

    def tag(self, text: str, left: float, top: float, color: Rgb) -> None:
        text = " ".join(text.split())
        width = self._font.getlength(text) + self.tag_height / 2
        left, top = max(0, min(left, self._size[0] - width)), max(0, top)
        self._draw.rectangle((left, top, left + width, top + self.tag_height), fill=color)
        middle = round(left + width / 2), round(top + self.tag_height / 2)
        self._draw.text(middle, text, fill=(0, 0, 0), font=self._font, anchor="mm")


@functools.lru_cache(8)
def _font(points: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(points)


def _color(class_id: int) -> Rgb:
    hue = (0.52 + class_id * _GOLDEN) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.62, 1))
