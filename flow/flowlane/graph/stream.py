"""One source of frames, with its settings."""

import os
from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from flowlane.errors import GraphError, printable


@dataclass(frozen=True, eq=False)
class Stream:
    """A location or an (async) iterable. `params` override the graph's for this stream alone."""

    source: Any
    _: KW_ONLY
    name: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.source, os.PathLike):
            object.__setattr__(self, "source", os.fspath(self.source))
        if not isinstance(self.source, Iterable | AsyncIterable):
            got = type(self.source).__name__
            raise GraphError(f"a stream's source is a location or an iterable, not {got}")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise GraphError(f"a stream's name must be a non-empty text, not {self.name!r}")

    @property
    def is_location(self) -> bool:
        return isinstance(self.source, str)


def name_streams(given: Iterable[Any]) -> list[Stream]:
    """Streams with distinct names: a file's is its path as given, another's is its position."""
    streams = [item if isinstance(item, Stream) else Stream(item) for item in given]
    taken: set[str] = set()
    for name in (stream.name for stream in streams if stream.name):
        if name in taken:
            raise GraphError(f"two streams are named '{name}'")
        taken.add(name)
    named = []
    for index, stream in enumerate(streams):
        name = stream.name or _free_name(_usual_name(stream, index), taken)
        taken.add(name)
        named.append(replace(stream, name=printable(name)))
    return named


def _usual_name(stream: Stream, index: int) -> str:
    is_file = stream.is_location and stream.source and "://" not in stream.source
    return str(stream.source) if is_file else f"stream-{index}"


def _free_name(name: str, taken: set[str]) -> str:
    candidate, copies = name, 1
    while candidate in taken:
        copies += 1
        candidate = f"{name}#{copies}"
    return candidate
