"""The `decode` node."""

from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer

import flowlane
from flowlane import Context, Frame, StreamError
from flowlane_nodes.video.clock import Clock
from flowlane_nodes.video.container import main_video, open_file
from flowlane_nodes.video.frame import DecodedFrame

_MOST_THREADS = 8  # each holds frames of its own, and more add little


@flowlane.node(source=True)
def decode(source: Any, ctx: Context) -> Iterator[tuple[Frame, float | None]]:
    """Read a video's frames as a player shows them, or pass on an iterable's RGB arrays."""
    if not isinstance(source, str):
        for item in source:
            yield item if isinstance(item, Frame) else Frame(item), None
        return
    with open_file(source) as container:
        track = main_video(container)
        track.thread_type = "AUTO"
        track.thread_count = min(max(1, ctx.threads // 2), _MOST_THREADS)
        if track.frames:
            ctx.expect_frames(track.frames)
        rate = track.guessed_rate or track.average_rate
        clock = Clock(ctx, float(rate) if rate else None, container.format.name == "mpegts")
        aspect = float(track.sample_aspect_ratio or 1)
        for picture in _pictures(container, track, ctx):
            yield DecodedFrame(picture, aspect), clock.tick(picture.time)
        if clock.latest is None:
            raise StreamError("not a video file, or none of its frames can be decoded")


def _pictures(
    container: InputContainer, track: av.VideoStream, ctx: Context
) -> Iterator[av.VideoFrame]:
    for packet in container.demux(track):
        try:
            yield from track.decode(packet)
        except av.FFmpegError as error:
            ctx.event("damaged_packet", "warning", reason=error.strerror)
