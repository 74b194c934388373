"""A node with `each: true`: it is called for every item of a list, and gives a list as long."""

from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from flowlane.engine.packet import Job, Packet
from flowlane.engine.stage import Stage, shielded
from flowlane.evidence.ledger import milliseconds
from flowlane.evidence.reports import StageTiming

if TYPE_CHECKING:
    from flowlane.engine.state import State
    from flowlane.graph.step import Step


class _Gathering:
    """One frame's items, until the last of them is back."""

    def __init__(self, count: int) -> None:
        self.values: list[Any] = [None] * count
        self.timings: list[StageTiming] = []
        self.awaited = 0

    def timing(self) -> StageTiming:
        """The frame's own share of the calls, which it may have shared with other frames."""
        first, timings = min(self.timings, key=lambda timing: timing.start_ms), self.timings
        work = round(sum(timing.work_ms / timing.batch for timing in timings), 3)
        cpu = round(sum((timing.cpu_ms or 0) / timing.batch for timing in timings), 3)
        batch = round(len(timings) / sum(1 / timing.batch for timing in timings))
        own_cpu = None if first.cpu_ms is None else cpu
        times = first.start_ms, first.wait_ms, work, own_cpu
        return StageTiming(*times, first.lane, batch, len(timings))


ItemJob = tuple[Packet, tuple[Any, ...], float, _Gathering, int]


class EachStage(Stage):
    """Items queue as jobs of their own, so lanes share them out and batches mix frames."""

    def __init__(self, step: "Step", state: "State") -> None:
        super().__init__(step, state)
        self._is_simple = False
        self._most_items = 1

    def pool_capacity(self) -> int:
        return self._most_items * super().pool_capacity()

    def _enqueue(self, job: Job) -> None:
        packet, inputs, ready = job
        if not self._has_work(job):
            self.outlet.send(packet, None, ready)
            return
        lengths = {len(value) for value in inputs if isinstance(value, list)}
        if len(lengths) != 1:
            got = ", ".join(type(value).__name__ for value in inputs)
            problem = (
                f"lists of one length, not {sorted(lengths)}" if lengths else f"a list, not {got}"
            )
            timing = StageTiming(milliseconds(ready - self.state.ledger.origin), 0.0, 0.0)
            super().fail(job, TypeError(f"`each` needs {problem}"), timing)
            return
        gathering = _Gathering(lengths.pop())
        jobs = [
            cast(Job, (packet, _items_at(index, inputs), ready, gathering, index))
            for index in range(len(gathering.values))
        ]
        jobs = [job for job in jobs if all(job[1][slot] is not None for slot in self._needed)]
        gathering.awaited, self._most_items = len(jobs), max(self._most_items, len(jobs))
        if not jobs:
            self.outlet.send(packet, gathering.values, ready)
        self.channels[0].put_all(jobs)

    def still_wanted(self, job: Job) -> bool:
        packet, _, _, gathering, _ = cast(ItemJob, job)
        if not gathering.timings:
            self._drop_if_overdue(packet)
        if packet.verdict is None:
            return True
        self._bring_back(job, None, None)
        return False

    def finish(self, job: Job, value: Any, timing: StageTiming, now: float) -> None:
        self._bring_back(job, value, timing)

    def fail(self, job: Job, error: BaseException, timing: StageTiming) -> None:
        self._blame(job[0], error)
        self._bring_back(job, None, timing)

    def _bring_back(self, job: Job, value: Any, timing: StageTiming | None) -> None:
        packet, _, _, gathering, index = cast(ItemJob, job)
        with self._lock:
            gathering.values[index] = value
            gathering.timings += [timing] if timing else []
            gathering.awaited -= 1
            if gathering.awaited:
                return
        if gathering.timings:
            packet.timings[self.name] = gathering.timing()
        self.outlet.send(packet, None if packet.verdict else gathering.values, perf_counter())


def _items_at(index: int, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """An input that is no list goes with every item."""
    return tuple(shielded(value[index]) if isinstance(value, list) else value for value in inputs)
