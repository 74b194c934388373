"""Calling a graph's source node, for a stream or for a request."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import thread_time
from typing import Any

import numpy as np

from flowlane.engine.context import Context
from flowlane.engine.feed import Feed
from flowlane.engine.instance import Instance, call_with
from flowlane.engine.packet import Packet
from flowlane.engine.stage import Stage
from flowlane.engine.state import State
from flowlane.evidence.ledger import milliseconds
from flowlane.evidence.reports import StageTiming
from flowlane.values.frame import Frame


@contextmanager
def opened_source(stage: Stage | None, feed: Feed, source: Any) -> Iterator[Iterator[Any]]:
    if stage is None:
        yield iter(source)
        return
    with ExitStack() as stack:
        info, ctx = stage.step.info, Context(stage, feed)
        instance = Instance(info, feed.options[stage.name], ctx)
        instance.enter()
        stack.push(lambda kind, error, trace: instance.leave(error))
        made: Iterable[Any] = call_with(instance.call, (source,), info.call_context, ctx)
        items = iter(made)
        if hasattr(items, "close"):  # only this thread may close what the source has open
            stack.callback(items.close)
        yield items


def unpack(yielded: Any) -> tuple[Any, ...]:
    if type(yielded) is not tuple or len(yielded) not in (2, 3):
        raise TypeError(f"a source yields (item, time), not {type(yielded).__name__}")
    return yielded


def describe_item(packet: Packet, item: Any, *, keep: bool) -> None:
    if isinstance(item, Frame):
        packet.size = item.width, item.height
    elif isinstance(item, np.ndarray) and item.shape[2:] == (3,):
        packet.size = item.shape[1], item.shape[0]
    if keep:
        packet.kept = item


class SourceTimer:
    """For one reading thread."""

    def __init__(self, state: State) -> None:
        self._state, self._cpu_read = state, 0.0

    def note(self, packet: Packet, start: float, work: float, wait: float = 0.0) -> None:
        if self._state.source is not None:
            before, self._cpu_read = self._cpu_read, thread_time()
            cpu = min(self._cpu_read - before, work)
            if packet.feed.is_live:  # the rest was spent waiting for the camera
                start, work = start - cpu, cpu
            times = map(milliseconds, (start - self._state.ledger.origin, wait, work, cpu))
            start_ms, wait_ms, work_ms, cpu_ms = times
            timing = StageTiming(start_ms, wait_ms, work_ms, cpu_ms)
            packet.timings[self._state.source.name] = timing
