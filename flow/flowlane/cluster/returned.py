"""The files that nodes wrote on workers, as they come back to the run's folder."""

from contextlib import ExitStack
from pathlib import Path, PurePath

from flowlane.cluster.messages import FilePart
from flowlane.errors import OutputError
from flowlane.evidence.folder import Folder
from flowlane.files import atomic_write


class ReturnedFiles:
    """Puts parts together. A file gets its name only once it is whole."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        self._drafts: dict[tuple[int, str], tuple[Path, ExitStack]] = {}  # by worker and name

    def add(self, part: FilePart, slot: int, *, has_peers: bool) -> None:
        name, key = PurePath(part.name), (slot, part.name)
        if has_peers and not part.is_a_streams:  # each worker writes its own
            name = name.with_stem(f"{name.stem}.worker-{slot}")
        assert self._folder is not None
        path = self._folder.file(name.name, None)
        if key not in self._drafts:
            self._drafts[key] = (writing := ExitStack()).enter_context(atomic_write(path)), writing
        try:
            with self._drafts[key][0].open("ab") as file:
                file.write(part.content)
            if not part.content:
                self._drafts.pop(key)[1].close()
        except OSError as error:
            raise OutputError(f"cannot write '{path}': {error.strerror}") from None

    def discard(self, slot: int) -> None:
        """Remove the drafts of a worker that will send no more."""
        for key in [key for key in self._drafts if key[0] == slot]:
            self._drafts.pop(key)[1].__exit__(EOFError, EOFError("it was cut off"), None)
