"""The time, memory and page size of `flowlane report` on a real run of a million frames."""

import tempfile
import time
from pathlib import Path

import flowlane
from benchmarks.common import peak_megabytes

FRAMES, STREAMS, STAGES = 1_000_000, 8, 4


def step(item: int) -> int:
    return item


def picky(item: int) -> int:
    if item % 1000 == 0:
        raise ValueError(f"item {item}")
    return item


if __name__ == "__main__":
    graph, inputs = flowlane.Graph(), []
    for index in range(STAGES):
        inputs = [graph.add(f"n{index}", step if index else picky, *inputs, on_error="continue")]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        graph.run(*[range(FRAMES // STREAMS)] * STREAMS, out=folder).wait()
        for case in ("ended", "killed"):
            start = time.perf_counter()
            peak = peak_megabytes("report", folder)
            page = (folder / "report.html").stat().st_size / 1000
            print(
                f"{case:<8}{time.perf_counter() - start:.1f} s, {peak:.0f} MB, page {page:.0f} kB"
            )
            (folder / "summary.json").unlink(missing_ok=True)
