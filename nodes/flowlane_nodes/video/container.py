"""Opening a source, and choosing its video."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeAlias

import av
from av.container import InputContainer
from av.stream import Disposition

from flowlane import StreamError
from flowlane_nodes.video.locations import STANDARD_INPUT, WEB_SCHEMES, is_webcam, scheme_of
from flowlane_nodes.video.network import Connection, url_variants
from flowlane_nodes.video.spool import downloaded, standard_input

Packet: TypeAlias = "av.Packet[Any]"

LARGEST_SIDE = 8192
# So that a decoder refuses a huge frame before it allocates one. Rows are padded, hence the margin.
PIXEL_LIMIT = {"max_pixels": str((LARGEST_SIDE + 128) ** 2)}

_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg would draw these as pictures
_NOT_VIDEO = "not a video or image file, or one too damaged to open"


@contextmanager
def opened(location: str, connection: Connection) -> Iterator[InputContainer]:
    with ExitStack() as stack:
        if location == STANDARD_INPUT:
            container = _open_local(standard_input(stack))
        elif is_webcam(location):
            container = _open_webcam(location, connection)
        elif scheme_of(location) is None:
            container = open_file(location)
        else:
            container = _open_url(location, connection)
            if scheme_of(location) in WEB_SCHEMES and _needs_to_seek(container):
                container.close()
                container = _open_local(downloaded(location, connection, stack))
        with container:
            yield container


def open_file(path: str) -> InputContainer:
    if not os.path.exists(path):
        raise StreamError("no such file")
    if os.path.isdir(path):
        raise StreamError("it is a folder")
    if os.path.isfile(path) and not os.path.getsize(path):
        raise StreamError("the file is empty")
    container = _open_local(f"file:{path}")  # the prefix stops a ':' from being read as syntax
    if os.path.isfile(path) and any(not track.width for track in _decodable(container)):
        try:
            _check_picture_size(path)
        except StreamError:
            container.close()
            raise
    return container


def _open(source: Any, **settings: Any) -> InputContainer:
    container = av.open(source, "r", options=PIXEL_LIMIT, metadata_errors="replace", **settings)
    assert isinstance(container, InputContainer)
    return container


def _open_local(source: Any) -> InputContainer:
    try:
        container = _open(source, container_options={"pattern_type": "none"})  # '%d' is no pattern
    except (av.InvalidDataError, av.EOFError):
        raise StreamError(_NOT_VIDEO) from None
    except av.FFmpegError as error:
        raise StreamError(f"cannot open it: {error.strerror}") from None
    if container.format.name in _TEXT_FORMATS:
        container.close()
        raise StreamError(_NOT_VIDEO)
    return container


def _open_url(url: str, connection: Connection) -> InputContainer:
    options = connection.options(url)
    for variant in url_variants(url):
        start = time.monotonic()
        try:
            return _open(variant, container_options=options, timeout=connection.timeout)
        except av.FFmpegError as error:
            problem = connection.explain(error, url, time.monotonic() - start)
    raise problem


def _needs_to_seek(container: InputContainer) -> bool:
    """Return whether it is an MP4 whose frames cannot be reached, as the server has no ranges."""
    is_mp4 = "mp4" in container.format.name
    return is_mp4 and any(track.format is None for track in _decodable(container))


def _open_webcam(location: str, connection: Connection) -> InputContainer:
    if sys.platform == "linux":
        device = f"/dev/video{location}" if location.isdecimal() else location
        settings: dict[str, Any] = {"format": "v4l2"}
    elif sys.platform == "darwin":
        device = f"{location}:none"
        settings = {"format": "avfoundation", "container_options": {"framerate": "30"}}
    else:
        raise StreamError("webcams can be opened on Linux and macOS only")
    try:
        return _open(device, timeout=connection.timeout, **settings)
    except av.FFmpegError as error:
        raise StreamError(f"cannot open the webcam {device}: {error.strerror}") from None


def _decodable(container: InputContainer) -> list[av.VideoStream]:
    return [track for track in container.streams.video if track.codec_context is not None]


def main_video(container: InputContainer) -> av.VideoStream:
    """Return the track that a player would show: not cover art; the default, else the largest."""
    tracks = [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]
    if not tracks:
        raise StreamError("there is no video in it")
    decodable = [track for track in tracks if track.codec_context is not None]
    if not decodable:
        raise StreamError("its video is in a codec that this FFmpeg cannot decode")
    track = max(decodable, key=lambda s: (Disposition.default in s.disposition, s.width * s.height))
    check_size(track.width, track.height)
    return track


class Oversized(StreamError):
    """The stream's frames are larger than the limit."""

    def __init__(self, size: str = "") -> None:
        limit = f"{LARGEST_SIDE}x{LARGEST_SIDE}"
        super().__init__(f"its frames{size and f' of {size}'} are larger than the limit of {limit}")


def check_size(width: int, height: int) -> None:
    if max(width, height) > LARGEST_SIDE:
        raise Oversized(f"{width}x{height}")


def _check_picture_size(path: str) -> None:
    """Raise Oversized with the size that Pillow reads, since FFmpeg tells none when it refuses."""
    from PIL import Image

    try:
        with suppress(OSError, ValueError), Image.open(path) as image:
            check_size(*image.size)
    except Image.DecompressionBombError:
        raise Oversized from None
