"""Lanes: the permanent threads, or tasks, that take a stage's jobs and call its node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from math import floor
from time import perf_counter, thread_time
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel

from flowlane.engine.channel import Closed
from flowlane.engine.context import Context
from flowlane.engine.host import ThreadWorker, Worker
from flowlane.engine.instance import Instance, call_with
from flowlane.engine.packet import Job
from flowlane.engine.stage import Stage
from flowlane.errors import DeviceError
from flowlane.evidence.ledger import milliseconds
from flowlane.evidence.reports import StageTiming

if TYPE_CHECKING:
    from flowlane.engine.feed import Feed

# The CPU clock takes a system call, so it is not read for every call that cannot have waited.
_TOO_SHORT_TO_WAIT_MS = 0.01
_MOST_UNREAD_CALLS = 16


class Lane:
    """What both kinds of lane share: everything but the waiting."""

    worker: Worker

    def __init__(self, stage: Stage, index: int) -> None:
        self.stage, self.index, self.opened = stage, index, False
        self.name = f"{stage.name}[{index}]"
        self._info, self._batch = stage.step.info, stage.step.batch
        self._status = stage.state.status
        self._calls, self._waiting = stage.calls, stage.state.gate.waiting
        self._origin = stage.state.ledger.origin
        self._channel = stage.channels[index % len(stage.channels)]
        self._turn = stage.gathering_turns
        self._instances: dict[Feed | None, Instance] = {}

    def _new_instance(self, feed: "Feed | None") -> Instance:
        options = feed.options[self.stage.name] if feed else self.stage.step.options
        return Instance(self._info, options, Context(self.stage, feed))

    def _error(self, feed: "Feed | None") -> BaseException | None:
        return (feed.error if feed else None) or self._status.error

    def _mark_open(self) -> None:
        self.opened = True
        self._status.nudge()

    def _by_instance(self, jobs: list[Job]) -> list[tuple["Feed | None", list[Job]]]:
        """A per-stream node's batch, split by stream. No jobs means that the stream has ended."""
        runs = groupby(jobs, lambda job: (job[0].feed, bool(job[1])))
        return [(feed, list(run) if is_work else []) for (feed, is_work), run in runs]

    def _call(self, instance: Instance, jobs: list[Job], feed: "Feed | None") -> Any:
        info, slot = self._info, self._info.call_context
        inputs: Sequence[Any] = jobs[0][1]
        if info.batched:
            inputs = [list(column) for column in zip(*[job[1] for job in jobs], strict=True)]
        if slot is None:
            return instance.call(*inputs)
        ctx: object = Context(self.stage, feed)
        if not info.observer and (slot.per_frame or not info.batched):
            contexts = [Context(self.stage, job[0].feed, job[0]) for job in jobs]
            ctx = contexts if slot.per_frame else contexts[0]
        return call_with(instance.call, inputs, slot, ctx)

    def _values(self, returned: Any, count: int) -> Sequence[Any]:
        if not self._info.batched:
            return (returned,)
        if returned is None:
            return [None] * count
        if not isinstance(returned, list | tuple) or len(returned) != count:
            got = len(returned) if isinstance(returned, list | tuple) else type(returned).__name__
            raise ValueError(f"a batched node must return a list of {count} values, not {got}")
        return returned

    def _deliver(
        self, jobs: list[Job], values: Sequence[Any], raised: bool, start: float, cpu: float | None
    ) -> None:
        now = perf_counter()
        self._calls[self.index] = None
        start_ms, work_ms = milliseconds(start - self._origin), milliseconds(now - start)
        cpu_ms = None if cpu is None else min(milliseconds(cpu), work_ms)
        may_fail = raised or self._info.batched
        for job, value in zip(jobs, values):  # noqa: B905  checked already, and this is hot
            wait_ms = milliseconds(start - job[2])
            timing = StageTiming(start_ms, wait_ms, work_ms, cpu_ms, self.index, len(jobs))
            if may_fail and isinstance(value, BaseException):
                self.stage.fail(job, value, timing)
            else:
                self.stage.finish(job, value, timing, now)
        if self._waiting:
            self._status.nudge()

    def _is_worth_splitting(self, jobs: list[Job], error: BaseException) -> bool:
        """A request may be what failed the batch, and must not take the others with it."""
        if len(jobs) < 2 or self._info.observer or isinstance(error, DeviceError):
            return False
        return any(job[0].feed.is_request for job in jobs)

    def _begin(self, frames: int) -> float:
        start = perf_counter()
        self._calls[self.index] = start, frames
        return start

    @contextmanager
    def _failing_the_run(self, feed: "Feed | None" = None) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self._status.fail(self.stage.node_error(error, feed))


