"""Smooth shapes and tags, sized to the picture."""

import colorsys
import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from flowlane import Mask, box_iou
from flowlane_nodes.drawing.fonts import render_text

Rgb = tuple[int, ...]
Path = tuple[tuple[float, float], ...]

_GOLDEN = 0.61803  # stepping the hue by this keeps any run of numbers apart
_INK = 16, 20, 26
_SUPERSAMPLING = 3  # Pillow draws no smooth edges, so shapes are drawn larger and shrunk
_LONGEST_TAG = 60


def color_of(number: int) -> Rgb:
    hue = (0.52 + number * _GOLDEN) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.62, 1))


class Pen:
    """Draws on one image, with lines and text sized to it."""

    def __init__(self, image: Image.Image, font: str | None) -> None:
        self._image, self._draw, self._font = image, ImageDraw.Draw(image), font
        self.width = max(1, round(sum(image.size) / 700))
        self._points = max(10, round(sum(image.size) / 110))
        self.tag_height = round(self._points * 1.4)
        self.missing = ""
        self._tags = np.empty((0, 4))

    def box(self, box: Sequence[float], color: Rgb) -> None:
        (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
        self._draw.rectangle((left, top, right, bottom), outline=color, width=self.width)

    def tag(self, words: Sequence[str], left: float, top: float, color: Rgb) -> None:
        """Draw words on a coloured label.

        Each word is set by itself, so that digits do not reorder a right-to-left label.
        """
        texts = [" ".join(word.split())[:_LONGEST_TAG] for word in words if word.strip()]
        rendered = [render_text(text, self._points, self._font) for text in texts]
        gap = round(self._points / 3)
        width = sum(word.mask.width + gap for word in rendered) + gap
        x = round(max(0, min(left, self._image.width - width)))
        y = self._free_row(x, top, width)
        self._draw.rounded_rectangle((x, y, x + width, y + self.tag_height), self.width, color)
        for word in rendered:
            self._image.paste(_INK, (x + gap, y), word.mask)
            x += word.mask.width + gap
            self.missing += word.missing

    def _free_row(self, left: int, top: float, width: int) -> int:
        """Return a tag's top, moved by its height if it then covers less of the others."""
        height = self.tag_height + 1
        tops = np.rint(top + np.array([0, -height, height])).clip(0, self._image.height - height)
        places = np.array([[left, y, left + width, y + height] for y in tops.clip(0)])
        best = places[box_iou(places, self._tags).sum(axis=1).argmin()]
        self._tags = np.vstack([self._tags, best])
        return int(best[1])

    def lines(self, paths: Sequence[ArrayLike], color: Rgb, *, dots: bool = False) -> None:
        """Draw the paths. With `dots`, also mark each of their points."""
        if usable := tuple(filter(None, map(self._usable, paths))):
            self._image.paste(color, *_strokes(usable, self.width, dots, 0, self._image.size))

    def area(self, outline: ArrayLike, color: Rgb, opacity: float = 0.0) -> None:
        """Draw an outline that stays in place, so that its stencil is cached between frames."""
        path, fill = self._usable(outline), round(255 * opacity)
        closed = path + path[:1] if len(path) > 2 else path
        self._image.paste(
            color, *_cached_strokes((closed,), self.width, True, fill, self._image.size)
        )

    def mask(self, mask: Mask, color: Rgb) -> None:
        if mask.pixels.size:
            self._image.paste(color, mask.origin, Image.fromarray(mask.pixels * np.uint8(110)))

    def _usable(self, path: ArrayLike) -> Path:
        points, reach = np.asarray(path, float).reshape(-1, 2), 4 * sum(self._image.size)
        finite = points[np.isfinite(points).all(axis=1)]
        return tuple(map(tuple, finite.clip(-reach, reach).tolist()))


def _strokes(
    paths: tuple[Path, ...], width: int, dots: bool, fill: int, size: tuple[int, int]
) -> tuple[tuple[int, int], Image.Image]:
    """Return where a stencil of these paths goes, and the stencil."""
    everything, radius = np.concatenate(paths), width * 1.4 * _SUPERSAMPLING
    low = np.floor(everything.min(axis=0) - 2 * width).clip(0, size)
    high = np.ceil(everything.max(axis=0) + 2 * width).clip(0, size)
    stencil = Image.new("L", tuple(_SUPERSAMPLING * max(1, math.ceil(side)) for side in high - low))  # type: ignore[arg-type]
    draw = ImageDraw.Draw(stencil)
    for path in paths:
        points = list(map(tuple, ((np.array(path) - low) * _SUPERSAMPLING).tolist()))
        if fill:
            draw.polygon(points, fill)
        draw.line(points, 255, width * _SUPERSAMPLING)
        for x, y in points if dots else ():
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), 255)
    return (int(low[0]), int(low[1])), stencil.reduce(_SUPERSAMPLING)


_cached_strokes = functools.lru_cache(32)(_strokes)
