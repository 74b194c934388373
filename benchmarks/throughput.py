"""Frames per second of `detect` at its defaults, against the plain OpenCV loop."""

import tempfile
import time
from pathlib import Path

import flowlane
from benchmarks.common import arguments, interleave, report
from benchmarks.plain_loop import PlainYolox


def plain(model: str, video: str) -> float:
    detector = PlainYolox(model)
    start = time.perf_counter()
    return sum(1 for _ in detector.run(video)) / (time.perf_counter() - start)


def ours(model: str, video: str) -> float:
    graph = flowlane.load("detect", model=model)
    with tempfile.TemporaryDirectory() as folder, graph.run(video, out=Path(folder, "run")) as run:
        start = time.perf_counter()
        return sum(1 for _ in run) / (time.perf_counter() - start)


if __name__ == "__main__":
    given = arguments(__doc__, detector=True, rounds=7)
    contenders = {
        "plain loop": lambda: plain(given.model, given.video),
        "Flowlane": lambda: ours(given.model, given.video),
    }
    report(interleave(contenders, given.rounds), "fps", over="Flowlane", under="plain loop")
