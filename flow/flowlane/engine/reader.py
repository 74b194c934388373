"""A stream's own thread: it reads a frame, waits for a credit, and sends it into the graph."""

from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import ExitStack
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from flowlane.engine.bridge import Bridge
from flowlane.engine.context import Context
from flowlane.engine.feed import Feed
from flowlane.engine.host import ThreadWorker, Worker
from flowlane.engine.instance import Instance, call_with
from flowlane.engine.packet import Packet
from flowlane.engine.state import State
from flowlane.evidence.ledger import milliseconds
from flowlane.evidence.reports import StageTiming
from flowlane.values.frame import Frame


class Reader:
    def __init__(self, feed: Feed, state: State) -> None:
        self.feed, self._state = feed, state
        self._stopped = False
        self._count = 0
        self._cpu_read = 0.0
        self._bridge: Bridge | None = None
        self._source: Iterable[Any] = feed.stream.source
        if isinstance(self._source, AsyncIterable):
            self._source = self._bridge = Bridge(self._source, feed.name, state)
        feed.start()
        self.workers: list[Worker] = [
            ThreadWorker(f"reader {feed.name}", self._run, state.status.nudge),
            *([self._bridge.worker] if self._bridge else []),
        ]

    def stop(self) -> None:
        """Read no more. A frame that is already read still goes in, without a credit."""
        self._stopped = True
        self.feed.credits.close()
        if self._bridge is not None:
            self._bridge.stop()

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                items = self._open(stack)
                while not self._stopped and self._read_one(items):
                    pass
        except BaseException as error:
            self.feed.end_reading(error)
        else:
            self.feed.end_reading(cut_short=self._stopped)
        finally:
            if self._bridge is not None:
                self._bridge.stop()

    def _open(self, stack: ExitStack) -> Iterator[Any]:
        stage = self._state.source
        if stage is None:
            return iter(self._source)
        info, ctx = stage.step.info, Context(stage, self.feed)
        instance = Instance(info, self.feed.options[stage.name], ctx)
        instance.enter()
        stack.callback(instance.leave)
        made: Iterable[Any] = call_with(instance.call, (self._source,), info.call_context, ctx)
        items = iter(made)
        if hasattr(items, "close"):  # only this thread may close what the source has open
            stack.callback(items.close)
        return items

    def _read_one(self, items: Iterator[Any]) -> bool:
        start = perf_counter()
        try:
            yielded = next(items)
        except StopIteration:
            return False
        work = perf_counter() - start
        item, packet = self._pack(yielded, start)
        if not self.feed.enter(packet):
            return False
        self.feed.credits.take()
        now = perf_counter()
        packet.arrived = now - work  # a file's latency leaves out its wait for a credit
        self._send(item, packet, work, now)
        return True

    def _pack(self, yielded: Any, arrived: float) -> tuple[Any, Packet]:
        item, seconds = yielded, None
        if self._state.source is not None:
            if type(yielded) is not tuple or len(yielded) != 2:
                raise TypeError(f"a source yields (item, time), not {type(yielded).__name__}")
            item, seconds = yielded[0], None if yielded[1] is None else float(yielded[1])
        packet = Packet(self.feed, self._count, seconds, arrived)
        self._count += 1
        if isinstance(item, Frame):
            packet.size = item.width, item.height
        elif isinstance(item, np.ndarray) and item.shape[2:] == (3,):
            packet.size = item.shape[1], item.shape[0]
        if self._state.keep_frames:
            packet.kept = item
        return item, packet

    def _send(self, item: Any, packet: Packet, work: float, now: float) -> None:
        if self._state.source is not None:
            before, self._cpu_read = self._cpu_read, thread_time()
            cpu = min(self._cpu_read - before, work)
            start_ms = milliseconds(packet.arrived - self._state.ledger.origin)
            timing = StageTiming(start_ms, 0.0, milliseconds(work), milliseconds(cpu))
            packet.timings[self._state.source.name] = timing
        self._state.entry.send(packet, item, now)
