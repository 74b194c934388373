"""`submit`: each request is a stream of one frame, and all of them share one page in the books."""

from functools import partial
from time import perf_counter
from typing import Any

from flowlane.engine.channel import Channel, Flag
from flowlane.engine.credits import Credits
from flowlane.engine.feed import Feed
from flowlane.engine.host import ThreadWorker, Worker
from flowlane.engine.packet import Packet, Verdict
from flowlane.engine.reader import READER_GRACE
from flowlane.engine.sourcing import SourceTimer, describe_item, opened_source, unpack
from flowlane.engine.state import State
from flowlane.errors import BadInput, FlowlaneError, Overloaded, StreamError, describe
from flowlane.evidence.ledger import Account
from flowlane.evidence.reports import FrameReport
from flowlane.graph.sources import Source, check_streams, free_name
from flowlane.graph.stream import Stream
from flowlane.memory.pool import TRIM_EVERY, trim_heap
from flowlane.values.result import Result

_LEAST_READERS = 2  # so that one large image holds up no other


class Request(Feed):
    """Its per-stream nodes are its own, so no caller's picture can affect another's answer."""

    is_request = True

    def __init__(self, desk: "Desk", data: Any, arrived: float) -> None:
        self._desk, self.data = desk, data
        super().__init__(desk.source, desk.state, is_only=False, account=desk.account)
        self.packet = Packet(self, self.account.next_frame, None, arrived)
        self.account.next_frame, self.account.last_frame_at = self.packet.frame + 1, arrived
        self.file_tag = f"{self.name}-{self.packet.frame}"
        self.answered = Flag()
        self.is_taken = False  # by a reader, or by whatever settled it first
        self.has_credit = self.has_place = False
        self._report_given: FrameReport | None = None
        self.enter(self.packet)
        self.is_reading = False

    @property
    def admitted_at(self) -> float:
        """One turn at the gate for all requests, or they would crowd the cameras out."""
        return self._desk.admitted_at

    @admitted_at.setter
    def admitted_at(self, moment: float) -> None:
        self._desk.admitted_at = max(moment, self._desk.admitted_at)

    def turn_away(self, verdict: Verdict) -> None:
        """Settle it without its entering the graph."""
        with self._lock:
            self.is_taken, self.data = True, None
            self.packet.verdict = self.packet.verdict or verdict
            self.packet.branches = 0
            self._settle_finished()

    def cancel(self) -> None:
        """Its caller has gone. The nodes that have not begun on it skip it."""
        with self._lock:
            verdict = Verdict("dropped", self._next_node(self.packet), "cancelled")
            if not self.is_taken:
                self._desk.queue.remove(self)
                self.turn_away(verdict)
            elif not self.is_settled:
                self.decide(self.packet, verdict)

    def answer(self, report: FrameReport) -> None:
        self._report_given = report
        self._desk.release(self)
        self.answered.set()

    def result(self) -> Result:
        report, error = self._report_given, self.error
        # The caller's exception leads back here, and the cycle would keep the frame's buffers.
        self._report_given = self.error = None
        if report is not None and report.result is not None:
            return report.result
        try:
            raise error or StreamError("the run ended before the request was answered")
        finally:
            del error

    def end(self) -> None:
        self.ended.set()
        # It and its packet refer to each other, so only the collector would free these.
        self.packet.outputs, self.packet.kept = {}, None


