"""Files that stay readable whenever the process is killed or the disk fills."""

import os
from collections.abc import Iterator, Sequence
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
        self._path, self._size = path, 0
        with _writing(path):
            self._file = path.open("xb", buffering=0)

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
                self._file.truncate(self._size + written)
                self._file.seek(self._size + written)
                raise
            finally:
                self._size += written

    def close(self) -> None:
        with _writing(self._path):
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
