"""Decoding an open container into numbered, timed frames."""

import errno
import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from operator import attrgetter
from typing import Any

import av
from av.container import InputContainer

from flowlane import Context, Frame, StreamError
from flowlane_nodes.video.clock import BROADCAST_FORMATS, Clock
from flowlane_nodes.video.container import PIXEL_LIMIT, Packet, check_size, main_video
from flowlane_nodes.video.frame import DecodedFrame
from flowlane_nodes.video.hardware import DeviceFrame, DevicePicture, HardwareDecoder
from flowlane_nodes.video.packets import Skip, keeping_up
from flowlane_nodes.video.pictures import Inspector
from flowlane_nodes.video.selection import Selection
from flowlane_nodes.video.source import Source

Numbered = tuple[Frame, float | None, int]

_MOST_THREADS = 8  # each holds frames of its own, and more add little
_ONE_THREAD_PIXELS = 1920 * 1200
_WITHOUT_TIMES = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes up 25 fps


class Reading:
    """One stream's decoding. Numbers and times carry on as a camera reconnects."""

    def __init__(
        self, source: Source, ctx: Context, selection: Selection, strict: bool, gpu: int | None
    ) -> None:
        self._source, self._ctx, self._selection, self._gpu = source, ctx, selection, gpu
        self._strict, self._inspector, self._clock = strict, Inspector(ctx, strict), Clock(ctx)
        self._number = 0
        self._can_reread = self._has_hung_up = False

    @property
    def has_begun(self) -> bool:
        return self._number > 0

    def close(self) -> None:
        self._inspector.tell()

    def frames(self, container: InputContainer) -> Generator[Numbered, None, bool]:
        """Yield the container's frames, and return True if no more are wanted."""
        ctx, selection, is_camera = self._ctx, self._selection, self._source.is_camera
        track = main_video(container)
        self._set_up_decoder(track)
        rate = float(track.guessed_rate or track.average_rate or 0) or None
        if track.frames and rate and not is_camera:
            ctx.expect_frames(selection.expected(track.frames, rate))
        has_times = not (is_camera and container.format.name in _WITHOUT_TIMES)
        packets, skip = self._packets(container, track, has_times), None
        if selection.start and not (self._strict or is_camera):
            skip = Skip(packets, selection.start, ctx) if Skip.is_safe(container, track) else None
        may_be_spliced = is_camera or container.format.name in BROADCAST_FORMATS
        self._clock.follow(rate, may_be_spliced, skip.first_stamp if skip else None)

        size, aspect, last = None, float(track.sample_aspect_ratio or 1), None
        stamp_of = _decoding_time if container.format.name == "avi" else attrgetter("time")
        for picture in self._pictures(skip.rest if skip else packets, track):
            if size is None and skip is not None:
                self._number = skip.frames_before(picture)
            if size != (picture.width, picture.height):
                if size is not None:
                    aspect = float(track.codec_context.sample_aspect_ratio or 1)
                size = picture.width, picture.height
                check_size(round(picture.width * max(1, aspect)), picture.height)
            stamp = stamp_of(picture) if has_times else time.monotonic()
            seconds = self._clock.tick(stamp)
            last = picture if picture.time is not None else last
            if ctx.stopping or selection.is_over(seconds):
                return True
            self._number += 1
            if selection.takes(self._number - 1, seconds):
                kind: Any = DeviceFrame if isinstance(picture, DevicePicture) else DecodedFrame
                yield kind(picture, aspect), seconds, self._number - 1
        if size is None and not ctx.stopping:
            raise StreamError("not a video or image, or none of its frames can be decoded")
        if last is not None and last.time_base is not None and not (is_camera or ctx.stopping):
            end = last.time + max(float(last.duration * last.time_base), 1 / (rate or 1))
            self._inspector.check_whole(container, track, end, self._has_hung_up)
        return ctx.stopping

    def _set_up_decoder(self, track: av.VideoStream) -> None:
        track.codec_context.options = dict(PIXEL_LIMIT)
        track.thread_count = min(max(1, self._ctx.threads // 2), _MOST_THREADS)
        # Each thread that decodes a frame of its own holds a camera's picture back by one.
        is_heavy = self._source.is_camera and track.width * track.height > _ONE_THREAD_PIXELS
        is_file = self._gpu is None and os.path.isfile(self._source.location)
        self._can_reread = track.thread_count > 1 and is_file
        track.thread_type = "AUTO" if is_heavy or self._can_reread else "SLICE"

    def _pictures(
        self, packets: Iterator[Packet], track: av.VideoStream
    ) -> Iterator[av.VideoFrame]:
        if self._gpu is not None:
            with closing(HardwareDecoder(track, self._gpu, self._ctx)) as decoder:
                yield from self._inspector.pictures(packets, track, decoder)
            return
        last = None
        for picture in self._inspector.pictures(packets, track):
            last = picture.pts
            yield picture
        missing = {stamp for stamp in self._inspector.awaited if last is not None and stamp > last}
        if not (missing and self._can_reread):
            return
        # When threads meet damage among their last frames, PyAV hides it and drops the rest.
        with self._source.opened() as container, suppress(av.FFmpegError):
            track = main_video(container)
            track.thread_count, track.codec_context.options = 1, dict(PIXEL_LIMIT)
            container.seek(min(missing) - 1, stream=track)
            for picture in self._inspector.pictures(container.demux(track), track):
                if picture.pts in missing:
                    missing.remove(picture.pts)
                    yield picture

    def _packets(
        self, container: InputContainer, track: av.VideoStream, has_times: bool
    ) -> Iterator[Packet]:
        source, packets = self._source, container.demux(track)
        if source.is_camera:
            packets = keeping_up(container, track, source.link.timeout, has_times, self._ctx)
        asked = time.monotonic()
        try:
            for packet in packets:
                yield packet
                asked = time.monotonic()
            return
        except av.FFmpegError as error:
            is_unmeasured = source.is_web and (container.size or 0) <= 0
            self._has_hung_up = is_unmeasured and error.errno == errno.EIO and not source.is_camera
            problem = StreamError(f"it cannot be read to its end: {error.strerror}")
            if source.is_url:
                problem = source.link.explain(error, source.location, time.monotonic() - asked)
        last: Packet = av.Packet()  # an empty one lets out the frames that the decoder still holds
        last.stream, last.time_base = track, track.time_base or Fraction(1)
        yield last
        if not self._has_hung_up:  # which is how a server ends a file whose size it does not tell
            raise problem


def _decoding_time(picture: av.VideoFrame) -> float | None:
    """Return an AVI frame's time. Its others are FFmpeg's guesses, which B-frames throw out."""
    if picture.dts is None or not picture.time_base:
        return None
    return float(picture.dts * picture.time_base)
