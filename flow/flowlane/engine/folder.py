"""The run's folder."""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path, PurePath

from flowlane.errors import OutputError

_RUN_FILES = ("evidence.jsonl", "results.jsonl", "summary.json")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._shown = os.fspath(path)
        self._made: list[Path] = []

    def prepare(self) -> None:
        """Make the folder and prove it writable, before any model is loaded for nothing."""
        try:
            if any((self.path / name).exists() for name in _RUN_FILES):
                raise OutputError(f"'{self._shown}' already holds a run; choose another folder")
            self._made = [path for path in (self.path, *self.path.parents) if not path.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            in_the_way = isinstance(error, FileExistsError)
            reason = "it is a file" if in_the_way else error.strerror
            raise OutputError(f"cannot write to the folder '{self._shown}': {reason}") from None

    def remove_if_unused(self) -> None:
        with suppress(OSError):
            for path in self._made:
                path.rmdir()

    def file(self, name: str, stream: str | None) -> Path:
        """`name` in this folder. A stream's name is worked in as text that cannot leave it."""
        if PurePath(name).name != name or name in ("", ".."):
            raise OutputError(f"'{name}' must be a plain file name; it goes in the run's folder")
        if stream is None:
            return self.path / name
        readable = re.sub(r"[^\w-]+", "_", PurePath(stream).stem)[-40:]
        if readable != stream or not stream.islower():  # some disks ignore case
            readable += "-" + hashlib.sha256(stream.encode()).hexdigest()[:8]
        return (self.path / name).with_stem(f"{PurePath(name).stem}.{readable}")
