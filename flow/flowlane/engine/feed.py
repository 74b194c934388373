"""One stream inside a run: its frames from being read to settling, in order."""

import time
from collections import deque
from contextlib import suppress
from typing import Any

from flowlane.engine.channel import Channel, Closed, Flag
from flowlane.engine.credits import Credits
from flowlane.engine.link import Link
from flowlane.engine.packet import Packet, Verdict
from flowlane.engine.stage import OrderedStage
from flowlane.engine.state import State
from flowlane.errors import describe
from flowlane.evidence.ledger import Account, milliseconds
from flowlane.evidence.reports import FrameReport
from flowlane.graph.sources import Source
from flowlane.values.result import Result


class Feed:
    is_request = False

    def __init__(
        self, source: Source, state: State, *, is_only: bool, account: Account | None = None
    ) -> None:
        self.source, self.name, self.options = source, source.name, source.options
        self.account = account or state.ledger.open_account(self.name)
        self.file_tag = None if is_only else self.account.file_tag(self.name)
        self.link = Link(self.name, self.account, state.ledger)
        self.credits = Credits()
        self.turns: Channel[None] = Channel()  # a file's, at the gate
        self.unread: deque[Result] = deque()  # a live stream's; see Results
        self.error: BaseException | None = None
        self.is_live = False
        self.is_paced = source.stream.realtime
        self.is_reading = True
        self.is_settled = False  # no more frames, and none in flight
        self.ended = Flag()  # and its per-stream nodes are closed
        self.admitted_at = 0.0
        self.read = 0
        self._state, self._ledger, self._lock = state, state.ledger, state.ledger.lock
        self._gate = state.gate
        self._mailbox: tuple[Packet, Any] | None = None
        self._flying: deque[Packet] = deque()
        self._admitted = 0
        self._cut_short = False
        self._dropping = False
        self._branches = sum(not stage.outlet.consumers for stage in state.stages) or 1
        self._ordered = [stage for stage in state.stages if isinstance(stage, OrderedStage)]
        self._open_instances = len(self._ordered)

    def start(self) -> None:
        stream = self.source.stream
        self.account.fingerprint = self.source.fingerprint()
        with self._lock:
            self._ledger.start(self.account)
            self._gate.feeds.add(self)
        self.credits.issue(self._state.in_flight(), may_grow=not self._state.has_fixed_credits)
        if stream.live or stream.realtime:
            self.go_live()

    def go_live(self) -> None:
        with self._lock:
            if self.is_reading:
                self.is_live = self.account.live = True
                self._gate.live.add(self)
        self._state.status.nudge()

    def stop_reading(self) -> None:
        """A file's frame that is already read still goes in, without waiting for anything."""
        with self._lock:
            self.link.stopped.set()
            self._drop_mail("stopped")
            self._gate.waiting.discard(self)
            self._settle_finished()
        self.credits.close()
        self.turns.close()

    def enter(self, packet: Packet) -> bool:
        """Count a file's frame as read. False if the stream was ended without its reader."""
        with self._lock:
            if not self.is_reading:
                return False
            self.read += 1
            self._ledger.enter(self.account)
            self._launch(packet)
        return True

    def post(self, packet: Packet, item: Any) -> None:
        """Count a live frame as read, and put it in the mailbox, where the newest wins."""
        with self._lock:
            if not self.is_reading or self.link.stopped:
                return
            self.read += 1
            self._ledger.enter(self.account)
            self._drop_mail("superseded")
            self._mailbox = packet, item
            self.ask_the_gate()

    def wait_for_turn(self) -> None:
        """A frame that may not be dropped passes the gate too, while any stream is live."""
        if self._gate.live:
            self.ask_the_gate()
            with suppress(Closed):
                self.turns.get()

    def ask_the_gate(self) -> None:
        with self._lock:
            if self not in self._gate.waiting and not self.link.stopped:
                self._gate.waiting.add(self)
                self._gate.admit()
                if self._gate.waiting:
                    self._state.status.nudge()

    def let_in(self, now: float) -> bool:
        """For the gate. False if the frame has to wait for a credit."""
        if self._mailbox is None:
            if self._flying:
                self._flying[-1].is_inside = True
            self.turns.put(None)
        elif self.credits.try_take():
            (packet, item), self._mailbox = self._mailbox, None
            self._launch(packet)
            packet.is_inside = True
            self._state.entry.send(packet, item, now)
        else:
            return False
        self.admitted_at = now
        return True

    def drop_if_before(self, moment: float) -> None:
        """For the gate: give up on a waiting frame that has been passed over, and is too old."""
        if self._mailbox is not None and self.admitted_at < self._mailbox[0].arrived < moment:
            self._drop_mail("stale")
            self._settle_finished()

    def inside(self) -> list[Packet]:
        """The frames that stages still have to work on."""
        return [p for p in self._flying if p.is_inside and p.branches > 0 and p.verdict is None]

    def release(self) -> None:
        """Take back the credit of a frame that is reported, and whose result is handed on."""
        self.credits.give_back()
        if self._gate.waiting or not self.is_reading:
            self._state.status.nudge()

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
            self._cut_short |= last is not None
            for packet in self._flying:
                if last is None or packet.position > last.position:
                    self._drop(packet)

    def end_reading(self, error: BaseException | None = None, *, cut_short: bool = False) -> None:
        with self._lock:
            if self.is_reading:
                self.is_reading, self.error = False, error
                self._cut_short |= cut_short
                self._settle_finished()
        self._state.status.nudge()

    def seal(self) -> None:
        """Settle every frame now, wherever it is. A lane that finishes one later is ignored."""
        with self._lock:
            self.stop_reading()
            self.stop_after(None)
            for packet in self._flying:
                packet.branches = 0
            self.end_reading(cut_short=True)
            self._settle_finished()

    def instance_closed(self, *, cleanly: bool) -> None:
        with self._lock:
            self._cut_short |= not cleanly
            self._open_instances -= 1
            if not self._open_instances:
                self.end()

    def end(self) -> None:
        with self._lock:
            if self.ended:
                return
            account, is_whole = self.account, not (self._cut_short or self._open_instances)
            account.state = "failed" if self.error else "finished" if is_whole else "stopped"
            account.error = describe(self.error) if self.error else account.error
            fields: dict[str, Any] = {"state": account.state, "frames": account.frames.read}
            more = {"reason": account.error, "fingerprint": account.fingerprint}
            more["params"] = self.source.params_digest()
            fields |= {key: value for key, value in more.items() if value}
            level = "error" if self.error else "info"
            self._ledger.event("stream_end", level, fields, None, self.name)
            self.ended.set()
        self._state.status.nudge()

    def _launch(self, packet: Packet) -> None:
        packet.position, packet.branches = self._admitted, self._branches
        self._admitted += 1
        self._flying.append(packet)
        if self._dropping:
            self._drop(packet)

    def _drop(self, packet: Packet) -> None:
        self._cut_short = True
        if packet.verdict is None:
            packet.verdict = Verdict("dropped", self._next_node(packet), "stopped")

    def _next_node(self, packet: Packet) -> str | None:
        unreached = (s.name for s in self._state.stages if s.name not in packet.timings)
        return next(unreached, next(reversed(packet.timings.copy()), None))

    def _drop_mail(self, reason: str) -> None:
        if self._mailbox is not None:
            (packet, _), self._mailbox = self._mailbox, None
            self._cut_short |= reason == "stopped"
            node = self._gate.holder or next(iter(packet.timings), None)
            packet.verdict = Verdict("dropped", node, reason)
            self._ledger.settle(self.account, report := self._report(packet))
            self._state.publish((report, None))  # it had no credit

    def _settle_finished(self) -> None:
        flying = self._flying
        while flying and flying[0].branches <= 0:
            report = self._report(flying.popleft())
            self._ledger.settle(self.account, report)
            self.credits.latest = report.stages
            if self._gate.live:
                self._gate.learn(report.stages)
            self._state.publish((report, self))
        if not (self.is_reading or flying or self._mailbox or self.is_settled):
            self.is_settled = True
            if not self.is_request:
                self.account.ended = time.perf_counter()
            self._gate.leave(self)
            for stage in self._ordered:
                stage.end_stream(self)
            if not self._ordered:
                self.end()
            if not self.is_request or self._gate.waiting:
                self._state.status.nudge()

    def _report(self, packet: Packet) -> FrameReport:
        now = time.perf_counter()
        arrived_ms = milliseconds(packet.arrived - self._ledger.origin)
        latency_ms = milliseconds(now - packet.arrived)
        head = self.name, packet.frame
        if packet.verdict is not None:
            outcome, node, reason = packet.verdict
            timings = packet.timings.copy()  # a lane may still be working on it
            return FrameReport(*head, outcome, arrived_ms, latency_ms, timings, node, reason)
        outputs = {name: packet.outputs[name] for name in self._state.plan.outputs}
        result = Result(*head, packet.time, outputs, packet.size, packet.kept, packet.utc)
        late = packet.deadline is not None and now > packet.deadline
        return FrameReport(
            *head, "done", arrived_ms, latency_ms, packet.timings, None, None, late, result
        )
