"""A run's line files as they lie in its folder, rotated or cut off by a kill."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec


def parts(folder: Path, stem: str) -> list[Path]:
    """`stem.0001.jsonl`, … and then `stem.jsonl`: oldest first."""
    pattern = re.compile(rf"{stem}(?:\.([0-9]{{4,}}))?\.jsonl")
    found = {path: match[1] for path in folder.iterdir() if (match := pattern.fullmatch(path.name))}
    return sorted(found, key=lambda path: float(found[path] or "inf"))


def whole_lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each line with what it holds. Raises ValueError for any but a last, unfinished one."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                yield line, msgspec.json.decode(line, type=dict[str, Any])
            except msgspec.DecodeError:
                raise ValueError(f"line {number} of {path.name} is damaged") from None
