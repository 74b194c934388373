"""What tracking 50 objects costs beside the detector, at the start and after 100,000 frames."""

import statistics

import numpy as np

import flowlane
from benchmarks.common import arguments, interleave, report

OBJECTS, LIFE, WINDOW, LONG = 50, 300, 2000, 100_000


def crowd(frames: int):
    """Each walker leaves after ten seconds and another comes, and one box in twenty is missed."""
    dice, lanes = np.random.default_rng(0), np.arange(OBJECTS)
    for frame in range(frames):
        age = (frame + lanes * 37) % LIFE
        corner = np.column_stack([age * 6.0, lanes * 20.0]) + dice.normal(0, 1, (OBJECTS, 2))
        boxes = np.hstack([corner, corner + np.array([40, 90])])
        found = flowlane.Detections(boxes, dice.uniform(0.4, 1, OBJECTS), np.zeros(OBJECTS))
        yield found[dice.random(OBJECTS) > 0.05]


def tracking_ms(frames: int) -> list[float]:
    times: list[float] = []

    @flowlane.node(observer=True)
    def note(report) -> None:
        if isinstance(report, flowlane.FrameReport):
            times.append(report.stages["track"].cpu_ms)

    graph = flowlane.Graph(in_flight=1)
    graph.add("track", "track")
    graph.add("note", note)
    graph.run(crowd(frames)).wait()
    return times


def detecting_ms(model: str, video: str) -> float:
    return flowlane.load("detect", model=model).run(video).wait().stages["raw"].cpu_ms


if __name__ == "__main__":
    given = arguments(__doc__, detector=True)
    contenders = {
        "track": lambda: 1000 * statistics.fmean(tracking_ms(WINDOW)),
        "YOLOX-nano": lambda: 1000 * detecting_ms(given.model, given.video),
    }
    report(interleave(contenders, given.rounds), "µs of CPU", over="track", under="YOLOX-nano")
    times = tracking_ms(LONG)
    tenths = [statistics.median(part) for part in np.split(np.array(times), 10)]
    print("median ms in each tenth of a long run:", *(f"{ms:.2f}" for ms in tenths))
