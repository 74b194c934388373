"""The statistics of a few timed calls."""

import math
import statistics
from collections.abc import Sequence


def latency_of(samples: Sequence[float]) -> dict[str, float]:
    """Return the mean, extremes, deviation and percentiles that `bench` and InferEdge state.

    Those formats define percentiles as nearest-rank, so each is a sample. The deviation divides by
    the number of samples.
    """
    ordered = sorted(samples)
    figures = {"mean": statistics.fmean(ordered), "min": ordered[0], "max": ordered[-1]}
    figures["std"] = statistics.pstdev(ordered)
    for percent in (50, 90, 95, 99):
        figures[f"p{percent}"] = ordered[max(1, math.ceil(percent * len(ordered) / 100)) - 1]
    return {name: round(value, 6) for name, value in figures.items()}
