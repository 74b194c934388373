"""The folder of a run that the command starts."""

import itertools
import time
from contextlib import suppress
from pathlib import Path

from flowlane import OutputError


def new_folder() -> Path:
    """Made here and now, so that two runs started in one second get one each."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
    try:
        Path("runs").mkdir(exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (folder := Path("runs", next(names))).mkdir()
                return folder
    except OSError as error:
        raise OutputError(f"cannot make a folder in 'runs': {error.strerror}; use --out") from None


def clear_away(folder: Path, *, is_ours: bool, has_files: bool) -> None:
    """A run that read nothing leaves nothing, so the corrected command can use the same folder."""
    with suppress(OSError):
        for name in ("results.jsonl", "evidence.jsonl", "summary.json") if has_files else ():
            (folder / name).unlink()
        if is_ours:
            folder.rmdir()
            folder.parent.rmdir()
