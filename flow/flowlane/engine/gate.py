"""Just-in-time admission. While any stream is live, every frame passes here on its way in.

A frame that waits in a queue grows old; one that waits outside is replaced by a newer one. So a
frame is let in only when no stage would make it wait, going by each stage's recent work.
"""

import math
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from flowlane.engine.packet import Packet
from flowlane.engine.stage import OrderedStage, Stage
from flowlane.evidence.reports import StageTiming

if TYPE_CHECKING:
    from flowlane.engine.feed import Feed

_EARLY = 0.002  # frames come this much too soon, so that no lane idles through a hand-over
_NEWEST_WEIGHT = 0.2


class Gate:
    """Callers hold the ledger's lock."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.feeds: set[Feed] = set()
        self.live: set[Feed] = set()
        self.waiting: set[Feed] = set()
        self.costliest: Stage | None = None
        self.holder: str | None = stages[0].name if stages else None  # last made a frame wait
        self._stages, self._admitted_at = stages, 0.0
        self._apart = [s for s in stages if isinstance(s, OrderedStage) and s.lanes() > 1]
        self._shared = [stage for stage in stages if stage not in self._apart]
        self._work: dict[str, float] = {}  # seconds a call
        self._upstream: dict[str, float] = {}  # seconds to reach a stage
        self._spacing: dict[str, float] = {}  # least seconds between frames that reach it

    def leave(self, feed: "Feed") -> None:
        for group in (self.feeds, self.live, self.waiting):
            group.discard(feed)

    def learn(self, timings: Mapping[str, StageTiming]) -> None:
        work, upstream, spacing = self._work, self._upstream, self._spacing
        reached: dict[str, tuple[float, float]] = {}
        for stage in self._stages:
            name = stage.name
            if name in timings:
                seconds = timings[name].work_ms / 1000
                work[name] = seconds + (1 - _NEWEST_WEIGHT) * (work.get(name, seconds) - seconds)
            work.setdefault(name, 0.0)  # one that every frame skips must not hold them up
            before = [reached[n] for n in stage.step.spec.inputs if n in reached] or [(0.0, 0.0)]
            upstream[name], spacing[name] = map(max, zip(*before, strict=True))
            own = work.get(name, 0.0)
            reached[name] = upstream[name] + own, max(spacing[name], own / stage.frames_at_once())
        self.costliest = max(self._stages, key=lambda s: work.get(s.name, 0.0), default=None)

    def admit(self) -> float:
        """Let in what can go, least recently admitted first. Returns when to look again."""
        while self.waiting:
            now = perf_counter()
            inside = [packet for feed in self.feeds for packet in feed.inside()]
            if self.live and (delay := self._delay(self._shared, None, inside, now)) > 0:
                self._drop_stale(now + delay)
                return now + delay
            soonest = math.inf
            for feed in sorted(self.waiting, key=lambda feed: feed.admitted_at):
                delay = self._delay(self._apart, feed, inside, now) if self.live else 0
                if delay <= 0 and feed.let_in(now):
                    self.waiting.discard(feed)
                    self._admitted_at = now
                    break
                soonest = min(soonest, delay if delay > 0 else math.inf)
            else:
                return now + soonest
        return math.inf

    def _drop_stale(self, due: float) -> None:
        """Nothing will replace the last frame of a stream that has ended, so it gets one turn."""
        work = self._work.get(self.costliest.name, math.inf) if self.costliest else math.inf
        for feed in [feed for feed in self.waiting if not feed.is_reading]:
            feed.drop_if_before(min(self._admitted_at, due - work))

    def _delay(
        self, stages: Sequence[Stage], feed: "Feed | None", inside: list[Packet], now: float
    ) -> float:
        """How long a frame had better stay outside, for the sake of these stages."""
        longest = 0.0
        for stage in stages:
            calls, pending = stage.calls, [p for p in inside if stage.name not in p.timings]
            if feed is not None and isinstance(stage, OrderedStage):
                lane = stage.lane_of(feed)
                calls = calls[lane : lane + 1]
                pending = [packet for packet in pending if stage.lane_of(packet.feed) == lane]
            if (delay := self._delay_at(stage, list(calls), len(pending), now)) > longest:
                longest, self.holder = delay, stage.name
        return longest

    def _delay_at(
        self, stage: Stage, calls: list[tuple[float, int] | None], pending: int, now: float
    ) -> float:
        work, size = self._work.get(stage.name, math.inf), stage.step.batch.size
        if stage.step.each:  # its work is a frame's, and all lanes share a frame's items
            ahead = pending - any(calls) / 2
            starts_in = ahead * work / len(calls) if ahead > 0 else 0.0
            return starts_in - self._upstream.get(stage.name, 0.0) - _EARLY
        queued = max(0, pending - sum(call[1] for call in calls if call))
        # A call that is overdue is taken to need as long again.
        free_in = sorted(abs(work - (now - call[0])) if call else 0.0 for call in calls)
        rounds, lane = divmod(queued // size, len(calls))
        starts_in = free_in[lane] + (rounds * work if rounds else 0.0)
        # The first frames of a batch come sooner, to leave time for those of the other streams.
        to_follow = max(0, min(size, len(self.feeds)) - 1 - queued % size)
        lead = self._upstream.get(stage.name, 0.0) + to_follow * self._spacing.get(stage.name, 0.0)
        return starts_in - lead - _EARLY
