"""The run's books: every frame read is entered once, and settled once."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import floor
from types import MappingProxyType
from typing import Any

from flowlane.config.text import unknown
from flowlane.evidence.log import LEVELS, log_event
from flowlane.evidence.reports import Event, FrameReport
from flowlane.evidence.summary import (
    FORMAT_VERSION,
    PoolSummary,
    RunState,
    StreamState,
    StreamSummary,
    Summary,
)
from flowlane.evidence.tally import FrameTally, StageTally, rate


@dataclass
class Account:
    """One stream's page in the books."""

    frames: FrameTally = field(default_factory=FrameTally)
    state: StreamState = "waiting"
    error: str | None = None
    expected_frames: int | None = None
    started: float | None = None
    ended: float | None = None

    def seconds(self, now: float) -> float:
        return 0.0 if self.started is None else (self.ended or now) - self.started

    def summary(self, now: float) -> StreamSummary:
        counts = self.frames.counts()
        fps = rate(counts.done, self.seconds(now))
        latency = self.frames.latency()
        return StreamSummary(counts, fps, latency, self.state, self.error, self.expected_frames)


class Ledger:
    """Callers hold `lock` around `enter` and `settle`, which also keeps reports in order."""

    def __init__(self, stages: list[str], publish: Callable[[Event], None]) -> None:
        self.lock = threading.RLock()
        self.origin = time.perf_counter()
        self.run = Account()
        self.streams: dict[str, Account] = {}
        self.models: dict[str, dict[str, Any]] = {}
        self._stages = {name: StageTally() for name in stages}
        self._publish = publish

    def enter(self, account: Account) -> None:
        self.run.frames.read += 1
        account.frames.read += 1

    def settle(self, account: Account, report: FrameReport) -> None:
        self.run.frames.add(report)
        account.frames.add(report)
        for name, timing in report.stages.items():
            self._stages[name].add(timing)
        if report.node is not None:
            self._stages[report.node].lose(report.outcome, ran=report.node in report.stages)

    def event(
        self,
        name: str,
        level: str,
        fields: Mapping[str, Any],
        node: str | None = None,
        stream: str | None = None,
        frame: int | None = None,
    ) -> None:
        if level not in LEVELS:
            raise ValueError(unknown("level", level, LEVELS))
        at_ms = milliseconds(time.perf_counter() - self.origin)
        event = Event(name, at_ms, level, fields, node, stream, frame)
        self._publish(event)
        log_event(event)

    def summary(
        self,
        state: RunState,
        error: str | None,
        lanes: Mapping[str, int],
        pools: Mapping[str, PoolSummary],
    ) -> Summary:
        with self.lock:
            now = time.perf_counter()
            seconds, whole = self.run.seconds(now), self.run.summary(now)
            streams = {name: account.summary(now) for name, account in self.streams.items()}
            stages = {name: t.summary(seconds, lanes[name]) for name, t in self._stages.items()}
        worked = [name for name, stage in stages.items() if stage.work_ms.mean is not None]
        return Summary(
            version=FORMAT_VERSION,
            state=state,
            error=error,
            seconds=round(seconds, 6),
            frames=whole.frames,
            fps=whole.fps,
            latency_ms=whole.latency_ms,
            streams=MappingProxyType(streams),
            stages=MappingProxyType(stages),
            bottleneck=max(worked, key=lambda name: stages[name].busy, default=None),
            providers=MappingProxyType({n: m["provider"] for n, m in self.models.copy().items()}),
            pools=MappingProxyType(dict(pools)),
        )


def milliseconds(seconds: float) -> float:
    """To the microsecond, so that it prints short. `round` costs three times as much."""
    return floor(seconds * 1e6) / 1000
