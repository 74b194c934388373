"""Percentiles in flat memory."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flowlane.percentiles import percentiles
from flowlane.reports.summary import Distribution

_LOG_WIDTH = math.log(1.01)  # a bucket's centre is within 0.5% of everything in it
_SMALLEST = 1e-4


class Cumulative(NamedTuple):
    """A histogram as Prometheus has it."""

    counts: list[int]  # of the samples up to each bound, and then of all
    total: float


class Histogram:
    """Counts in buckets of equal relative width, with the exact mean, deviation and extremes."""

    def __init__(self) -> None:
        self.count = 0
        self._buckets: Counter[int] = Counter()
        self._mean = self._squares = 0.0
        self._min, self._max = math.inf, -math.inf

    def add(self, samples: ArrayLike) -> None:
        values = np.asarray(samples, np.float64)
        if not values.size:
            return
        indices = np.rint(np.log(np.maximum(values, _SMALLEST)) / _LOG_WIDTH).astype(np.int64)
        buckets, counts = np.unique(indices, return_counts=True)
        self._buckets.update(dict(zip(buckets.tolist(), counts.tolist(), strict=True)))
        self._min = min(self._min, float(values.min()))
        self._max = max(self._max, float(values.max()))
        # Merging deviations, not raw squares, keeps precision over billions of samples.
        total, shift = self.count + values.size, float(values.mean()) - self._mean
        self._squares += values.size * (float(values.var()) + shift**2 * self.count / total)
        self._mean += shift * values.size / total
        self.count = total

    def cumulative(self, bounds: Sequence[float]) -> Cumulative:
        limits = [math.log(bound) / _LOG_WIDTH for bound in bounds]
        buckets = self._buckets.items()
        counts = [sum(n for index, n in buckets if index <= limit) for limit in limits]
        return Cumulative([*counts, self.count], self._mean * self.count)

    def distribution(self) -> Distribution:
        if not self.count:
            return Distribution()
        centres = np.exp(np.array(list(self._buckets)) * _LOG_WIDTH).clip(self._min, self._max)
        ranked = percentiles(centres, (50, 90, 95, 99), list(self._buckets.values()))
        exact = self._mean, self._min, self._max, math.sqrt(self._squares / self.count)
        return Distribution(*(float(f"{figure:.7g}") for figure in (*exact, *ranked)))
