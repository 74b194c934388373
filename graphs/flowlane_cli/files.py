"""The files that subcommands write."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flowlane import OutputError


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise OutputError(f"'{path}' is a folder; give a file's name")
    if path.exists() and not overwrite:
        raise OutputError(f"'{path}' exists already; choose another name, or give --overwrite")


def write_file(path: Path, content: str | Iterable[bytes]) -> None:
    """All of it or nothing."""
    if isinstance(content, str):
        content = [content.encode(errors="backslashreplace")]
    draft = path.parent / f".{os.getpid()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.writelines(content)
        draft.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write '{path}': {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
