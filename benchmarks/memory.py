"""Peak resident memory of `flowlane run detect`, on a video and on ten of it end to end."""

import tempfile
from pathlib import Path

from benchmarks.common import arguments, interleave, peak_megabytes, repeat, report

REPEATS = 10


def of_a_run(model: str, video: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return peak_megabytes("run", "detect", video, "--model", model, "--out", folder)


if __name__ == "__main__":
    given = arguments(__doc__, detector=True, rounds=1)
    with tempfile.TemporaryDirectory() as scratch:
        repeat(given.video, long := Path(scratch, "long.mp4"), REPEATS)
        contenders = {
            "once": lambda: of_a_run(given.model, given.video),
            "ten times as long": lambda: of_a_run(given.model, str(long)),
        }
        report(interleave(contenders, given.rounds), "MB", over="ten times as long", under="once")
