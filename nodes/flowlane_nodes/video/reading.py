"""Reading one location: a file to its end, or a camera for ever."""

import errno
import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer

from flowlane import Context, Frame, StreamError
from flowlane_nodes.video import locations
from flowlane_nodes.video.clock import BROADCAST_FORMATS, Clock
from flowlane_nodes.video.container import (
    PIXEL_LIMIT,
    Oversized,
    Packet,
    check_size,
    main_video,
    opened,
)
from flowlane_nodes.video.frame import DecodedFrame
from flowlane_nodes.video.hardware import DeviceFrame, DevicePicture, HardwareDecoder
from flowlane_nodes.video.network import Connection, Refused, Unreachable
from flowlane_nodes.video.packets import Skip, keeping_up
from flowlane_nodes.video.pictures import Damaged, Inspector
from flowlane_nodes.video.selection import Selection

Numbered = tuple[Frame, float | None, int]

_MOST_THREADS = 8  # each holds frames of its own, and more add little
_ONE_THREAD_PIXELS = 1920 * 1200
_WITHOUT_TIMES = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes up 25 fps


class Reading:
    def __init__(
        self,
        location: str,
        ctx: Context,
        selection: Selection,
        link: Connection,
        strict: bool,
        gpu: int | None,
    ) -> None:
        self._location, self._ctx, self._selection, self._link = location, ctx, selection, link
        self._strict, self._inspector, self._clock = strict, Inspector(ctx, strict), Clock(ctx)
        self._gpu = gpu
        self._number, self._can_reread = 0, False
        self._scheme = locations.scheme_of(location)
        self._declared_live = ctx.settings.live
        self._has_hung_up = False
        is_device = self._scheme in locations.CAMERA_SCHEMES or locations.is_webcam(location)
        is_device |= self._scheme is not None and bool(self._declared_live)
        self._is_camera = is_device and ctx.prefer_live()

    def frames(self) -> Iterator[Numbered]:
        try:
            while True:
                try:
                    with opened(self._location, self._link) as container:
                        is_over = yield from self._read(container)
                    if is_over or not self._is_camera:
                        return
                    reason = "the stream has ended"
                except StreamError as error:
                    if not self._is_worth_retrying(error):
                        raise
                    reason = str(error)
                if not self._ctx.retry(reason):
                    return
        finally:
            self._inspector.tell()

    def _is_worth_retrying(self, error: StreamError) -> bool:
        if isinstance(error, Oversized | Damaged):
            return False
        if self._number:
            return self._is_camera
        if isinstance(error, Refused):  # cameras lock an account after a few wrong passwords
            return False
        if self._scheme in locations.WEB_SCHEMES and not self._is_camera:
            is_file = locations.names_a_file(self._location) or self._declared_live is False
            return isinstance(error, Unreachable) and not is_file  # it may be a camera that is down
        if locations.is_webcam(self._location):  # a missing one is most likely a wrong number
            return bool(self._declared_live)
        return self._is_camera

    def _is_endless(self, container: InputContainer) -> bool:
        name = container.format.name
        if name in ("mpjpeg", "hls"):
            return name == "mpjpeg" or container.duration is None
        is_unmeasured = container.duration is None and (container.size or 0) <= 0
        return is_unmeasured and not locations.names_a_file(self._location)

    def _read(self, container: InputContainer) -> Generator[Numbered, None, bool]:
        """Returns True if no more frames are wanted."""
        ctx, selection = self._ctx, self._selection
        if self._scheme in locations.WEB_SCHEMES and not self._is_camera:
            self._is_camera = self._is_endless(container) and ctx.prefer_live()
        track = main_video(container)
        self._set_up_decoder(track)
        rate = float(track.guessed_rate or track.average_rate or 0) or None
        if track.frames and rate and not self._is_camera:
            ctx.expect_frames(selection.expected(track.frames, rate))
        has_times = not (self._is_camera and container.format.name in _WITHOUT_TIMES)
        packets, skip = self._packets(container, track, has_times), None
        if selection.start and not (self._strict or self._is_camera):
            skip = Skip(packets, selection.start, ctx) if Skip.is_safe(container, track) else None
        may_be_spliced = self._is_camera or container.format.name in BROADCAST_FORMATS
        self._clock.follow(rate, may_be_spliced, skip.first_stamp if skip else None)

        size, aspect, end = None, float(track.sample_aspect_ratio or 1), None
        for picture in self._pictures(skip.rest if skip else packets, track):
            if size is None and skip is not None:
                self._number = skip.frames_before(picture)
            if size not in (None, (picture.width, picture.height)):
                aspect = float(track.codec_context.sample_aspect_ratio or 1)
            size = picture.width, picture.height
            check_size(round(picture.width * max(1, aspect)), picture.height)
            stamp = _stamp(picture, container) if has_times else time.monotonic()
            seconds = self._clock.tick(stamp)
            if picture.time is not None and picture.time_base is not None:
                end = picture.time + max(
                    float(picture.duration * picture.time_base), 1 / (rate or 1)
                )
            if ctx.stopping or selection.is_over(seconds):
                return True
            self._number += 1
            if selection.takes(self._number - 1, seconds):
                kind: Any = DeviceFrame if isinstance(picture, DevicePicture) else DecodedFrame
                yield kind(picture, aspect), seconds, self._number - 1
        if size is None and not ctx.stopping:
            raise StreamError("not a video or image, or none of its frames can be decoded")
        if end is not None and not (self._is_camera or ctx.stopping):
            self._inspector.check_whole(container, track, end, self._has_hung_up)
        return ctx.stopping

    def _set_up_decoder(self, track: av.VideoStream) -> None:
        track.codec_context.options = dict(PIXEL_LIMIT)
        track.thread_count = min(max(1, self._ctx.threads // 2), _MOST_THREADS)
        # Each thread that decodes a frame of its own holds a camera's picture back by one.
        is_heavy = self._is_camera and track.width * track.height > _ONE_THREAD_PIXELS
        is_file = self._gpu is None and os.path.isfile(self._location)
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
        with opened(self._location, self._link) as container, suppress(av.FFmpegError):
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
        packets = container.demux(track)
        if self._is_camera:
            packets = keeping_up(container, track, self._link.timeout, has_times, self._ctx)
        asked = time.monotonic()
        try:
            for packet in packets:
                yield packet
                asked = time.monotonic()
            return
        except av.FFmpegError as error:
            is_unmeasured = self._scheme in locations.WEB_SCHEMES and (container.size or 0) <= 0
            self._has_hung_up = is_unmeasured and error.errno == errno.EIO and not self._is_camera
            problem = StreamError(f"it cannot be read to its end: {error.strerror}")
            if self._scheme is not None:
                problem = self._link.explain(error, self._location, time.monotonic() - asked)
        last: Packet = av.Packet()  # an empty one lets out the frames that the decoder still holds
        last.stream, last.time_base = track, track.time_base or Fraction(1)
        yield last
        if not self._has_hung_up:  # which is how a server ends a file whose size it does not tell
            raise problem


def _stamp(picture: av.VideoFrame, container: InputContainer) -> float | None:
    if container.format.name != "avi":
        return picture.time
    # AVI has only decoding times; the others are FFmpeg's guesses, which B-frames throw out.
    return (
        None
        if picture.dts is None or not picture.time_base
        else float(picture.dts * picture.time_base)
    )
