"""The run's streams, from waiting to ended. Other threads call only `add` and `remove`."""

import math
import os
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Protocol

from flowlane.config.text import unknown
from flowlane.engine.channel import Flag
from flowlane.engine.feed import Feed
from flowlane.engine.host import Worker
from flowlane.engine.reader import READER_GRACE, Reader
from flowlane.engine.requests import Desk
from flowlane.engine.state import State
from flowlane.errors import GraphError, StreamError, describe
from flowlane.graph.sources import Source, check_one
from flowlane.graph.stream import Stream
from flowlane.memory.pool import TRIM_EVERY, trim_heap

_FAILURES_SHOWN = 5
_FILES_AT_ONCE = 4  # at least


class Streams(Protocol):
    """What a run's caller, its opening and its closing need of whoever keeps its streams."""

    def enrol(self, finished: set[str]) -> None: ...
    def add(self, given: Any) -> str: ...
    def remove(self, name: str) -> Flag: ...
    def end_all(self) -> None: ...
    def failure(self) -> StreamError | None: ...


class Roster:
    def __init__(self, sources: Sequence[Source], state: State, desk: Desk) -> None:
        self._state, self._lock, self._desk = state, state.ledger.lock, desk
        self._sources = sources
        self.is_finite = bool(sources)
        self.due = math.inf  # when `tend` next has something to do by the clock
        self._open: dict[str, Feed] = {}  # until they have ended
        self._urgent: deque[Feed] = deque()
        self._queued: deque[Feed] = deque()
        self._readers: dict[Feed, Reader] = {}
        self._holding: set[Feed] = set()  # files that are being read, or have frames unreleased
        self._leaving: dict[Feed, float] = {}
        self._count = len(sources)
        self._failures: dict[str, BaseException] = {}
        self._is_shut = False
        self._openings: dict[str, int] = {}
        self._trim_due = 0.0

    def enrol(self, finished: set[str]) -> None:
        """Line up the streams that the run began with, less those of an earlier run."""
        is_only = len(self._sources) == 1 and not self._sources[0].is_one_of_many
        with self._lock:
            # What is not a file may be a camera, which should not wait behind thousands of them.
            for source in sorted(self._sources, key=is_file):
                if source.name not in finished:
                    self._enrol(Feed(source, self._state, is_only=is_only))

    def _enrol(self, feed: Feed) -> None:
        stream = feed.source.stream
        self._open[feed.name] = feed
        can_wait = stream.is_location and not (stream.live or stream.realtime or stream.loop)
        (self._queued if can_wait else self._urgent).append(feed)

    def add(self, given: Any) -> str:
        stream = given if isinstance(given, Stream) else Stream(given)
        return self.add_checked(check_one(stream, self._count, self._open, self._state.plan)).name

    def add_checked(self, source: Source) -> Feed:
        with self._lock:
            if source.name == self._desk.name:
                raise GraphError(f"the name '{source.name}' is taken by what is submitted")
            if self._is_shut or self._state.status.closing:
                raise StreamError(f"cannot add the stream '{source.name}': the run has ended")
            if source.name in self._open and not self._open[source.name].ended:
                raise GraphError(f"the run already has a stream named '{source.name}'")
            self._count += 1
            feed = Feed(source, self._state, is_only=False)
            self._enrol(feed)
            if self._queued and self._queued[-1] is feed and not is_file(source):
                self._queued.rotate()
            self._state.ledger.note_added(feed.name, self._open)
        self._state.status.nudge()
        return feed

    def remove(self, name: str) -> Flag:
        """Returns what is set once the stream has ended."""
        with self._lock:
            feed = self._open.get(name)
            if feed is not None:
                self._leaving.setdefault(feed, perf_counter())
            elif name not in self._state.ledger.streams:
                raise GraphError(unknown("stream", name, self._open))
        self._state.status.nudge()
        if feed is not None:
            return feed.ended
        (already := Flag()).set()
        return already

    @property
    def feeds(self) -> list[Feed]:
        """Those that were started and have not been cleared away."""
        return list(self._readers)

    @property
    def workers(self) -> list[Worker]:
        return [worker for reader in self._readers.values() for worker in reader.workers]

    def tend(self) -> bool:
        """Start, stop and clear away streams. True once a finite run has none left."""
        had_readers = bool(self._readers)
        with self._lock:
            self.due = min(map(self._see_off, list(self._leaving)), default=math.inf)
        for feed, reader in list(self._readers.items()):
            if feed.ended and all(worker.ended for worker in reader.workers):
                self._clear(feed)
        with self._lock:
            starting = self._take_startable()
        for feed in starting:
            self._readers[feed] = Reader(feed, self._state)
        if had_readers and not (self._open or self.is_finite or self._desk.name):
            self._state.shed_memory()
        self._trim_after_changes()
        with self._lock:
            self._is_shut = self.is_finite and not (self._open or self._readers)
        return self._is_shut

    def _trim_after_changes(self) -> None:
        """Each decoder that closes leaves holes in the heap, which would add up over weeks."""
        if perf_counter() > self._trim_due:
            openings = {feed.name: feed.account.reconnects for feed in self._readers}
            if not self._openings.items() <= openings.items():
                trim_heap()
            self._openings, self._trim_due = openings, perf_counter() + TRIM_EVERY

    def _take_startable(self) -> list[Feed]:
        state = self._state
        starting = [self._urgent.popleft() for _ in range(len(self._urgent))]
        self._holding = {
            f for f in self._holding if not f.is_live and (f.is_reading or f.credits.in_use() > 0)
        }
        free = max(_FILES_AT_ONCE, state.threads // 2) - sum(map(_takes_a_slot, self._holding))
        # Short files end before their credits run out, so what they leave in flight counts too.
        if self._queued and free > 0:
            left = sum(feed.credits.in_use() for feed in self._holding if not feed.is_reading)
            for _ in range(min(free, len(self._queued), max(0, state.in_flight() - left))):
                starting.append(self._queued.popleft())
                self._holding.add(starting[-1])
        if starting:
            reading = len(starting) + sum(feed.is_reading for feed in self._readers)
            state.most_open_streams = max(state.most_open_streams, reading)
        return starting

    def _see_off(self, feed: Feed) -> float:
        """Take a removed stream a step towards its end. Returns when the next step is due."""
        reader, since, now = self._readers.get(feed), self._leaving[feed], perf_counter()
        if reader is None:
            for queue in (self._urgent, self._queued):
                if feed in queue:
                    queue.remove(feed)
        elif now < since + READER_GRACE:
            reader.stop()
            return since + READER_GRACE
        else:
            reader.stop()
            feed.end_reading(cut_short=True)
            if not feed.ended and now < (last := since + READER_GRACE + self._state.grace):
                return last
            self._state.abandon(reader.workers)
        feed.seal()
        feed.end()
        self._clear(feed)
        return math.inf

    def stop_reading(self) -> None:
        with self._lock:
            self._is_shut = True
        for reader in self._readers.values():
            reader.stop()

    def end_all(self) -> None:
        for feed in (*self._urgent, *self._queued):
            feed.seal()
        for feed in (*self._readers, *self._urgent, *self._queued):
            feed.end()
            self._clear(feed)

    def _clear(self, feed: Feed) -> None:
        reader = self._readers.pop(feed, None)
        for worker in reader.workers if reader else ():
            worker.join()
        with self._lock:
            self._leaving.pop(feed, None)
            if self._open.get(feed.name) is feed:
                del self._open[feed.name]
        if feed.error is not None and self.is_finite:
            # Only the first keeps its traceback, and with it whatever the source had open.
            is_first = not self._failures
            self._failures[feed.name] = (
                feed.error if is_first else StreamError(describe(feed.error))
            )

    def failure(self) -> StreamError | None:
        return stream_error(self._failures) if self._failures else None


def _takes_a_slot(feed: Feed) -> bool:
    return feed.is_reading and feed.account.state != "reconnecting"


def is_file(source: Source) -> bool:
    return source.stream.is_location and os.path.isfile(source.target)


def stream_error(failures: dict[str, BaseException]) -> StreamError:
    reasons = {name: describe(error) for name, error in failures.items()}
    lines = [f"stream '{name}' failed: {reason}" for name, reason in reasons.items()]
    if len(lines) > _FAILURES_SHOWN:
        lines[_FAILURES_SHOWN:] = [f"and {len(lines) - _FAILURES_SHOWN} more streams failed"]
    error = StreamError("\n".join(lines), reasons)
    error.__cause__ = next(iter(failures.values()))
    return error
