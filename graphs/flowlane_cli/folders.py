"""The folder of a run that the command starts."""

import itertools
import time
from contextlib import suppress
from pathlib import Path

from flowlane import RUN_FILES, OutputError


def new_folder() -> Path:
    """Make a folder under `runs`, at once, so that two runs started in one second get one each."""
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
    """Remove what a run that read nothing wrote, so that the corrected command can start anew."""
    with suppress(OSError):
        for name in RUN_FILES if has_files else ():
            (folder / name).unlink()
        if is_ours:
            folder.rmdir()
            folder.parent.rmdir()
