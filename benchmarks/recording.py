"""What writing the run's folder costs `detect`: in frame rate, and in the recorder's CPU time."""

import tempfile
import threading
import time
from pathlib import Path

import flowlane
from benchmarks.common import arguments, interleave, report, spread

shares: list[float] = []


def frames_a_second(model: str, video: str, recorded: bool) -> float:
    graph = flowlane.load("detect", model=model)
    with (
        tempfile.TemporaryDirectory() as folder,
        graph.run(video, out=Path(folder, "run") if recorded else None) as run,
    ):
        (recorder,) = (t for t in threading.enumerate() if t.name == "flowlane record[0]")
        clock = time.pthread_getcpuclockid(recorder.ident)
        first = last = time.clock_gettime(clock), time.process_time()
        for result in run:
            if result.frame % 20 == 0 and recorder.is_alive():
                last = time.clock_gettime(clock), time.process_time()
    if recorded:
        shares.append(100 * (last[0] - first[0]) / (last[1] - first[1]))
    return run.stats().fps


if __name__ == "__main__":
    given = arguments(__doc__, detector=True, rounds=15)
    contenders = {
        "recorded": lambda: frames_a_second(given.model, given.video, True),
        "not recorded": lambda: frames_a_second(given.model, given.video, False),
    }
    report(interleave(contenders, given.rounds), "fps", over="recorded", under="not recorded")
    print(f"{'the recorder':<28}{spread(shares, 2)} % of the process's CPU time")
