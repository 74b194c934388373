"""A stream's own thread: it reads frames, numbers and paces them, and sends them on."""

from collections.abc import AsyncIterable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from time import perf_counter
from typing import Any

from flowlane.credentials import leaks
from flowlane.engine.bridge import Bridge
from flowlane.engine.feed import Feed
from flowlane.engine.host import ThreadWorker, Worker
from flowlane.engine.packet import UNTIMED_RATE, Packet
from flowlane.engine.sourcing import SourceTimer, describe_item, opened_source, unpack
from flowlane.engine.state import State
from flowlane.errors import StreamError, describe

READER_GRACE = 0.5  # a blocked read cannot be woken, so it is not worth a long wait
_MOST_UNOBSERVED = 10_000  # reports; past this an observer is stuck, and memory must not grow


class Reader:
    def __init__(self, feed: Feed, state: State) -> None:
        self.feed, self._state = feed, state
        self._account, self._stopped = feed.account, feed.link.stopped
        self._timer, self._read_before = SourceTimer(state), 0
        self._first_frame = self._account.next_frame  # a stream that is added again carries on
        self._time_offset = self._account.time_now()
        self._zero: float | None = None  # when a live stream's time was 0
        self._bridge: Bridge | None = None
        self._source: Iterable[Any] = feed.source.target
        if isinstance(self._source, AsyncIterable):
            self._source = self._bridge = Bridge(self._source, feed.name, state)
        feed.start()
        self.workers: list[Worker] = [
            ThreadWorker(f"reader {feed.name}", self._run, state.status.nudge),
            *([self._bridge.worker] if self._bridge else []),
        ]

    def stop(self) -> None:
        self.feed.stop_reading()
        if self._bridge is not None:
            self._bridge.stop()

    def _run(self) -> None:
        try:
            while self._read_through() and self.feed.source.stream.loop and not self._stopped:
                self._rewind()
        except BaseException as error:
            self.feed.end_reading(StreamError(describe(error)) if leaks(error) else error)
        else:
            self.feed.end_reading(cut_short=bool(self._stopped))
        finally:
            if self._bridge is not None:
                self._bridge.stop()

    def _read_through(self) -> bool:
        """True if the source gave any frame."""
        self._read_before = self.feed.read
        if self.feed.source.error is not None:
            raise self.feed.source.error
        with opened_source(self._state.source, self.feed, self._source) as items:
            while not self._stopped and self._read_one(items):
                pass
        return self.feed.read > self._read_before

    def _rewind(self) -> None:
        """Numbers and times go on, with the next frame one mean step after the last."""
        self._first_frame = self._account.next_frame
        if (last := self._account.last_time) is not None:
            steps = self.feed.read - self._read_before - 1
            step = (last - self._time_offset) / steps if steps else 0
            self._time_offset = last + (step or 1 / UNTIMED_RATE)

    def _read_one(self, items: Iterator[Any]) -> bool:
        feed, start = self.feed, perf_counter()
        try:
            yielded = next(items)
        except StopIteration:
            return False
        now = perf_counter()
        item, packet = self._pack(yielded, now)
        if feed.link.attempts:
            feed.link.restore()
        if feed.is_live:
            self._post(item, packet, now - start)
            return True
        if not feed.enter(packet):
            return False
        feed.credits.take()
        feed.wait_for_turn()
        work, now = now - start, perf_counter()
        packet.arrived = now - work  # a file's latency leaves out its wait to get in
        packet.is_inside = True
        self._timer.note(packet, packet.arrived, work)
        self._state.entry.send(packet, item, now)
        return True

    def _pack(self, yielded: Any, now: float) -> tuple[Any, Packet]:
        account = self._account
        item, seconds, frame = yielded, None, account.next_frame
        if self._state.source is not None:
            item = unpack(yielded)[0]
            if yielded[1] is not None:
                seconds = account.last_time = round(float(yielded[1]) + self._time_offset, 6)
            if len(yielded) == 3:
                frame = self._first_frame + int(yielded[2])
                if frame < account.next_frame:
                    raise ValueError(f"a source's frame numbers must rise, but {frame} did not")
        packet = Packet(self.feed, frame, seconds, now)
        account.next_frame, account.last_frame_at = frame + 1, now
        describe_item(packet, item, keep=self._state.keep_frames)
        return item, packet

    def _post(self, item: Any, packet: Packet, waited: float) -> None:
        feed, now = self.feed, packet.arrived
        if feed.is_paced and packet.time is None:
            packet.time = round((packet.frame - self._first_frame) / UNTIMED_RATE, 6)
            packet.time += self._time_offset
        if self._zero is None:
            self._zero = now - (self._time_offset if packet.time is None else packet.time)
        if packet.time is None:
            packet.time = round(now - self._zero, 6)
        self._account.last_time = packet.time
        self._timer.note(packet, now, waited)
        if feed.is_paced:  # it arrives when it is due, so a reader that stalls cannot hide it
            packet.arrived = self._zero + packet.time
            self._stopped.wait(packet.arrived)
            self._account.last_frame_at = perf_counter()
        packet.utc = datetime.now(UTC) - timedelta(seconds=perf_counter() - packet.arrived)
        if feed.source.stream.max_latency is not None:
            packet.deadline = packet.arrived + float(feed.source.stream.max_latency)
        feed.post(packet, item)
        while self._state.unobserved() > _MOST_UNOBSERVED:
            if self._stopped.wait(perf_counter() + 0.05):
                return
