"""Just-in-time admission. While a camera is up, every frame asks here before it enters the graph.

A frame that waits in a queue grows old; one that waits outside is replaced by a newer one. So a
frame is admitted only when no segment would make it wait, going by each segment's recent work.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flowlane.concurrency.channel import Signal
from flowlane.concurrency.clock import Clock
from flowlane.concurrency.workers import ThreadWorker, Worker
from flowlane.stages.chunks import Turns
from flowlane.stages.each import EachSegment
from flowlane.stages.ordered import OrderedSegment
from flowlane.stages.packet import Packet, StreamHandle
from flowlane.stages.segment import Segment
from flowlane.streams.policy import Policy

_EARLY = 0.002  # frames come this much too soon, so that no lane idles through a hand-over


class _Approach(NamedTuple):
    """How frames get to a segment, in seconds."""

    travel: float  # from admission
    spacing: float  # between one and the next, at least


class Scheduler:
    """Chooses whose frame enters next, and when. Its lock also guards the frames in flight."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.lock = threading.RLock()
        self.cameras: set[Policy] = set()  # that are up
        self.reading_turns = Turns()
        self.holder: str | None = None  # the node that last made a frame wait
        self._policies: set[Policy] = set()
        self._waiting: set[Policy] = set()
        self._segments: Sequence[Segment] = ()
        self._admitted_at, self._due = 0.0, math.inf
        self._changed, self._is_running = Signal(clock), True
        self._worker: Worker | None = None

    def start(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self.holder = segments[0].first.name if segments else None
        # A per-stream segment with several lanes holds up only the streams on its busy lane.
        self._apart = [s for s in segments if isinstance(s, OrderedSegment) and len(s.chunks) > 1]
        self._shared = [segment for segment in segments if segment not in self._apart]
        self._worker = ThreadWorker("scheduler", self._run)

    def stop(self) -> None:
        self._is_running = False
        self._changed.notify()
        if self._worker is not None:
            self._worker.ended.wait()
            self._worker.join()

    def wake(self) -> None:
        """Look at the waiting frames again, since a lane or a credit has come free."""
        if self._waiting:
            self._changed.notify()

    def streams(self) -> int:
        """Return how many streams are sending frames."""
        return len(self._policies)

    def join(self, policy: Policy) -> None:
        with self.lock:
            if not policy.stream.is_settled:
                self._policies.add(policy)

    def leave(self, policy: Policy) -> None:
        with self.lock:
            for group in (self._policies, self.cameras, self._waiting):
                group.discard(policy)
        self.wake()

    def note_down(self, camera: Policy) -> None:
        """Stop holding frames back for the sake of a camera that sends none."""
        with self.lock:
            self.cameras.discard(camera)
        self.wake()

    def ask(self, policy: Policy) -> None:
        """Have `policy.admit` called as soon as it is that stream's turn, which may be now."""
        with self.lock:
            if policy not in self._waiting:
                self._waiting.add(policy)
                if self._admit() < self._due:
                    self._changed.notify()

    def withdraw(self, policy: Policy) -> None:
        with self.lock:
            self._waiting.discard(policy)

    def _run(self) -> None:
        while self._is_running:
            with self.lock:
                self._due = self._admit()
            self._changed.wait(self._due)

    def _admit(self) -> float:
        """Admit what can go, the least recently admitted first. Return when to look again."""
        while self._waiting:
            now, approaches = self.clock.now(), self._approaches()
            inside = [packet for policy in self._policies for packet in policy.inside()]
            if (delay := self._delay(self._shared, approaches, None, inside, now)) > 0:
                self._drop_stale(now + delay)
                return now + delay
            soonest = math.inf
            for policy in sorted(self._waiting, key=lambda policy: policy.share.admitted_at):
                delay = self._delay(self._apart, approaches, policy.stream, inside, now)
                if delay <= 0 and policy.admit(now):
                    self._waiting.discard(policy)
                    self._admitted_at = policy.share.admitted_at = now
                    break
                soonest = min(soonest, delay if delay > 0 else math.inf)
            else:
                return now + soonest
        return math.inf

    def _drop_stale(self, due: float) -> None:
        """Give the last frame of an ended stream one turn, since nothing will replace it."""
        longest = max((segment.work() for segment in self._segments), default=math.inf)
        for policy in list(self._waiting):
            policy.drop_stale(min(self._admitted_at, due - longest))

    def _approaches(self) -> dict[Segment, _Approach]:
        approaches: dict[Segment, _Approach] = {}
        exits: dict[str, tuple[float, float]] = {}
        for segment in self._segments:
            inputs = segment.first.node.step.spec.inputs
            before = [exits[name] for name in inputs if name in exits] or [(0.0, 0.0)]
            travel, spacing = map(max, zip(*before, strict=True))
            approaches[segment] = _Approach(travel, spacing)
            work = segment.work() if segment.is_measured else 0.0
            exits[segment.name] = travel + work, max(spacing, work / segment.frames_at_once())
        return approaches

    def _delay(
        self,
        segments: Sequence[Segment],
        approaches: Mapping[Segment, _Approach],
        stream: StreamHandle | None,
        inside: list[Packet],
        now: float,
    ) -> float:
        """Return how long a frame had better stay outside, for the sake of these segments."""
        longest = 0.0
        for segment in segments if self.cameras else ():
            chunks = list(segment.chunks)
            pending = [packet for packet in inside if segment.name not in packet.timings]
            if stream is not None and isinstance(segment, OrderedSegment):
                chunks = [chunks[lane := segment.lane_of(stream)]]
                pending = [packet for packet in pending if segment.lane_of(packet.stream) == lane]
            delay = self._delay_at(segment, approaches[segment], chunks, len(pending), now)
            if delay > longest:
                costs = segment.costs()
                longest, self.holder = delay, max(costs, key=costs.__getitem__)
        return longest

    def _delay_at(
        self,
        segment: Segment,
        approach: _Approach,
        chunks: list[tuple[float, int] | None],
        pending: int,
        now: float,
    ) -> float:
        work, size = segment.work(), segment.batch.size
        if isinstance(segment, EachSegment):  # all of its lanes share each frame's items
            ahead = pending - any(chunks) / 2
            starts_in = ahead * work / len(chunks) if ahead > 0 else 0.0
            return starts_in - approach.travel - _EARLY
        queued = max(0, pending - sum(chunk[1] for chunk in chunks if chunk))
        # A chunk that is overdue is taken to need as long again.
        free_in = sorted(
            abs(work * math.ceil(chunk[1] / size) - (now - chunk[0])) if chunk else 0.0
            for chunk in chunks
        )
        rounds, lane = divmod(queued // size, len(chunks))
        starts_in = free_in[lane] + (rounds * work if rounds else 0.0)
        # The first frames of a batch come sooner, to leave time for those of the other streams.
        to_follow = max(0, min(size, len(self._policies)) - 1 - queued % size)
        return starts_in - approach.travel - to_follow * approach.spacing - _EARLY
