"""Peak memory and time of `flowlane run detect`, on a video and on ten of it end to end."""

import tempfile
from pathlib import Path

import flowlane
from benchmarks.common import arguments, interleave, peak_megabytes, repeat, report

REPEATS = 10


def of_a_run(model: str, video: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        peak = peak_megabytes("run", "detect", video, "--model", model, "--out", folder)
        return peak, flowlane.read(folder).summary.seconds


if __name__ == "__main__":
    given = arguments(__doc__, detector=True, rounds=3)
    with tempfile.TemporaryDirectory() as scratch:
        repeat(given.video, long := Path(scratch, "long.mp4"), REPEATS)
        contenders = {
            "once": lambda: of_a_run(given.model, given.video),
            "ten times as long": lambda: of_a_run(given.model, str(long)),
        }
        taken = interleave(contenders, given.rounds)
    for index, unit in enumerate(("MB", "s")):
        figures = {name: [pair[index] for pair in pairs] for name, pairs in taken.items()}
        report(figures, unit, over="ten times as long", under="once")
