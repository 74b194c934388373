"""Percentiles of samples, and of histograms."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def percentiles(
    values: ArrayLike, percents: Sequence[float], counts: ArrayLike | None = None
) -> list[float]:
    """Return a percentile of `values` for each of `percents`, by NumPy's linear method.

    values: finite numbers, in any order.
    percents: numbers from 0 to 100.
    counts: how many times each value occurs, as in a histogram; by default, once.
    """
    samples, wanted = np.asarray(values, np.float64), np.asarray(percents, np.float64)
    weights = np.ones(samples.shape, np.int64) if counts is None else np.asarray(counts)
    if samples.ndim != 1 or not np.isfinite(samples).all():
        raise ValueError("values must be a flat list of finite numbers")
    if wanted.ndim != 1 or not ((wanted >= 0) & (wanted <= 100)).all():
        raise ValueError("percents must be a list of numbers from 0 to 100")
    if weights.shape != samples.shape or (weights < 0).any() or (weights % 1).any():
        raise ValueError("counts must be whole numbers of 0 or more, one for each value")
    if not weights.any():
        raise ValueError("there are no values to take percentiles of")
    order = np.argsort(samples)
    ordered, running = samples[order], np.cumsum(weights[order])
    ranks = wanted / 100 * (running[-1] - 1)
    low = ordered[np.searchsorted(running, np.floor(ranks), "right")]
    high = ordered[np.searchsorted(running, np.ceil(ranks), "right")]
    return [float(value) for value in low + (high - low) * (ranks % 1)]
