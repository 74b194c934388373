"""The readers of a local run: starting them, stopping removed ones, and clearing ended ones."""

import math
import time
from collections.abc import Callable

from flowlane.concurrency.lifecycle import Lifecycle
from flowlane.reports.reporter import Reporter
from flowlane.stages.lanes import abandon
from flowlane.stages.pipeline import Pipeline
from flowlane.streams.places import Places, ProbingPlaces
from flowlane.streams.reader import READER_GRACE, Reader
from flowlane.streams.stream import OpenStream
from flowlane.streams.table import StreamEntry, StreamTable

_FILES_AT_ONCE = 4  # at least


class Readers:
    """Gives the table's streams their readers. Only the run's supervisor calls these methods."""

    def __init__(
        self,
        table: StreamTable,
        pipeline: Pipeline,
        reporter: Reporter,
        lifecycle: Lifecycle,
        threads: int,
        start_reader: Callable[[StreamEntry], Reader],
    ) -> None:
        self._table, self._pipeline, self._reporter = table, pipeline, reporter
        self._lifecycle, self._start_reader = lifecycle, start_reader
        self._readers: dict[StreamEntry, Reader] = {}
        self._removed_at: dict[Reader, float] = {}
        at_once = max(_FILES_AT_ONCE, threads // 2)
        self._files, self._unknown = Places(at_once), ProbingPlaces(at_once)

    @property
    def streams(self) -> list[OpenStream]:
        return [reader.stream for reader in self._readers.values()]

    def update(self) -> float:
        """Start, stop and clear away streams. Return when to do so again at the latest."""
        for entry in self._table.take_removed():
            self._removed_at[reader := self._readers[entry]] = time.perf_counter()
            reader.stop()
        for reader in list(self._readers.values()):
            if reader.stream.is_closed:
                self._end(reader)
                if reader.has_ended:
                    self._clear(reader)
        due = min(map(self._press, list(self._removed_at)), default=math.inf)
        self._start_waiting()
        return min(due, self._unknown.due)

    def _start_waiting(self) -> None:
        table, in_flight, before = self._table, self._pipeline.in_flight, len(self._readers)
        self._unknown.review(has_queue=bool(table.waiting("unknown")))
        while entry := table.take("endless"):
            self._readers[entry] = self._start_reader(entry)
        for kind, places in (("unknown", self._unknown), ("file", self._files)):
            for _ in range(places.free(in_flight)):
                if (entry := table.take(kind)) is None:
                    break
                self._readers[entry] = reader = self._start_reader(entry)
                places.hold(reader)
        if started := len(self._readers) - before:
            reading = sum(stream.is_reading for stream in self.streams[:before])
            self._pipeline.note_demand(streams=reading + started)

    def _press(self, reader: Reader) -> float:
        """Take a removed stream that has not ended a step nearer. Return when the next is due."""
        now, since = time.perf_counter(), self._removed_at[reader]
        if now < since + READER_GRACE:
            return since + READER_GRACE
        if reader.stream.is_reading:
            reader.stream.end_reading(cut_short=True)
        last = since + READER_GRACE + self._lifecycle.grace
        if now < last and not reader.stream.is_closed:
            return last
        abandon(reader.workers, self._reporter)
        reader.stream.seal()
        self._end(reader)
        self._clear(reader)
        return math.inf

    def stop(self) -> None:
        """Stop every reader, and abandon those that do not return soon."""
        readers = list(self._readers.values())
        for reader in readers:
            reader.stop()
        grace = min(READER_GRACE, self._lifecycle.grace)
        self._lifecycle.wait_for(lambda: all(reader.has_ended for reader in readers), grace)
        for reader in readers:
            abandon(reader.workers, self._reporter)
            reader.stream.end_reading(cut_short=True)

    def end_all(self) -> None:
        for reader in list(self._readers.values()):
            self._end(reader)
            self._clear(reader)

    def _end(self, reader: Reader) -> None:
        self._table.end(reader.entry, reader.stream.error, is_whole=reader.stream.is_whole)

    def _clear(self, reader: Reader) -> None:
        for worker in reader.workers:
            worker.join()
        del self._readers[reader.entry]
        self._removed_at.pop(reader, None)
