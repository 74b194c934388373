"""The `decode` node."""

import os
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta

import flowlane
from flowlane import BadInput, Context, Duration, Frame, GraphError, StreamError, TooLarge
from flowlane_nodes.gpu.options import Index
from flowlane_nodes.video.container import LARGEST_SIDE
from flowlane_nodes.video.images import decode_image
from flowlane_nodes.video.locations import expand
from flowlane_nodes.video.network import Connection
from flowlane_nodes.video.reading import Numbered, Reading
from flowlane_nodes.video.retrying import with_retries
from flowlane_nodes.video.selection import UNTIMED_RATE, Selection
from flowlane_nodes.video.source import Source

_TIMEOUTS = 0.1, 2000.0  # FFmpeg keeps one in an int, as microseconds


def _check(start: float = 0.0, end: float | None = None, timeout: float = 5.0, **_: Any) -> None:
    if end is not None and end <= start:
        raise GraphError(f"'end' ({end:g} s) must be after 'start' ({start:g} s)")
    if not _TIMEOUTS[0] <= timeout <= _TIMEOUTS[1]:
        raise GraphError(f"'timeout' must be from {_TIMEOUTS[0]:g} to {_TIMEOUTS[1]:g} seconds")


@flowlane.node(source=True, fusable=True, check=_check, expand=expand)
def decode(
    source: Any,
    ctx: Context,
    *,
    every: Annotated[int, Meta(ge=1)] = 1,
    fps: Annotated[float, Meta(gt=0, le=1e6)] | None = None,
    start: Duration = 0.0,
    end: Duration | None = None,
    strict: bool = False,
    timeout: Duration = 5.0,
    transport: Literal["tcp", "udp"] = "tcp",
    verify: bool = True,
    hardware: bool = False,
    device: Index | None = None,
    max_pixels: Annotated[int, Meta(ge=1)] = 50_000_000,
) -> Iterator[Numbered]:
    """Read a video, an image or a camera as a player shows it, or pass on pictures in memory."""
    if ctx.is_request:
        yield _frame_of(source[0], max_pixels), None, 0
        return
    selection = Selection(every, fps, start, end)
    if isinstance(source, str):
        located = Source(source, Connection(timeout, transport, verify), ctx)
        reading = Reading(located, ctx, selection, strict, (device or 0) if hardware else None)
        yield from with_retries(located, reading, ctx)
    else:
        yield from _in_memory(source, selection, ctx, max_pixels)
    if start and not (selection.taken or ctx.stopping):
        ctx.event("nothing_selected", "warning", reason=f"it has no frame after {start:g} s")


def _in_memory(
    items: Iterable[Any], selection: Selection, ctx: Context, max_pixels: int
) -> Iterator[Numbered]:
    if isinstance(items, bytes | bytearray):
        raise StreamError(
            "bytes are not a source; save a video to a file, or give a list of images"
        )
    for number, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            raise StreamError("each path is a stream of its own: write run(*paths), not run(paths)")
        if ctx.stopping or selection.is_over(number / UNTIMED_RATE):
            return
        if selection.takes(number, number / UNTIMED_RATE):
            yield _frame_of(item, max_pixels), None, number


def _frame_of(picture: Any, max_pixels: int) -> Frame:
    if isinstance(picture, bytes | bytearray | memoryview):
        return decode_image(picture, max_pixels)
    if isinstance(picture, str | os.PathLike):
        raise BadInput("give the image's bytes or an RGB array, and not its path")
    try:
        frame = Frame.of(picture)
    except (ValueError, TypeError) as error:
        raise BadInput(str(error)) from None
    if max(frame.width, frame.height) > LARGEST_SIDE:
        size = f"{frame.width}x{frame.height}"
        raise TooLarge(f"the image is {size}, and the limit is {LARGEST_SIDE} a side")
    return frame
