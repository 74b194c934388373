"""`submit`: each request is a stream of one frame, and all of them are counted under one name."""

from collections.abc import Callable
from typing import Any

from flowlane.concurrency.channel import Flag
from flowlane.errors import StreamError
from flowlane.reports.frames import FrameReport
from flowlane.reports.result import Result
from flowlane.stages.packet import Packet, Verdict
from flowlane.streams.lossless import LosslessPolicy
from flowlane.streams.policy import Share
from flowlane.streams.scheduler import Scheduler
from flowlane.streams.stream import OpenStream


class Request(LosslessPolicy):
    """The policy of one submitted frame, whose result goes to its own caller.

    Its per-stream nodes are its own, so no caller's picture can affect another's answer.
    """

    def __init__(
        self,
        data: Any,
        stream: OpenStream,
        scheduler: Scheduler,
        share: Share,
        on_answer: Callable[["Request"], None],
    ) -> None:
        super().__init__(stream, scheduler, share)
        self.data = data
        self.answered = Flag()
        self.is_taken = False  # by a reader, or by whatever settled it first
        self.has_credit = self.has_place = False
        self._on_answer = on_answer
        self._report: FrameReport | None = None
        self._packet: Packet | None = None

    def enter(self, frame: int, arrived: float) -> None:
        """Count it as read, with the scheduler's lock held."""
        self._packet = self.stream.new_packet(frame, None, arrived)
        self.stream.follow(self)
        self.stream.count_read()
        self.stream.launch(self._packet)
        self.stream.end_reading()

    def take(self) -> Packet | None:
        """Return its packet to the first who asks, who then has to send it on or turn it away."""
        with self._scheduler.lock:
            was_taken, self.is_taken = self.is_taken, True
            return None if was_taken else self._packet

    def turn_away(self, packet: Packet, verdict: Verdict) -> None:
        """Settle it without its entering the graph."""
        self.data, packet.branches = None, 0
        packet.decide(verdict)
        self.stream.finish([])

    def cancel(self, reason: str) -> None:
        """Drop it. The nodes that have not begun on it skip it."""
        with self._scheduler.lock:
            if (packet := self._packet) is None or self.stream.is_settled:
                return
            verdict = Verdict("dropped", self.stream.next_node(packet), reason)
            if self.take():
                self.turn_away(packet, verdict)
            else:
                packet.decide(verdict)

    def deliver(self, reports: list[FrameReport]) -> None:
        # It and its stream refer to each other, so only the collector would free the packet.
        (self._report,), self._packet = reports, None
        self._on_answer(self)
        self.answered.set()

    def result(self) -> Result:
        """Return the answer, or raise why there is none."""
        report, error = self._report, self.stream.error
        # The caller's exception leads back here, and the cycle would keep the frame's buffers.
        self._report = self.stream.error = None
        if report is not None and report.result is not None:
            return report.result
        try:
            raise error or StreamError("the run ended before the request was answered")
        finally:
            del error