class ThreadLane(Lane):
    def start(self) -> None:
        self.worker = ThreadWorker(self.name, self._run, self._status.nudge)

    def _run(self) -> None:
        with self._failing_the_run():
            if not self._info.per_stream:
                self._instance(None)
            self._mark_open()
            self._cpu_read, self._unread_calls = thread_time(), 0
            is_plain = type(self.stage) is Stage and not self._info.batched
            with suppress(Closed):
                while is_plain:
                    self._work_on_one(self._channel.get())
                while True:
                    self._serve(self._gather())
        for feed in list(self._instances):
            self._leave(feed)

    def _gather(self) -> list[Job]:
        if self._batch.size == 1:
            return [self._channel.get()]
        self._turn.get()
        try:
            jobs = [self._channel.get(), *self._channel.take(self._batch.size - 1)]
            with suppress(Closed, TimeoutError):
                while len(jobs) < self._batch.size:
                    jobs.append(self._channel.get(jobs[0][2] + self._batch.wait))
            return jobs
        finally:
            self._turn.put(None)

    def _serve(self, jobs: list[Job]) -> None:
        if not self._info.per_stream:
            self._work(jobs, None)
            return
        for feed, own in self._by_instance(jobs):
            if own:
                self._work(own, feed)
            elif feed is not None:
                feed.instance_closed(cleanly=self._leave(feed))

    def _work(self, jobs: list[Job], feed: "Feed | None") -> None:
        jobs = list(filter(self.stage.still_wanted, jobs))
        if not jobs:
            return
        start = self._begin(len(jobs))
        try:
            instance = self._instances.get(feed) or self._instance(feed)
            values = self._values(self._call(instance, jobs, feed), len(jobs))
        except BaseException as error:
            if not self._is_worth_splitting(jobs, error):
                self._deliver(jobs, [error] * len(jobs), True, start, self._cpu_used())
                return
        else:
            self._deliver(jobs, values, False, start, self._cpu_used())
            return
        # Outside the handler, or each frame's own error would be chained to the batch's.
        self._calls[self.index] = None
        for job in jobs:
            self._work([job], feed)

    def _work_on_one(self, job: Job) -> None:
        """`_work` for the commonest kind of node, flattened: this is most of the engine's cost."""
        packet, inputs, ready = job
        stage, instance = self.stage, self._instances[None]
        if (packet.verdict or packet.deadline) and not stage.still_wanted(job):
            return
        start = perf_counter()
        self._calls[self.index] = start, 1
        try:
            if self._info.call_context is None:
                value = instance.call(*inputs)
            else:
                value = self._call(instance, [job], None)
        except BaseException as error:
            self._deliver([job], [error], True, start, self._cpu_used())
            return
        now = perf_counter()
        self._calls[self.index] = None
        work_ms = floor((now - start) * 1e6) / 1000  # as `milliseconds`, less the call
        if work_ms < _TOO_SHORT_TO_WAIT_MS and self._unread_calls < _MOST_UNREAD_CALLS:
            cpu_ms, self._unread_calls = work_ms, self._unread_calls + 1
        else:
            cpu_ms, self._unread_calls = min(milliseconds(self._cpu_used()), work_ms), 0
        start_ms = floor((start - self._origin) * 1e6) / 1000
        wait_ms = floor((start - ready) * 1e6) / 1000
        packet.timings[stage.name] = StageTiming(start_ms, wait_ms, work_ms, cpu_ms, self.index)
        stage.outlet.send(packet, value, now)
        if self._waiting:
            self._status.nudge()

    def _cpu_used(self) -> float:
        """Since the last call, as a lane uses next to none in between, and the clock is slow."""
        before, self._cpu_read = self._cpu_read, thread_time()
        return self._cpu_read - before

    def _instance(self, feed: "Feed | None") -> Instance:
        instance = self._new_instance(feed)
        instance.enter()
        self._instances[feed] = instance
        return instance

    def _leave(self, feed: "Feed | None") -> bool:
        with self._failing_the_run(feed):
            if feed in self._instances:
                self._instances.pop(feed).leave(self._error(feed))
            return True
        return False


