"""The `write_video` node."""

import hashlib
import re
from pathlib import PurePath
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

import flowlane
from flowlane import Context, Frame, GraphError, OutputError
from flowlane.config import with_credentials
from flowlane_nodes.runtime.sharing import shared
from flowlane_nodes.video.locations import scheme_of
from flowlane_nodes.video.mp4 import Mp4File
from flowlane_nodes.video.publisher import Publisher


class _StreamsByUrl(dict[str, str]):
    """The name of the stream that is being published at each URL."""


def _check(name: str = "a.mp4", url: str | None = None, audio: bool = False, **_: Any) -> None:
    if PurePath(name).name != name or PurePath(name).suffix.lower() not in (".mp4", ".m4v"):
        raise GraphError(f"option 'name': '{name}' must be a plain file name that ends in .mp4")
    if url is not None and scheme_of(url) != "rtsp":
        raise GraphError("option 'url' must begin with rtsp://")
    if url is not None and audio:
        raise GraphError("sound is copied to files only; remove 'audio' or 'url'")


def _segment(stream: str) -> str:
    """Make a stream's name safe for a URL's path. Servers refuse most characters, even escaped."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", stream)
    return (
        plain if plain == stream else f"{plain}-{hashlib.sha256(stream.encode()).hexdigest()[:8]}"
    )


@flowlane.node(per_stream=True, check=_check)
class WriteVideo:
    """Write each stream's frames, at their own times, as H.264: to a file, or else to `url`."""

    def __init__(
        self,
        ctx: Context,
        *,
        name: str = "annotated.mp4",
        crf: Annotated[int, Meta(ge=1, le=51)] = 23,
        audio: bool = False,
        url: str | None = None,
        user: str | None = None,
        password: str | None = None,
    ) -> None:
        self._published, self._url = shared(ctx, _StreamsByUrl), ""
        self._target: Mp4File | Publisher | None
        if ctx.is_request:  # one picture is no video
            self._target = None
        elif url is None:
            self._target = Mp4File(ctx.path(name), ctx, crf, audio)
        else:
            self._url = url = with_credentials(
                url.replace("{stream}", _segment(ctx.stream)), user, password
            )
            taken = self._published.setdefault(url, ctx.stream)
            if taken != ctx.stream:
                raise OutputError(
                    f"'{taken}' is published there already; put {{stream}} in the URL"
                )
            self._target = Publisher(url, ctx, crf)

    def __enter__(self) -> Self:
        return self

    def __call__(self, frame: Frame | NDArray[np.uint8], ctx: Context) -> None:
        if self._target is not None:
            self._target.write(Frame.of(frame), ctx.seconds)

    def __exit__(self, *exception: object) -> None:
        self._published.pop(self._url, None)
        if self._target is not None:
            self._target.close()
