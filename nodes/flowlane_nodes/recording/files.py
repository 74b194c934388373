"""Files that stay readable whenever the process is killed or the disk fills."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from flowlane import OutputError


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write '{path}': {error.strerror}") from None


class LineFile:
    """Unbuffered, so each batch of lines is with the system when `append` returns."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _writing(path):
            self._file = path.open("ab", buffering=0)
            self.size = self._file.tell()

    def append(self, lines: Sequence[bytes]) -> None:
        if not lines:
            return
        data = b"\n".join(lines) + b"\n"
        with _writing(self._path):
            written = 0
            try:
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                written = data.rfind(b"\n", 0, written) + 1  # keep the whole lines
                self._file.truncate(self.size + written)
                raise
            finally:
                self.size += written

    def close(self) -> None:
        with _writing(self._path):
            self._file.close()


class RotatingFile:
    """Lines go to `path`. Before it would pass `limit` bytes it becomes `stem.0001.jsonl`, …"""

    def __init__(
        self,
        path: Path,
        limit: int | None,
        keep: int | None,
        header: Callable[[int], bytes] | None = None,
    ) -> None:
        self._path, self._limit, self._keep, self._header = path, limit, keep, header
        numbers = (found.suffixes[0][1:] for found in path.parent.glob(f"{path.stem}.*.jsonl"))
        self._part = 1 + max((int(text) for text in numbers if text.isdecimal()), default=0)
        self._open()

    def _open(self) -> None:
        self._file = LineFile(self._path)
        self._has_lines = self._file.size > 0
        if self._header is not None and not self._has_lines:
            self._file.append([self._header(self._part)])

    def append(self, lines: Sequence[bytes]) -> None:
        first, size = 0, self._file.size
        for index, line in enumerate(lines if self._limit else ()):
            size += len(line) + 1
            if self._limit and size > self._limit and self._has_lines:
                self._file.append(lines[first:index])
                self._rotate()
                first, size = index, self._file.size + len(line) + 1
            self._has_lines = True
        self._file.append(lines[first:])

    def _rotate(self) -> None:
        self._file.close()
        with _writing(self._path):
            self._path.rename(self._numbered(self._part))
            if self._keep is not None:
                self._numbered(self._part - self._keep).unlink(missing_ok=True)
        self._part += 1
        self._open()

    def _numbered(self, part: int) -> Path:
        return self._path.with_suffix(f".{part:04}.jsonl")

    def close(self) -> None:
        self._file.close()


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    with _writing(path):
        try:
            draft.write_bytes(content)
            os.replace(draft, path)
        finally:
            with suppress(FileNotFoundError):
                draft.unlink()
