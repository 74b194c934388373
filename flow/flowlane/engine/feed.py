"""One stream inside a run: its credits, its frames in flight, and their settling in order."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from flowlane.engine.credits import Credits
from flowlane.engine.packet import Packet, Verdict
from flowlane.engine.stage import OrderedStage
from flowlane.engine.state import State
from flowlane.errors import describe
from flowlane.evidence.ledger import Account, milliseconds
from flowlane.evidence.reports import FrameReport
from flowlane.graph.stream import Stream
from flowlane.values.result import Result


class Feed:
    def __init__(
        self, stream: Stream, options: Mapping[str, Mapping[str, Any]], state: State, is_only: bool
    ) -> None:
        assert stream.name is not None
        self.stream, self.name, self.options, self.is_only = stream, stream.name, options, is_only
        self.account = state.ledger.streams[self.name] = Account()
        self.credits = Credits()
        self.error: BaseException | None = None
        self.is_settled = False  # no more frames, and none in flight
        self.has_ended = False  # and its per-stream nodes are closed
        self._state, self._ledger, self._lock = state, state.ledger, state.ledger.lock
        self._flying: deque[Packet] = deque()
        self._admitted = 0
        self._reading = True
        self._cut_short = False
        self._dropping = False
        self._branches = sum(not stage.outlet.consumers for stage in state.stages) or 1
        self._ordered = [stage for stage in state.stages if isinstance(stage, OrderedStage)]
        self._open_instances = len(self._ordered)

    def start(self) -> None:
        self.account.state, self.account.started = "running", time.perf_counter()
        self._ledger.run.started = self._ledger.run.started or self.account.started
        self.credits.issue(self._state.in_flight(), may_grow=not self._state.has_fixed_credits)

    def enter(self, packet: Packet) -> bool:
        """Count a frame as read. False if the stream was ended without waiting for its reader."""
        with self._lock:
            if not self._reading:
                return False
            self._ledger.enter(self.account)
            packet.position, packet.branches = self._admitted, self._branches
            self._admitted += 1
            self._flying.append(packet)
            if self._dropping:
                self._drop(packet)
        return True

    def decide(self, packet: Packet, verdict: Verdict) -> None:
        """A drop or failure on any branch decides the whole frame, and the first one stands."""
        with self._lock:
            packet.verdict = packet.verdict or verdict

    def end_branch(self, packet: Packet) -> None:
        with self._lock:
            packet.branches -= 1
            self._settle_finished()

    def stop_after(self, last: Packet | None) -> None:
        """Drop the frames behind `last`, or all of them, so the results have no gap."""
        with self._lock:
            self._dropping = True
            for packet in self._flying:
                if last is None or packet.position > last.position:
                    self._drop(packet)

    def end_reading(self, error: BaseException | None = None, *, cut_short: bool = False) -> None:
        with self._lock:
            if self._reading:
                self._reading, self.error = False, error
                self._cut_short |= cut_short
                self._settle_finished()

    def seal(self) -> None:
        """Settle every frame now, wherever it is. A lane that finishes one later is ignored."""
        with self._lock:
            self.stop_after(None)
            for packet in self._flying:
                packet.branches = 0
            self.end_reading(cut_short=True)
            self._settle_finished()

    def instance_closed(self) -> None:
        with self._lock:
            self._open_instances -= 1
            if not self._open_instances:
                self.end()

    def end(self) -> None:
        with self._lock:
            if self.has_ended:
                return
            account = self.account
            account.state = "failed" if self.error else "stopped" if self._cut_short else "finished"
            account.error = describe(self.error) if self.error else None
            fields: dict[str, Any] = {"state": account.state, "frames": account.frames.read}
            fields |= {"reason": account.error} if account.error else {}
            self._ledger.event(
                "stream_end", "error" if self.error else "info", fields, None, self.name
            )
            self.has_ended = True
        self._state.status.nudge()

    def _drop(self, packet: Packet) -> None:
        self._cut_short = True
        if packet.verdict is None:
            unreached = (s.name for s in self._state.stages if s.name not in packet.timings)
            last = next(reversed(packet.timings.copy()), None)
            packet.verdict = Verdict("dropped", next(unreached, last), "stopped")

    def _settle_finished(self) -> None:
        flying = self._flying
        while flying and flying[0].branches <= 0:
            report = self._report(flying.popleft())
            self._ledger.settle(self.account, report)
            self.credits.latest = report.stages
            self._state.publish((report, self))
        if not (self._reading or flying or self.is_settled):
            self.is_settled = True
            self.account.ended = time.perf_counter()
            for stage in self._ordered:
                stage.end_stream(self)
            if not self._ordered:
                self.end()

    def _report(self, packet: Packet) -> FrameReport:
        arrived_ms = milliseconds(packet.arrived - self._ledger.origin)
        latency_ms = milliseconds(time.perf_counter() - packet.arrived)
        head = self.name, packet.frame
        if packet.verdict is not None:
            outcome, node, reason = packet.verdict
            timings = packet.timings.copy()  # a lane may still be working on it
            return FrameReport(*head, outcome, arrived_ms, latency_ms, timings, node, reason)
        outputs = {name: packet.outputs[name] for name in self._state.plan.outputs}
        result = Result(*head, packet.time, outputs, packet.size, packet.kept)
        return FrameReport(*head, "done", arrived_ms, latency_ms, packet.timings, result=result)
