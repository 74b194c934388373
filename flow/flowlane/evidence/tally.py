"""Running totals of frame reports. They are added in bulk, which keeps each frame cheap."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowlane.evidence.histogram import Cumulative, Histogram
from flowlane.reports.frames import FrameReport
from flowlane.reports.summary import Distribution, FrameCounts, StageSummary


class Gauges(NamedTuple):
    """What a stage's summary has that its frames do not tell."""

    segment: str  # the first of the nodes that share its lanes
    lanes: int
    queued: int = 0
    gil: float = 0.0


def rate(frames: int, seconds: float) -> float:
    return round(frames / seconds, 3) if seconds > 0 else 0.0


class FrameTally:
    """Outcomes and latencies, of one stream or of the whole run."""

    def __init__(self) -> None:
        self.late = 0
        self.drops: Counter[str] = Counter()
        self._done = self._failed = 0
        self._latency = Histogram()
        self._distribution: Distribution | None = None

    def add(self, reports: Sequence[FrameReport]) -> None:
        done = [report for report in reports if report.outcome == "done"]
        for report in reports if len(done) < len(reports) else ():
            if report.outcome == "dropped":
                self.drops[report.reason or ""] += 1
            self._failed += report.outcome == "failed"
        self._done += len(done)
        self.late += sum([report.late for report in done])
        self._latency.add([report.latency_ms for report in done])
        self._distribution = None

    def counts(self, read: int) -> FrameCounts:
        return FrameCounts(read, self._done, self.drops.total(), self._failed)

    def cumulative(self, bounds: Sequence[float]) -> Cumulative:
        return self._latency.cumulative(bounds)

    def latency(self) -> Distribution:
        if self._distribution is None:  # kept, since a run may hold thousands of ended streams
            self._distribution = self._latency.distribution()
        return self._distribution


class StageTally:
    """One node's waits and work, over every frame that it ran on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lost: Counter[str] = Counter()
        self._done = self._items = self.skipped = 0
        self._wait, self._work, self._latency = Histogram(), Histogram(), Histogram()
        self._calls = self._busy_ms = 0.0
        self._cpu_ms: float | None = None

    def add(self, reports: Sequence[FrameReport]) -> None:
        name = self._name
        timings = [report.stages[name] for report in reports if name in report.stages]
        self._done += len(timings)
        for report in [r for r in reports if r.node == name or name not in r.stages]:
            if report.node == name:
                self._lost[report.outcome] += 1
                self._done -= name in report.stages
            else:
                self.skipped += report.outcome == "done"
        wait = np.array([timing.wait_ms for timing in timings])
        work = np.array([timing.work_ms for timing in timings])
        cpu = np.array([timing.cpu_ms for timing in timings], np.float64)  # None becomes NaN
        batch = np.array([timing.batch for timing in timings])
        items = np.array([timing.items or 0 for timing in timings])
        share = np.where(items, 1, 1 / batch)
        self._wait.add(wait)
        self._work.add(work)
        self._latency.add(wait + work)
        self._items += int(np.maximum(items, 1).sum())
        self._calls += float((np.maximum(items, 1) / batch).sum())
        self._busy_ms += float((work * share).sum())
        if not np.isnan(cpu).all():
            self._cpu_ms = (self._cpu_ms or 0) + float(np.nansum(cpu * share))

    def cumulative(self, bounds: Sequence[float]) -> tuple[Cumulative, Cumulative]:
        """Return histograms of the waits, and of the work."""
        return self._wait.cumulative(bounds), self._work.cumulative(bounds)

    def summary(self, seconds: float, gauges: Gauges) -> StageSummary:
        lanes = gauges.lanes
        ran, dropped, failed = self._work.count, self._lost["dropped"], self._lost["failed"]
        return StageSummary(
            frames=FrameCounts(self._done + dropped + failed, self._done, dropped, failed),
            skipped=self.skipped,
            fps=rate(self._done, seconds),
            latency_ms=self._latency.distribution(),
            wait_ms=self._wait.distribution(),
            work_ms=self._work.distribution(),
            cpu_ms=None if self._cpu_ms is None else round(self._cpu_ms / ran, 4),
            lanes=lanes,
            mean_batch=round(self._items / self._calls, 2) if ran else None,
            busy=min(1.0, round(self._busy_ms / 1000 / seconds / lanes, 5)) if seconds else 0.0,
            queued=gauges.queued,
            gil=gauges.gil,
        )
