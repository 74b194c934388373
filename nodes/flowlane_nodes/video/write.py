"""The `write_video` node."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Annotated, Self

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from msgspec import Meta
from numpy.typing import NDArray
from PIL import Image, ImageOps

import flowlane
from flowlane import Context, Frame, OutputError
from flowlane_nodes.video.frame import as_picture

_TICK = Fraction(1, 90_000)
_UNTIMED_RATE = 30
_BT709 = 1  # as AVColorSpace numbers it


@flowlane.node(per_stream=True)
class WriteVideo:
    """Write each stream's frames, at their own times, as H.264 in the run's folder."""

    def __init__(
        self,
        ctx: Context,
        *,
        name: str = "annotated.mp4",
        crf: Annotated[int, Meta(ge=1, le=51)] = 23,
    ) -> None:
        self._path = ctx.path(name)
        if self._path.exists():
            raise OutputError(f"'{self._path}' exists already; choose another name or folder")
        self._crf, self._threads = crf, max(1, ctx.threads // 2)
        self._reformatter = VideoReformatter()
        self._output: tuple[OutputContainer, av.VideoStream] | None = None
        self._size = 0, 0
        self._last_tick = -1

    def __enter__(self) -> Self:
        return self

    def __call__(self, frame: Frame | NDArray[np.uint8], ctx: Context) -> None:
        frame = frame if isinstance(frame, Frame) else Frame(frame)
        with self._writing():
            container, track = self._output or self._open(frame)
            picture = self._reformatter.reformat(
                as_picture(self._fitted(frame.rgb())),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                threads=1,
            )
            seconds = ctx.frame / _UNTIMED_RATE if ctx.time is None else ctx.time
            self._last_tick = max(round(seconds / _TICK), self._last_tick + 1)
            picture.pts, picture.time_base = self._last_tick, _TICK
            container.mux(track.encode(picture))

    def __exit__(self, *exception: object) -> None:
        if self._output is not None:
            container, track = self._output
            with self._writing(), container:
                container.mux(track.encode(None))

    def _open(self, first: Frame) -> tuple[OutputContainer, av.VideoStream]:
        container = av.open(f"file:{self._path}", "w", format="mp4")
        options = {"crf": str(self._crf), "preset": "veryfast"}
        track = container.add_stream("libx264", rate=_UNTIMED_RATE, options=options)
        self._size = first.width, first.height
        track.width, track.height = (side + side % 2 for side in self._size)
        track.pix_fmt, track.thread_count = "yuv420p", self._threads
        codec = track.codec_context
        track.time_base = codec.time_base = _TICK
        codec.colorspace, codec.color_range = _BT709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        self._output = container, track
        return self._output

    def _fitted(self, rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """At the first frame's size, made even as H.264 requires."""
        width, height = self._size
        if rgb.shape[:2] != (height, width):
            rgb = np.asarray(ImageOps.pad(Image.fromarray(rgb), self._size))
        if width % 2 or height % 2:
            rgb = np.pad(rgb, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        return rgb

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise OutputError(f"cannot write '{self._path}': {error.strerror}") from None
