"""Opening a source, and choosing its video."""

import os

import av
from av.container import InputContainer
from av.stream import Disposition

from flowlane import StreamError

_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}  # FFmpeg would draw these as pictures


def open_file(path: str) -> InputContainer:
    if not os.path.exists(path):
        raise StreamError("no such file")
    if os.path.isdir(path):
        raise StreamError("it is a folder")
    if os.path.isfile(path) and not os.path.getsize(path):
        raise StreamError("the file is empty")
    try:
        # The prefix and the option stop FFmpeg from reading ':' and '%' in a name as syntax.
        container = av.open(
            f"file:{path}", container_options={"pattern_type": "none"}, metadata_errors="replace"
        )
    except (av.InvalidDataError, av.EOFError):
        raise StreamError("not a video file, or one too damaged to open") from None
    except av.FFmpegError as error:
        raise StreamError(f"cannot open it: {error.strerror}") from None
    if container.format.name in _TEXT_FORMATS:
        container.close()
        raise StreamError("not a video file")
    return container


def main_video(container: InputContainer) -> av.VideoStream:
    """The track that a player would show: not cover art; the default one, else the largest."""
    tracks = [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]
    if not tracks:
        raise StreamError("there is no video in it")
    decodable = [track for track in tracks if track.codec_context is not None]
    if not decodable:
        raise StreamError("its video is in a codec that this FFmpeg cannot decode")
    return max(decodable, key=lambda s: (Disposition.default in s.disposition, s.width * s.height))
