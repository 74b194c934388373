"""Calling a graph's source node, for a stream or for a request."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import thread_time
from typing import Any

import numpy as np

from flowlane.concurrency.clock import milliseconds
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


class SourceTimer:
    """Records the source node's times for the frames that one thread reads."""

    def __init__(self, node: Node | None) -> None:
        self.cost = FrameCost()
        self._node, self._cpu_read = node, 0.0

    def record(self, job: Job, start: float, work: float, wait: float = 0.0) -> None:
        if (node := self._node) is None:
            self.cost.add(work, 0.0, 1)
            return
        before, self._cpu_read = self._cpu_read, thread_time()
        cpu = min(self._cpu_read - before, work)
        self.cost.add(work, cpu, 1)
        if job.packet.stream.is_live:  # the rest was spent waiting for the camera
            start, work = start - cpu, cpu
        start_ms = milliseconds(start - node.environment.reporter.origin)
        timing = StageTiming(
            start_ms, wait and milliseconds(wait), milliseconds(work), milliseconds(cpu)
        )
        job.record(node.name, job.value, timing)
