"""The run's books: every frame read is entered once, and settled once."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import floor
from types import MappingProxyType
from typing import Any

from flowlane.config.text import unknown
from flowlane.evidence.histogram import Cumulative
from flowlane.evidence.log import LEVELS, log_event
from flowlane.evidence.plain import as_json
from flowlane.evidence.reports import Event, FrameReport
from flowlane.evidence.summary import (
    FORMAT_VERSION,
    PoolSummary,
    RunState,
    StreamState,
    StreamSummary,
    Summary,
)
from flowlane.evidence.tally import FrameTally, Gauges, StageTally, rate

_ENDED_KEPT = 1000  # of the streams that were added, in the summary


@dataclass
class Account:
    """One stream's page in the books."""

    frames: FrameTally = field(default_factory=FrameTally)
    state: StreamState = "waiting"
    error: str | None = None
    expected_frames: int | None = None
    started: float | None = None
    ended: float | None = None
    earlier_seconds: float = 0.0  # before it was resumed, or added again
    covered_until: float = 0.0
    live: bool = False
    next_frame: int = 0
    last_time: float | None = None
    last_frame_at: float | None = None
    reopenings: int = 0
    reconnects: int = 0
    displaced: int = 0
    fingerprint: str | None = None

    def seconds(self, now: float) -> float:
        own = 0.0 if self.started is None else (self.ended or now) - self.started
        return self.earlier_seconds + own

    def cover(self, start: float, end: float) -> None:
        """Count a span of an earlier run's clock. Spans come in about the order of their ends."""
        self.earlier_seconds += max(0.0, end - max(start, self.covered_until))
        self.covered_until = max(self.covered_until, end)

    def file_tag(self, name: str) -> str:
        """What sets this stream's files apart, also from those of an earlier one of its name."""
        return name + (f"+{self.reopenings}" if self.reopenings else "")

    def time_now(self) -> float:
        """The stream's `time`, had it gone on running since its last frame."""
        if self.last_time is None or self.last_frame_at is None:
            return 0.0
        return round(self.last_time + time.perf_counter() - self.last_frame_at, 6)

    def summary(self, now: float) -> StreamSummary:
        counts = self.frames.counts()
        fps = rate(counts.done, self.seconds(now))
        age = None if self.last_frame_at is None else (self.ended or now) - self.last_frame_at
        return StreamSummary(
            frames=counts,
            fps=fps,
            latency_ms=self.frames.latency(),
            state=self.state,
            error=self.error,
            expected_frames=self.expected_frames,
            live=self.live,
            last_frame_age_ms=None if age is None else milliseconds(max(0, age)),
            reconnects=self.reconnects,
            drops=MappingProxyType(dict(self.frames.drops)),
            late=self.frames.late,
            displaced=self.displaced,
            fingerprint=self.fingerprint,
        )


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
        self._added: dict[str, None] = {}
        self._cpu_at_start = 0.0
        self._cpu_at_end: float | None = None

    def open_account(self, name: str) -> Account:
        """A stream that is added again under its name carries on its old page."""
        if name not in self.streams:
            self.streams[name] = Account()
            return self.streams[name]
        account = self.streams[name]
        account.earlier_seconds = account.seconds(time.perf_counter())
        account.state, account.reopenings = "waiting", account.reopenings + 1
        account.error = account.started = account.ended = account.expected_frames = None
        account.live = False
        return account

    def note_added(self, name: str, still_open: Collection[str]) -> None:
        """For a stream that joins a run, of which there may be no end. The oldest are forgotten."""
        self._added.pop(name, None)
        self._added[name] = None
        if len(self._added) > _ENDED_KEPT + len(still_open):
            oldest = next(name for name in self._added if name not in still_open)
            del self._added[oldest], self.streams[oldest]

    def start(self, account: Account) -> None:
        account.state, account.started = "running", time.perf_counter()
        if self.run.started is None:
            self.run.started, self._cpu_at_start = account.started, time.process_time()

    def end(self) -> None:
        self.run.ended, self._cpu_at_end = time.perf_counter(), time.process_time()

    def own_seconds(self) -> float:
        """Without those of a run that this one resumes."""
        return self.run.seconds(time.perf_counter()) - self.run.earlier_seconds

    def _cores(self) -> float | None:
        if self.run.started is None:
            return None
        used = (self._cpu_at_end or time.process_time()) - self._cpu_at_start
        return round(used / max(1e-6, self.own_seconds()), 3)

    def restore(self, report: FrameReport) -> None:
        """Enter a frame of the earlier run that this one resumes."""
        with self.lock:
            if report.stream not in self.streams:
                self.streams[report.stream] = Account(state="stopped")
            account = self.streams[report.stream]
            self.enter(account)
            self.settle(account, report)
            for page in (account, self.run):
                page.cover(report.arrived_ms / 1000, (report.arrived_ms + report.latency_ms) / 1000)

    def restore_end(self, name: str, event: Mapping[str, Any]) -> None:
        """From the fields of its `stream_end`."""
        with self.lock:
            account = self.streams.setdefault(name, Account())
            account.state, account.error = event.get("state", "stopped"), event.get("reason")
            account.fingerprint = event.get("fingerprint")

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
        elif len(report.stages) < len(self._stages) and report.outcome == "done":
            for name in self._stages.keys() - report.stages.keys():
                self._stages[name].skipped += 1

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
        self.announce(Event(name, at_ms, level, as_json(fields), node, stream, frame))

    def announce(self, event: Event) -> None:
        self._publish(event)
        log_event(event)

    def cumulative(
        self, bounds_ms: Sequence[float]
    ) -> tuple[Cumulative, dict[str, Cumulative], dict[str, Cumulative]]:
        """Of the run's latency, and of each node's waits and work."""
        with self.lock:
            stages = {name: tally.cumulative(bounds_ms) for name, tally in self._stages.items()}
            waits, work = ({name: pair[side] for name, pair in stages.items()} for side in (0, 1))
            return self.run.frames.cumulative(bounds_ms), waits, work

    def summary(
        self,
        state: RunState,
        error: str | None,
        gauges: Mapping[str, Gauges],
        pools: Mapping[str, PoolSummary],
        gil: float,
    ) -> Summary:
        with self.lock:
            now = time.perf_counter()
            seconds, whole = self.run.seconds(now), self.run.summary(now)
            streams = {name: account.summary(now) for name, account in self.streams.items()}
            stages = {name: t.summary(seconds, gauges[name]) for name, t in self._stages.items()}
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
            cores=self._cores(),
            gil=gil,
            providers=MappingProxyType({n: m["provider"] for n, m in self.models.copy().items()}),
            pools=MappingProxyType(dict(pools)),
        )


def milliseconds(seconds: float) -> float:
    """To the microsecond, so that it prints short. `round` costs three times as much."""
    return floor(seconds * 1e6) / 1000
