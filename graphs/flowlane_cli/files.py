"""The files that subcommands write."""

from collections.abc import Iterable
from pathlib import Path

from flowlane import OutputError, atomic_write


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise OutputError(f"'{path}' is a folder; give a file's name")
    if path.exists() and not overwrite:
        raise OutputError(f"'{path}' exists already; choose another name, or give --overwrite")


def write_file(path: Path, content: str | Iterable[bytes]) -> None:
    """Write a file atomically, making its folder if need be."""
    if isinstance(content, str):
        content = [content.encode(errors="backslashreplace")]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft, draft.open("wb") as file:
            file.writelines(content)
    except OSError as error:
        raise OutputError(f"cannot write '{path}': {error.strerror}") from None
