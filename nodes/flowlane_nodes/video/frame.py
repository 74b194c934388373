"""Decoded frames, which stay in the decoder's own planes until somebody needs pixels."""

import struct
import threading
from fractions import Fraction
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)
from numpy.typing import NDArray

from flowlane import Frame
from flowlane_nodes.gpu.planes import Planes

_PLANE_ORDER = {"rgb": (2, 0, 1), "bgr": (1, 0, 2), "gray": (0,)}  # FFmpeg stores G, B, R

_per_thread = threading.local()


class Orientation(NamedTuple):
    """From the stored picture to the shown one: swap the axes, then flip."""

    swap: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def of(cls, picture: av.VideoFrame) -> "Orientation":
        # The matrix itself, since PyAV's `rotation` cannot tell a mirror.
        if not picture.format.name.startswith(("yuv", "nv", "cuda")):
            picture = _without_colour_profile(picture)
        matrix = picture.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def size(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self.swap else (width, height)

    def apply(self, pixels: NDArray[Any]) -> NDArray[Any]:
        pixels = pixels.swapaxes(0, 1) if self.swap else pixels
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


def _without_colour_profile(picture: av.VideoFrame) -> av.VideoFrame:
    """PyAV frees the name of a PNG's profile twice once `side_data` is read, and so crashes."""
    graph = av.filter.Graph()
    graph.threads = 1
    given = {"width": picture.width, "height": picture.height, "time_base": Fraction(1)}
    source = graph.add_buffer(format=picture.format, **given)  # type: ignore[arg-type]
    strip = graph.add("sidedata", "mode=delete:type=ICC_PROFILE")
    graph.link_nodes(source, strip, graph.add("buffersink")).configure()
    graph.vpush(picture)
    return graph.vpull()


class DecodedFrame(Frame):
    def __init__(
        self,
        picture: av.VideoFrame,
        pixel_aspect: float = 1.0,
        orientation: Orientation | None = None,
    ) -> None:
        # PyAV clears these two on the source while it scales, which races when branches share it.
        picture.color_trc = ColorTrc.UNSPECIFIED
        picture.color_primaries = ColorPrimaries.UNSPECIFIED
        self.picture = picture
        self.orientation = orientation or Orientation.of(picture)
        square_width = max(1, round(picture.width * pixel_aspect))
        self.width, self.height = self.orientation.size(square_width, picture.height)
        self._converted: NDArray[np.uint8] | None = None

    def planes(self) -> Planes | None:
        """For preprocessing on a GPU, which reads only these formats."""
        p, name = self.picture, self.picture.format.name
        if name not in ("yuv420p", "yuvj420p", "nv12"):
            return None
        widths = p.width, *[(p.width + 1) // 2 * (2 if name == "nv12" else 1)] * 2
        rows = [_rows(plane)[:, :width] for plane, width in zip(p.planes, widths, strict=False)]
        is_full = "j" in name or p.color_range == ColorRange.JPEG
        kind = name.replace("j", "")
        return Planes(kind, rows, p.width, p.height, p.colorspace, is_full, self.orientation)

    def rgb(self) -> NDArray[np.uint8]:
        if self._converted is None:
            if not hasattr(_per_thread, "scaler"):
                _per_thread.scaler = Scaler()
            scaled = _per_thread.scaler.scale(self, self.width, self.height, "rgb24")
            pixels = np.ascontiguousarray(self.orientation.apply(scaled.to_ndarray()))
            pixels.flags.writeable = False
            self._converted = pixels
        return self._converted


class Scaler:
    """Scales and converts colour in one pass, on the calling thread alone."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def scale(self, frame: DecodedFrame, width: int, height: int, format: str) -> av.VideoFrame:
        """The frame, still as it is stored, at what is `width` by `height` once it is upright."""
        picture = frame.picture
        width, height = frame.orientation.size(width, height)
        # AREA is quick, and keeps boxes where OpenCV's resize has them; FAST_BILINEAR moves them.
        shrinks = width <= picture.width and height <= picture.height
        return self._reformatter.reformat(
            picture,
            width,
            height,
            format,
            interpolation=Interpolation.AREA if shrinks else Interpolation.BILINEAR,
            dst_color_range=ColorRange.JPEG,
            threads=1,
        )

    def planes(self, frame: Frame, width: int, height: int, color: str) -> list[NDArray[np.uint8]]:
        """The upright frame at this size, as one array per channel of `color`."""
        if not isinstance(frame, DecodedFrame):
            frame = DecodedFrame(as_picture(frame.rgb()), orientation=Orientation())
        planes = self.scale(frame, width, height, "gray" if color == "gray" else "gbrp").planes
        return [frame.orientation.apply(_pixels(planes[index])) for index in _PLANE_ORDER[color]]


def as_picture(rgb: NDArray[np.uint8]) -> av.VideoFrame:
    return av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(rgb), "rgb24")


def _rows(plane: Any) -> NDArray[np.uint8]:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)


def _pixels(plane: Any) -> NDArray[np.uint8]:
    return _rows(plane)[:, : plane.width]
