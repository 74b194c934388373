"""What kind of source a location names, and which files a folder or a pattern stands for."""

import glob
import os
import re
from collections.abc import Iterator
from urllib.parse import urlsplit
from urllib.request import url2pathname

from flowlane import StreamError, is_run_folder

STANDARD_INPUT = "-"
CAMERA_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "udp", "rtp")
WEB_SCHEMES = ("http", "https")

_VIDEOS = ".3gp .asf .avi .dav .flv .h264 .h265 .hevc .m2ts .m4v .mjpeg .mjpg .mkv .mov .mp4 .mpeg"
_MORE_VIDEOS = ".mpg .mts .mxf .ogv .ts .vob .webm .wmv .y4m"
_IMAGES = ".avif .bmp .gif .heic .jpeg .jpg .pgm .png .ppm .tif .tiff .webp"
_MEDIA = frozenset(f"{_VIDEOS} {_MORE_VIDEOS} {_IMAGES}".split())
_ALSO_STREAMED = frozenset({".flv", ".mjpeg", ".mjpg"})


def scheme_of(location: str) -> str | None:
    found = re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", location)
    return found[1].lower() if found else None


def host_of(url: str) -> str:
    """Return all of a URL that is safe to show."""
    return re.split(r"[/?#]", url.partition("://")[2])[0].rpartition("@")[2]


def is_webcam(location: str) -> bool:
    is_number = location.isdecimal() and not os.path.exists(location)
    return is_number or location.startswith(("/dev/video", "/dev/v4l/"))


def names_a_file(url: str) -> bool:
    return _suffix(re.split(r"[?#]", url)[0]) in _MEDIA - _ALSO_STREAMED


def expand(location: str) -> list[str]:
    scheme = scheme_of(location)
    if scheme == "file":
        return expand(url2pathname(urlsplit(location).path))
    if scheme is not None and scheme not in (*CAMERA_SCHEMES, *WEB_SCHEMES):
        known = ", ".join((*CAMERA_SCHEMES, *WEB_SCHEMES))
        raise StreamError(f"'{scheme}' is not a kind of URL that can be read; these are: {known}")
    if scheme is not None or location == STANDARD_INPUT or is_webcam(location):
        return [location]
    path = location if os.path.exists(location) else os.path.expanduser(location)
    if os.path.isdir(path):
        return _in_order(_media_in(path), "there is no video or image in this folder")
    if os.path.exists(path):  # whatever characters its name has
        return [path]
    if not re.search(r"[*?[]", path):
        raise StreamError("no such file")
    matches = filter(os.path.isfile, glob.iglob(path, recursive=True))
    wanted = (match for match in matches if not path.endswith("*") or _suffix(match) in _MEDIA)
    return _in_order(wanted, "no such file, and none matches it as a pattern")


def _media_in(root: str) -> Iterator[str]:
    for folder, inner, names in os.walk(root, onerror=_unreadable):
        inner[:] = [name for name in inner if not _is_left_out(os.path.join(folder, name))]
        for name in names:
            if _suffix(name) in _MEDIA and not name.startswith("."):
                yield os.path.join(folder, name)


def _is_left_out(folder: str) -> bool:
    """Tell whether a folder is hidden, or is a run's, whose annotated videos are not input."""
    return is_run_folder(folder) or os.path.basename(folder).startswith(".")


def _unreadable(error: OSError) -> None:
    raise StreamError(f"cannot list '{error.filename}': {error.strerror}")


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _in_order(paths: Iterator[str], if_none: str) -> list[str]:
    """Sort paths so that clip2 comes before clip10, and leave out what a run wrote."""
    found = sorted(paths, key=lambda p: (re.sub(r"[0-9]+", lambda n: n[0].zfill(20), p), p))
    if not found:
        raise StreamError(if_none)
    return [path for path in found if not _is_our_output(path)] or found


def _is_our_output(path: str) -> bool:
    folder, name = os.path.split(path)
    is_named_so = name.startswith(("annotated.", "blurred."))
    return is_named_so and is_run_folder(folder)
