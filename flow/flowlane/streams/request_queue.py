"""The queue of submitted frames, and the threads that decode them."""

import time
from typing import Any

from flowlane.concurrency.channel import Channel
from flowlane.concurrency.credits import Credits
from flowlane.concurrency.lifecycle import Lifecycle
from flowlane.concurrency.workers import ThreadWorker, Worker
from flowlane.errors import BadInput, Overloaded, StreamError, describe
from flowlane.graph.plan import Plan
from flowlane.graph.sources import check_streams
from flowlane.graph.stream import Stream
from flowlane.memory.pool import TRIM_EVERY, trim_heap
from flowlane.reports.reporter import Reporter
from flowlane.stages.lanes import abandon
from flowlane.stages.packet import Packet, Verdict
from flowlane.stages.pipeline import Pipeline
from flowlane.streams.policy import Share
from flowlane.streams.reader import READER_GRACE
from flowlane.streams.requests import Request
from flowlane.streams.scheduler import Scheduler
from flowlane.streams.sourcing import SourceTimer, checked_yield, first_job, opened_source
from flowlane.streams.stream import OpenStream
from flowlane.streams.table import StreamTable

_LEAST_READERS = 2  # so that one large image holds up no other


class RequestQueue:
    """Takes requests from any thread. Its own threads start with the first of them."""

    def __init__(
        self,
        plan: Plan,
        table: StreamTable,
        pipeline: Pipeline,
        scheduler: Scheduler,
        reporter: Reporter,
        lifecycle: Lifecycle,
        *,
        most: int,
        threads: int,
        keep_frames: bool,
    ) -> None:
        self.places: Channel[None] = Channel([None] * most)  # a caller takes one before it posts
        self.now = scheduler.clock.now
        self.is_open = False
        self._plan, self._table, self._pipeline = plan, table, pipeline
        self._scheduler, self._reporter, self._lifecycle = scheduler, reporter, lifecycle
        self._most, self._keep_frames = most, keep_frames
        self._readers = max(_LEAST_READERS, threads // 2)
        self._queue: Channel[Request] = Channel()
        self._unanswered: set[Request] = set()
        self._share = Share()  # one for them all, or they would crowd the cameras out
        self._credits = Credits(1)  # for those that are decoded, and so take real memory
        self._workers: list[Worker] = []
        self._trim_due = 0.0

    def post(self, data: Any, arrived: float, *, has_place: bool) -> Request:
        """Count a request as read. Without a place, it is turned away at once."""
        scheduler = self._scheduler
        with scheduler.lock:
            if self.places.closed or self._lifecycle.closing:
                raise StreamError("cannot take the request: the run has ended")
            if not self.is_open:
                self._open()
            frame = self._status.next_frame
            about = self._source, self._status, f"{self._source.name}-{frame}"
            stream = OpenStream(
                *about, self._pipeline, scheduler, self._reporter, self._notify, is_request=True
            )
            request = Request(data, stream, scheduler, self._share, self._release)
            request.enter(frame, arrived)
            request.has_place = has_place
            if not has_place and (packet := request.take()):
                request.turn_away(packet, Verdict("dropped", scheduler.holder, "overloaded"))
                raise Overloaded(f"{self._most} requests are waiting or in flight already")
            self._unanswered.add(request)
            self._queue.put(request)
        return request

    def cancel(self, request: Request) -> None:
        """Drop a request whose caller has gone."""
        self._queue.remove(request)
        request.cancel("cancelled")

    def _open(self) -> None:
        name, self._status = self._table.reserve("requests")
        (self._source,) = check_streams([Stream((), name=name)], self._plan)
        self._credits.resize(self._pipeline.in_flight, 1)
        self._pipeline.note_demand(streams=self._readers)
        self._workers = [
            ThreadWorker(f"reader {name}[{index}]", self._read, self._lifecycle.changed.notify)
            for index in range(self._readers)
        ]
        self.is_open = True
        self._lifecycle.changed.notify()

    def _notify(self) -> None:
        if self.places.closed:  # until then, the supervisor waits for no request
            self._lifecycle.changed.notify()

    def _read(self) -> None:
        timer = SourceTimer(self._pipeline.source, self._scheduler.clock)
        while self._read_next(timer):
            if time.monotonic() > self._trim_due:  # images come in all sizes, and leave holes
                self._trim_due = time.monotonic() + TRIM_EVERY
                trim_heap()

    def _read_next(self, timer: SourceTimer) -> bool:
        """Decode the next request and send it into the graph. Return False if none will come."""
        self._credits.take()
        request = next(iter(self._queue), None)
        with self._scheduler.lock:
            if request is None or (packet := request.take()) is None:
                self._credits.give_back()
                return request is not None
            request.has_credit = True
        start, item, verdict = self.now(), None, None
        try:
            item = self._decoded(request)
        except BaseException as error:
            verdict = self._blame(request, packet, error)
        job = first_job(packet, item, keep=self._keep_frames)
        timer.record(job, timer.timed(item, start), start - packet.arrived)
        if verdict is not None:
            request.turn_away(packet, verdict)
            return True
        self._scheduler.join(request)
        if self._scheduler.cameras:
            request.wait_for_admission(packet)
        if not request.stream.is_settled:  # as when the run was stopped meanwhile
            job.ready = self.now()
            request.stream.send([job])
        return True

    def _decoded(self, request: Request) -> Any:
        data, request.data = request.data, None
        if (node := self._pipeline.source) is None:
            return data
        with opened_source(node, request.stream, [data]) as items:
            for yielded in items:
                return checked_yield(yielded)[0]
        raise BadInput(f"the node '{node.name}' made no frame of it")

    def _blame(self, request: Request, packet: Packet, error: BaseException) -> Verdict:
        node, stream = self._pipeline.source, request.stream
        assert node is not None
        if isinstance(error, BadInput | StreamError):
            kind = type(error) if isinstance(error, BadInput) else BadInput
            stream.error = kind(describe(error))
        else:
            stream.error = node.error(error, stream.name, packet.frame)
        return Verdict("failed", node.name, describe(error))

    def _release(self, request: Request) -> None:
        self._unanswered.discard(request)
        if request.has_credit:
            self._credits.give_back()
        if request.has_place:
            self.places.put(None)

    @property
    def streams(self) -> list[OpenStream]:
        return [request.stream for request in self._unanswered.copy()]

    def shut(self) -> None:
        """Take no more. Those already taken are still served."""
        with self._scheduler.lock:
            self.places.close()
            self._queue.close()

    def drop_all(self) -> None:
        """Have the readers and nodes skip what they have not begun on."""
        for request in self._unanswered.copy():
            request.cancel("stopped")

    def end(self, *, is_whole: bool) -> None:
        """End the threads and the stream of requests, once every request has settled."""
        self._credits.close()
        grace = min(READER_GRACE, self._lifecycle.grace)
        self._lifecycle.wait_for(lambda: all(worker.ended for worker in self._workers), grace)
        abandon(self._workers, self._reporter)
        if self.is_open:
            status = self._status
            status.ended, status.state = self.now(), "finished" if is_whole else "stopped"
            fields = {"state": status.state, "frames": status.read}
            self._reporter.event("stream_end", "info", fields, None, self._source.name)
