"""A run as its caller holds it, with a blocking face and an async one."""

import time
from collections.abc import Awaitable, Iterator
from contextlib import AsyncExitStack
from types import TracebackType
from typing import Self

import anyio
import anyio.lowlevel

from flowlane.engine.channel import Closed
from flowlane.engine.host import Worker
from flowlane.engine.supervisor import Supervisor
from flowlane.evidence.summary import Summary
from flowlane.values.result import Result

_CHECKPOINT_EVERY = 0.001


class _Face:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._status = supervisor.status
        self._results = supervisor.state.results
        self._raised = False

    def stats(self) -> Summary:
        """An immutable snapshot of the summary. Call it at any time, from any thread."""
        return self._supervisor.state.summary()

    def _worker(self) -> Worker:
        if self._supervisor.worker is None:
            raise RuntimeError("the run has not begun; enter it with `with` or `async with`")
        return self._supervisor.worker

    def _raise_once(self) -> None:
        if self._status.error is not None and not self._raised:
            self._raised = True
            raise self._status.error


class Run(_Face):
    """Enter it with `with` and iterate over its results. `async with` gives an AsyncRun."""

    def __enter__(self) -> Self:
        self._supervisor.start()
        try:
            self._supervisor.opened.wait()
            if not self._supervisor.is_open:
                self._raise_once()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._stop()
        if kind is None:
            self._raise_once()

    def _stop(self) -> None:
        self._status.abort()
        self._worker().ended.wait()
        self._worker().join()
        self._results.discard()

    def __iter__(self) -> Iterator[Result]:
        """Each stream's results in order. On a run that was not entered, the loop is the block."""
        return self if self._supervisor.worker is not None else self._entered()

    def _entered(self) -> Iterator[Result]:
        with self:
            yield from self

    def __next__(self) -> Result:
        self._worker()
        try:
            return self._results.get()
        except Closed:
            pass
        self._raise_once()
        raise StopIteration

    def wait(self) -> Summary:
        """Discard results until the run ends."""
        for _ in self:
            pass
        return self.stats()

    def close(self) -> None:
        """Read no more frames, and end once those in flight are done. Safe in a signal handler."""
        self._status.close()

    async def __aenter__(self) -> "AsyncRun":
        self._async = AsyncRun(self._supervisor)
        await self._async._enter()
        return self._async

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        await self._async._stop()
        if kind is None:
            self._async._raise_once()

    def __aiter__(self) -> "AsyncRun":
        self._worker()
        return self._async


class AsyncRun(_Face):
    """A run on the caller's event loop, where its async nodes and iterables run too."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(supervisor)
        self._tasks = AsyncExitStack()
        self._checkpoint_due = 0.0

    async def _enter(self) -> None:
        host = self._supervisor.state.host
        host.borrowed = True
        self._supervisor.start()
        group = await self._tasks.enter_async_context(anyio.create_task_group())
        group.start_soon(host.serve, name="flowlane host")
        try:
            await self._supervisor.opened
            if not self._supervisor.is_open:
                self._raise_once()
        except BaseException:
            await self._stop()
            raise

    async def _stop(self) -> None:
        self._status.abort()
        try:
            with anyio.CancelScope(shield=True):
                await self._worker().ended
            self._worker().join()
            self._results.discard()
        finally:
            # Closed without the block's exception, which a task group would wrap in a group.
            await self._tasks.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if time.perf_counter() >= self._checkpoint_due:  # results may never make us wait
            await anyio.lowlevel.checkpoint()
            self._checkpoint_due = time.perf_counter() + _CHECKPOINT_EVERY
        try:
            return await self._results.aget()
        except Closed:
            pass
        self._raise_once()
        raise StopAsyncIteration

    async def wait(self) -> Summary:
        """Discard results until the run ends."""
        async for _ in self:
            pass
        return self.stats()

    def close(self) -> Awaitable[None]:
        """As `Run.close`, at once. Await what it returns to wait for the end as well."""
        self._status.close()
        return self._worker().ended
