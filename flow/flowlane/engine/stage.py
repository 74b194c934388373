"""A node inside a run: where its inputs gather, and where its values go."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from msgspec.structs import replace

from flowlane.config.types import takes_absent
from flowlane.credentials import leaks
from flowlane.engine.channel import Channel
from flowlane.engine.packet import Job, Packet, Verdict
from flowlane.errors import DeviceError, FlowlaneError, NodeError, describe
from flowlane.evidence.reports import Event, FrameReport, StageTiming
from flowlane.memory.pool import Heap, Memory, Pool
from flowlane.memory.tensor import Tensor, read_only

if TYPE_CHECKING:
    from flowlane.engine.feed import Feed
    from flowlane.engine.state import State
    from flowlane.graph.step import Step

Message = tuple[FrameReport | Event, "Feed | None"]

_ARRAYS = frozenset({np.ndarray, Tensor})
_CONTAINERS = (dict, list, set, deque)


def _snapshot(value: Any, depth: int = 8) -> Any:
    """A node may return its own state and change it again before the result is read."""
    if not depth:
        return value
    copied = copy.copy(value)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, _CONTAINERS):
                copied[key] = _snapshot(item, depth - 1)
    return copied


def shielded(value: Any) -> Any:
    return read_only(value) if type(value) in _ARRAYS else value


class Outlet:
    """Passes a node's value to its consumers. A frame with nothing to pass travels as None."""

    def __init__(self, output: str | None = None) -> None:
        self.consumers: list[tuple[Stage, int]] = []
        self._output = output

    def send(self, packet: Packet, value: Any, now: float) -> None:
        if self._output is not None:
            packet.outputs[self._output] = (
                _snapshot(value) if isinstance(value, _CONTAINERS) else value
            )
        if not self.consumers:
            packet.feed.end_branch(packet)
            return
        value = shielded(value)
        for stage, slot in self.consumers:
            stage.offer(packet, slot, value, now)