class AsyncLane(Lane):
    def start(self) -> None:
        self.worker = self.stage.state.host.spawn(self.name, self._run, self._status.nudge)

    async def _run(self) -> None:
        try:
            with self._failing_the_run():
                if not self._info.per_stream:
                    await self._instance(None)
                self._mark_open()
                with suppress(Closed):
                    while True:
                        await self._serve(await self._gather())
                        await anyio.lowlevel.checkpoint()  # the node itself may never wait
        except anyio.get_cancelled_exc_class() as error:
            if not self._status.closing:  # the node awaited something that was cancelled
                self._status.fail(self.stage.node_error(error))
                self._status.abort()
            raise
        finally:
            for feed in list(self._instances):
                await self._leave(feed)

    async def _gather(self) -> list[Job]:
        if self._batch.size == 1:
            return [await self._channel.aget()]
        await self._turn.aget()
        try:
            jobs = [await self._channel.aget()]
            with suppress(Closed, TimeoutError):
                while len(jobs) < self._batch.size:
                    jobs.append(await self._channel.aget(jobs[0][2] + self._batch.wait))
            return jobs
        finally:
            self._turn.put(None)

    async def _serve(self, jobs: list[Job]) -> None:
        if not self._info.per_stream:
            await self._work(jobs, None)
            return
        for feed, own in self._by_instance(jobs):
            if own:
                await self._work(own, feed)
            elif feed is not None:
                feed.instance_closed(cleanly=await self._leave(feed))

    async def _work(self, jobs: list[Job], feed: "Feed | None") -> None:
        jobs = list(filter(self.stage.still_wanted, jobs))
        if not jobs:
            return
        start = self._begin(len(jobs))
        try:
            instance = self._instances.get(feed) or await self._instance(feed)
            values = self._values(await self._call(instance, jobs, feed), len(jobs))
        except Exception as error:
            if not self._is_worth_splitting(jobs, error):
                self._deliver(jobs, [error] * len(jobs), True, start, None)
                return
        else:
            self._deliver(jobs, values, False, start, None)
            return
        # Outside the handler, or each frame's own error would be chained to the batch's.
        self._calls[self.index] = None
        for job in jobs:
            await self._work([job], feed)

    async def _instance(self, feed: "Feed | None") -> Instance:
        instance = self._new_instance(feed)
        await instance.aenter()
        self._instances[feed] = instance
        return instance

    async def _leave(self, feed: "Feed | None") -> bool:
        with self._failing_the_run(feed), anyio.CancelScope(shield=True):
            if feed in self._instances:
                await self._instances.pop(feed).aleave(self._error(feed))
            return True
        return False


def start_lane(stage: Stage, index: int) -> Lane:
    lane = (AsyncLane if stage.step.info.is_async else ThreadLane)(stage, index)
    lane.start()
    return lane
