"""A run's line files as they lie in its folder: rotated, cut off by a kill, or still growing."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

T = TypeVar("T")

ANY_LINE = msgspec.json.Decoder(dict[str, Any])


def parts(folder: Path, stem: str) -> dict[float, Path]:
    """`stem.0001.jsonl`, … by their numbers, and then `stem.jsonl` under infinity."""
    pattern = re.compile(rf"{stem}(?:\.([0-9]{{4,}}))?\.jsonl")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted((float(match[1] or "inf"), path) for match, path in matches if match))


def has_no_gap(numbers: Iterable[float], newest: int = 1) -> bool:
    """Whether the rotated parts count up from 1, at least as far as the one before `newest`."""
    rotated = [number for number in numbers if number < math.inf]
    return newest - 1 <= len(rotated) == max(rotated, default=0)


def count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))


def whole_lines(file: IO[bytes], decoder: msgspec.json.Decoder[T]) -> Iterator[tuple[bytes, T]]:
    """Each line with what it holds. Raises ValueError for any but a last, unfinished one."""
    for number, line in enumerate(file, 1):
        if not line.endswith(b"\n"):
            return
        try:
            value = decoder.decode(line)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            name = Path(file.name).name
            raise ValueError(f"line {number} of {name} is damaged: {error}") from None
        yield line, value


def all_lines(
    folder: Path, stem: str, decoder: msgspec.json.Decoder[T]
) -> Iterator[tuple[bytes, T]]:
    """Of every part, oldest first, with none skipped if the run rotates them meanwhile."""
    last = 0.0

    def unread() -> dict[float, Path]:
        return {number: path for number, path in parts(folder, stem).items() if number > last}

    while pending := unread():
        for number, path in pending.items():
            try:
                file = path.open("rb")
            except FileNotFoundError:
                if path.is_symlink():
                    raise
                break  # it has just been renamed or deleted
            with file:
                if number == math.inf and min(unread(), default=math.inf) < math.inf:
                    break
                yield from whole_lines(file, decoder)
            last = number


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which becomes `path` if all goes well."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
