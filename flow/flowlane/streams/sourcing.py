"""Calling a graph's source node, for a stream or for a request."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import thread_time
from typing import Any

import numpy as np
from msgspec import Struct

from flowlane.concurrency.clock import Clock, milliseconds
from flowlane.reports.frames import StageTiming
from flowlane.stages.chunks import FrameCost
from flowlane.stages.context import Context
from flowlane.stages.instance import Instance, call_with
from flowlane.stages.node import Node
from flowlane.stages.packet import Job, Packet, StreamHandle
from flowlane.values.frame import Frame


@contextmanager
def opened_source(node: Node | None, stream: StreamHandle, source: Any) -> Iterator[Iterator[Any]]:
    """Yield what the source node makes of `source`, or without such a node, its own items."""
    if node is None:
        yield iter(source)
        return
    with ExitStack() as stack:
        instance = Instance(node, stream)
        instance.enter()
        stack.push(lambda kind, error, trace: instance.leave(error))
        slot, ctx = node.step.info.call_context, Context(node, stream)
        made: Iterable[Any] = call_with(instance.call, (source,), slot, ctx)
        items = iter(made)
        if hasattr(items, "close"):  # only this thread may close what the source has open
            stack.callback(items.close)
        yield items


def checked_yield(yielded: Any) -> tuple[Any, ...]:
    if type(yielded) is not tuple or len(yielded) not in (2, 3):
        raise TypeError(f"a source yields (item, time), not {type(yielded).__name__}")
    return yielded


def first_job(packet: Packet, item: Any, *, keep: bool) -> Job:
    """Note an item's size in its packet, and return the job that carries it into the graph."""
    if isinstance(item, Frame):
        packet.size = item.width, item.height
    elif isinstance(item, np.ndarray) and item.shape[2:] == (3,):
        packet.size = item.shape[1], item.shape[0]
    if keep:
        packet.kept = item
    return Job(packet, (), packet.arrived, item)


class Read(Struct):
    """What a source yielded, and the times that it took."""

    yielded: Any
    start: float
    seconds: float
    cpu_seconds: float


class SourceTimer:
    """Times the source node for the frames that one thread reads."""

    def __init__(self, node: Node | None, clock: Clock) -> None:
        self.cost = FrameCost()
        self._node, self._now, self._cpu_read = node, clock.now, 0.0

    def timed(self, yielded: Any, start: float) -> Read:
        """Note that the source has just yielded this, having been asked at `start`."""
        seconds, before = self._now() - start, self._cpu_read
        if self._node is not None:
            self._cpu_read = thread_time()
        return Read(yielded, start, seconds, min(self._cpu_read - before, seconds))

    def record(self, job: Job, read: Read, wait: float = 0.0) -> None:
        """Put a read's times on its frame's record."""
        start, work, cpu = read.start, read.seconds, read.cpu_seconds
        self.cost.add(work, cpu, 1)
        if (node := self._node) is None:
            return
        if job.packet.stream.is_live:  # the rest was spent waiting for the camera
            start, work = start + work - cpu, cpu
        start_ms = milliseconds(start - node.environment.reporter.origin)
        timing = StageTiming(
            start_ms, wait and milliseconds(wait), milliseconds(work), milliseconds(cpu)
        )
        job.record(node.name, job.value, timing)