class Desk:
    """Takes requests from any thread, and reads them on threads that begin with the first."""

    def __init__(self, state: State, most: int) -> None:
        self.state, self._lock, self._most = state, state.ledger.lock, most
        self.places: Channel[None] = Channel([None] * most)
        self.queue: Channel[Request] = Channel()
        self.workers: list[Worker] = []
        self.admitted_at = self._trim_due = 0.0
        self.name: str | None = None
        self.refusal: str | None = None  # why this kind of run takes none
        self._credits = Credits()  # for those that are decoded, and so take real memory
        self._unanswered: set[Request] = set()

    def post(self, data: Any, arrived: float, *, has_place: bool) -> Request:
        """Count a request as read. Without a place, it is turned away at once."""
        with self._lock:
            if self.places.closed or self.state.status.closing:
                raise StreamError("cannot take the request: the run has ended")
            if self.name is None:
                self._open()
            request = Request(self, data, arrived)
            request.has_place = has_place
            if not has_place:
                request.turn_away(Verdict("dropped", self.state.gate.holder, "overloaded"))
                raise Overloaded(f"{self._most} requests are waiting or in flight already")
            self._unanswered.add(request)
            self.queue.put(request)
        return request

    def _open(self) -> None:
        state, ledger = self.state, self.state.ledger
        name = free_name("requests", ledger.streams)
        self.source: Source = check_streams([Stream((), name=name)], state.plan)[0]
        self.name = name
        self.account: Account = ledger.open_account(name)
        ledger.start(self.account)
        self._credits.issue(state.in_flight(), may_grow=False)
        readers = max(_LEAST_READERS, state.threads // 2)
        state.most_open_streams = max(state.most_open_streams, readers)
        reader = partial(ThreadWorker, work=self._read, on_end=state.status.nudge)
        self.workers = [reader(f"reader {name}[{index}]") for index in range(readers)]

    def _read(self) -> None:
        timer = SourceTimer(self.state)
        while self._read_next(timer):
            if perf_counter() > self._trim_due:  # images come in all sizes, and leave holes
                self._trim_due = perf_counter() + TRIM_EVERY
                trim_heap()

    def _read_next(self, timer: SourceTimer) -> bool:
        self._credits.take()
        request = next(iter(self.queue), None)
        with self._lock:
            if request is None or request.is_taken:
                self._credits.give_back()
                return request is not None
            request.is_taken = request.has_credit = True
        packet, source, start = request.packet, self.state.source, perf_counter()
        try:
            item = self._item_of(request)
        except BaseException as error:
            assert source is not None
            timer.note(packet, start, perf_counter() - start, start - packet.arrived)
            is_input = isinstance(error, BadInput | StreamError)
            kind = type(error) if isinstance(error, BadInput) else BadInput
            request.error = kind(describe(error)) if is_input else self._blame(error, request)
            request.turn_away(Verdict("failed", source.name, describe(error)))
            return True
        timer.note(packet, start, perf_counter() - start, start - packet.arrived)
        describe_item(packet, item, keep=self.state.keep_frames)
        with self._lock:
            if request.is_settled:  # the run was stopped meanwhile
                return True
            self.state.gate.feeds.add(request)
        request.wait_for_turn()
        packet.is_inside = True
        if not request.is_settled:
            self.state.entry.send(packet, item, perf_counter())
        return True

    def _item_of(self, request: Request) -> Any:
        data, request.data = request.data, None
        if self.state.source is None:
            return data
        with opened_source(self.state.source, request, [data]) as items:
            for yielded in items:
                return unpack(yielded)[0]
        raise BadInput(f"the node '{self.state.source.name}' made no frame of it")

    def _blame(self, error: BaseException, request: Request) -> FlowlaneError:
        assert self.state.source is not None
        return self.state.source.node_error(error, request, request.packet.frame)

    def release(self, request: Request) -> None:
        with self._lock:
            self._unanswered.discard(request)
        if request.has_credit:
            self._credits.give_back()
        if request.has_place:
            self.places.put(None)
        if self.places.closed:
            self.state.status.nudge()

    @property
    def requests(self) -> list[Request]:
        with self._lock:
            return list(self._unanswered)

    def shut(self) -> None:
        """Take no more. Those already taken are still served."""
        with self._lock:
            self.places.close()
            self.queue.close()

    def drop_all(self) -> None:
        """Have the readers and nodes skip what they have not begun on."""
        for request in self.requests:
            with self._lock:
                request.stop_after(None)
                if not request.is_taken:
                    request.seal()
                    request.is_taken = True

    def end(self, *, is_whole: bool) -> None:
        """Once every request has settled."""
        self._credits.close()
        grace = min(READER_GRACE, self.state.grace)
        self.state.status.until(lambda: all(worker.ended for worker in self.workers), grace)
        self.state.abandon(self.workers)
        if self.name is not None:
            with self._lock:
                self.account.ended = perf_counter()
                self.account.state = "finished" if is_whole else "stopped"
                fields = {"state": self.account.state, "frames": self.account.frames.read}
                self.state.ledger.event("stream_end", "info", fields, None, self.name)