class Stage:
    def __init__(self, step: "Step", state: "State") -> None:
        self.step, self.state, self.name = step, state, step.name
        self.outlet = Outlet(step.name if step.name in state.plan.outputs else None)
        self.shared: dict[str, Any] = {}
        self.preferred_memory: Memory | None = None
        self.wishes: dict[str, Any] = {}
        self.channels: list[Channel[Job]] = [Channel()]
        # One turn per channel, or two lanes would each gather half a batch.
        self.gathering_turns: Channel[None] = Channel([None])
        self._lanes = step.lanes or 1
        self._lanes_fixed = step.lanes is not None or step.info.per_stream or step.info.observer
        self._arity = len(step.spec.inputs) or 1
        self._needed = [i for i in range(self._arity) if not takes_absent(step.info.input_type(i))]
        self._is_simple = self._arity == 1 and not step.info.per_stream
        # Each lane's call in progress: when it began, and for how many frames.
        self.calls: list[tuple[float, int] | None] = [None]
        self._pools: dict[str, Pool] = {}
        self._lock = threading.Lock()

    def lanes(self) -> int:
        return self._lanes

    def prefer_lanes(self, lanes: int) -> None:
        if not self._lanes_fixed:
            self._lanes = max(1, lanes)

    def fix_lanes(self) -> None:
        self._lanes_fixed = True
        self.calls += [None] * (self._lanes - len(self.calls))

    def threads(self) -> int:
        return max(1, self.state.threads // self.lanes())

    def frames_at_once(self) -> int:
        return self._lanes * self.step.batch.size

    def queued(self) -> int:
        return sum(map(len, self.channels))

    def facts(self) -> dict[str, Any]:
        """How it was wired in the end, for the evidence."""
        step, source = self.step, self.state.source
        inputs = step.spec.inputs or ([source.name] if source and source is not self else [])
        return {
            "use": step.spec.to_dict()["use"],
            "kind": step.info.kind,
            "inputs": list(inputs),
            "lanes": self.lanes(),
            "batch": step.batch.size,
            "batch_wait_ms": step.batch.wait * 1000,
        }

    def pool(self, memory: Memory | None) -> Pool:
        if memory is None:
            wishes = (stage.preferred_memory for stage, _ in self.outlet.consumers)
            memory = next(filter(None, wishes), None)
        kind = memory.name if memory else Heap.name
        with self._lock:
            if kind not in self._pools:
                self._pools[kind] = Pool(memory, self.pool_capacity)
            return self._pools[kind]

    def pool_capacity(self) -> int:
        return 2 * self.state.in_flight() * self.state.most_open_streams

    def pools(self) -> dict[str, Pool]:
        """By the node's name, with the kind of memory added for any after its first."""
        found = enumerate(self._pools.copy().items())
        return {f"{self.name}:{kind}" if index else self.name: p for index, (kind, p) in found}

    def offer(self, packet: Packet, slot: int, value: Any, now: float) -> None:
        if self._is_simple and value is not None and packet.verdict is None:
            self.channels[0].put((packet, (value,), now))
            return
        with self._lock:
            inputs = packet.joins.setdefault(self.name, {})
            inputs[slot] = value
            if len(inputs) < self._arity:
                return
            del packet.joins[self.name]
        self._enqueue((packet, tuple([inputs[index] for index in range(self._arity)]), now))

    def _enqueue(self, job: Job) -> None:
        if self._has_work(job):
            self.channels[0].put(job)
        else:  # a marker does not queue behind real work
            self.outlet.send(job[0], None, job[2])

    def _has_work(self, job: Job) -> bool:
        for index in self._needed:
            if job[1][index] is None:
                return False
        return job[0].verdict is None

    def still_wanted(self, job: Job) -> bool:
        """False, after passing it on, for a frame that was decided while it queued."""
        packet = job[0]
        self._drop_if_overdue(packet)
        if packet.verdict is None:
            return True
        self.outlet.send(packet, None, job[2])
        return False

    def _drop_if_overdue(self, packet: Packet) -> None:
        # Checking the age at every stage would throw away work, and might deliver nothing at all.
        is_overdue = packet.deadline is not None and time.perf_counter() > packet.deadline
        if is_overdue and self is self.state.gate.costliest:
            packet.feed.decide(packet, Verdict("dropped", self.name, "max_latency"))

    def finish(self, job: Job, value: Any, timing: StageTiming, now: float) -> None:
        job[0].timings[self.name] = timing
        self.outlet.send(job[0], value, now)

    def fail(self, job: Job, error: BaseException, timing: StageTiming) -> None:
        job[0].timings[self.name] = timing
        self._blame(job[0], error)
        self.outlet.send(job[0], None, time.perf_counter())

    def _blame(self, packet: Packet, error: BaseException) -> None:
        packet.feed.decide(packet, Verdict("failed", self.name, describe(error)))
        is_fatal = isinstance(error, DeviceError)  # a GPU does not recover
        if packet.feed.is_request and packet.feed.error is None:
            packet.feed.error = self.node_error(error, packet.feed, packet.frame)
        if is_fatal or not (self.step.continues or packet.feed.is_request):
            self.state.status.fail(self.node_error(error, packet.feed, packet.frame))
            packet.feed.stop_after(packet)

    def node_error(
        self, error: BaseException, feed: "Feed | None" = None, frame: int | None = None
    ) -> FlowlaneError:
        """What the caller gets. Outside a frame, one of our own errors keeps its type."""
        stream = feed.name if feed else None
        wrapped: FlowlaneError = NodeError(describe(error), self.name, stream, frame)
        if frame is None and isinstance(error, FlowlaneError) and not isinstance(error, NodeError):
            wrapped = type(error)(f"node '{self.name}': {error}")
        wrapped.__cause__ = None if leaks(error) else error
        return wrapped


class OrderedStage(Stage):
    """A per-stream node: each stream stays on one lane, and its frames arrive in order."""

    def __init__(self, step: "Step", state: "State") -> None:
        super().__init__(step, state)
        self.channels = [Channel() for _ in range(self._lanes)]
        self.gathering_turns = Channel([None] * self._lanes)
        self._early: dict[Feed, dict[int, Job]] = {}
        self._next: dict[Feed, int] = {}
        self._lane_of: dict[Feed, int] = {}

    def frames_at_once(self) -> int:
        return self.step.batch.size

    def lane_of(self, feed: "Feed") -> int:
        """The stream's lane, or the one that it would get."""
        if (lane := self._lane_of.get(feed)) is not None:
            return lane
        return min(range(self._lanes), key=list(self._lane_of.values()).count)

    def _enqueue(self, job: Job) -> None:
        feed, markers = job[0].feed, []
        with self._lock:
            if feed.is_settled:
                return
            if feed not in self._lane_of:
                self._lane_of[feed] = self.lane_of(feed)
                self._early[feed], self._next[feed] = {}, 0
            early = self._early[feed]
            early[job[0].position] = job
            while due := early.pop(self._next[feed], None):
                self._next[feed] += 1
                if self._has_work(due):
                    self.channels[self._lane_of[feed]].put(due)
                else:
                    markers.append(due)
        for packet, _, ready in markers:
            self.outlet.send(packet, None, ready)

    def end_stream(self, feed: "Feed") -> None:
        """Have the stream's lane close its instance, and then tell the feed."""
        with self._lock:
            self._early.pop(feed, None)
            self._next.pop(feed, None)
            lane = self._lane_of.pop(feed, 0)
        self.channels[lane].put((Packet(feed, 0, None, 0.0), (), 0.0))


class SourceStage(Stage):
    """The source runs on each stream's own thread, so those are its lanes."""

    def lanes(self) -> int:
        return self.state.most_open_streams


class ObserverStage(Stage):
    """Its jobs carry a message where others carry a packet, and it passes every one of them on."""

    def __init__(self, step: "Step", state: "State", onward: Callable[[Message], None]) -> None:
        super().__init__(step, state)
        self.onward = onward
        self._held: deque[Message] = deque()

    def step_aside(self) -> None:
        """Pass on what the node never got to, should its thread have been abandoned."""
        self.channels[0].take(len(self.channels[0]))
        while self._held:
            self._pass_on()

    def _pass_on(self) -> None:
        try:
            message = self._held.popleft()
        except IndexError:  # it has stepped aside
            return
        self.onward(message)

    def observe(self, message: Message) -> None:
        seen = _narrowed(message[0], self.step.spec.inputs) if self.step.spec.inputs else message[0]
        with self._lock:
            self._held.append(message)
            self.channels[0].put((cast(Packet, message), (seen,), time.perf_counter()))

    def still_wanted(self, job: Job) -> bool:
        return True

    def finish(self, job: Job, value: Any, timing: StageTiming, now: float) -> None:
        self._pass_on()

    def fail(self, job: Job, error: BaseException, timing: StageTiming) -> None:
        message = cast(Message, job[0])
        if not self.step.continues:
            self.state.status.fail(self.node_error(error))
        elif isinstance(message[0], FrameReport):  # an event about an event might never end
            self.state.ledger.event("observer_failed", "warning", {"reason": describe(error)})
        self._pass_on()


def _narrowed(report: FrameReport | Event, outputs: Sequence[str]) -> FrameReport | Event:
    if isinstance(report, Event) or report.result is None:
        return report
    result = copy.copy(report.result)
    result.outputs = {name: result.outputs[name] for name in outputs}
    return replace(report, result=result)
