"""Logging a run's events on a thread of their own, so that no handler can hold up a frame."""

import time

from flowlane.concurrency.channel import Channel
from flowlane.concurrency.workers import ThreadWorker, Worker
from flowlane.reports.events import Event

_MOST_WAITING = 10_000


class EventLog:
    """A bounded queue of events for the host's log. The evidence has those that it loses."""

    def __init__(self) -> None:
        self._queue: Channel[Event] = Channel()
        self._lost = 0
        self._worker: Worker | None = None

    def put(self, event: Event) -> None:
        if len(self._queue) < _MOST_WAITING:
            self._queue.put(event)
        else:
            self._lost += 1

    def start(self) -> None:
        self._worker = ThreadWorker("log", self._run)

    def _run(self) -> None:
        told = 0
        for event in self._queue:
            event.log()
            if self._lost > told and not self._queue:
                Event("log_overflow", event.at_ms, "warning", {"lost": (told := self._lost)}).log()

    def close(self, seconds: float) -> None:
        """Give the handlers this long for what is left."""
        self._queue.close()
        if self._worker is not None:
            self._worker.ended.wait(time.perf_counter() + seconds)
            self._queue.take_all()
            self._worker.join()
