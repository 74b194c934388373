"""A run as its caller holds it, with a blocking face and an async one."""

import time
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

import anyio
import anyio.lowlevel

from flowlane.engine.channel import Closed
from flowlane.engine.host import Worker
from flowlane.engine.requests import Desk
from flowlane.engine.supervisor import Supervisor
from flowlane.errors import GraphError
from flowlane.evidence.summary import Summary
from flowlane.values.result import Result

_CHECKPOINT_EVERY = 0.001
_HOST_GRACE = 0.1  # its tasks have ended by now, unless one was abandoned


class _Face:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._status = supervisor.status
        self._results = supervisor.state.results
        self._raised = False

    def stats(self) -> Summary:
        """An immutable snapshot of the summary. Call it at any time, from any thread."""
        return self._supervisor.state.summary()

    def metrics(self) -> Any:
        """A collector to register with prometheus_client. It needs the `metrics` extra."""
        from flowlane.evidence.metrics import Collector

        return Collector(self.stats, self._supervisor.state.ledger)

    def _worker(self) -> Worker:
        if self._supervisor.worker is None:
            raise RuntimeError("the run has not begun; enter it with `with` or `async with`")
        return self._supervisor.worker

    def _desk(self) -> Desk:
        self._worker()
        if refusal := self._supervisor.desk.refusal:
            raise GraphError(refusal)
        return self._supervisor.desk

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
        except BaseException as error:
            self._stop(type(error))
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._stop(kind)
        if kind is None:
            self._raise_once()

    def _stop(self, kind: type[BaseException] | None) -> None:
        if kind is KeyboardInterrupt:
            self._supervisor.hurry()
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

    def submit(self, data: Any, wait: bool = True) -> Result:
        """The result for one encoded image or array, batched with whatever else is running.

        With `max_requests` unanswered, it waits for a place, or else raises Overloaded.
        """
        desk, arrived = self._desk(), time.perf_counter()
        has_place = wait or bool(desk.places.take(1))
        if wait:
            with suppress(Closed):  # then `post` says that the run has ended
                desk.places.get()
        request = desk.post(data, arrived, has_place=has_place)
        try:
            request.answered.wait()
        except BaseException:
            request.cancel()
            raise
        return request.result()

    def add_stream(self, stream: Any) -> str:
        """Start reading a location, an iterable or a Stream, and return its name."""
        self._worker()
        return self._supervisor.streams.add(stream)

    def remove_stream(self, name: str) -> None:
        """Stop reading a stream, and wait until its frames in flight are done."""
        self._supervisor.streams.remove(name).wait()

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
        self._checkpoint_due = 0.0

    async def _enter(self) -> None:
        self._supervisor.start(self._supervisor.state.host.borrow_this_loop)
        try:
            await self._supervisor.opened
            if not self._supervisor.is_open:
                self._raise_once()
        except BaseException:
            await self._stop()
            raise

    async def _stop(self) -> None:
        self._status.abort()
        with anyio.CancelScope(shield=True):
            await self._worker().ended
            with anyio.move_on_after(_HOST_GRACE):
                await self._supervisor.state.host.ended
        self._worker().join()
        self._results.discard()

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

    async def submit(self, data: Any, wait: bool = True) -> Result:
        """As `Run.submit`. If it is cancelled, the nodes that have not begun on it skip it."""
        desk, arrived = self._desk(), time.perf_counter()
        await anyio.lowlevel.checkpoint()
        has_place = wait or bool(desk.places.take(1))
        if wait:
            with suppress(Closed):
                await desk.places.aget()
        request = desk.post(data, arrived, has_place=has_place)
        try:
            await request.answered
        except BaseException:
            request.cancel()
            raise
        return request.result()

    async def add_stream(self, stream: Any) -> str:
        """As `Run.add_stream`."""
        await anyio.lowlevel.checkpoint()
        return self._supervisor.streams.add(stream)

    async def remove_stream(self, name: str) -> None:
        """As `Run.remove_stream`."""
        await self._supervisor.streams.remove(name)

    def close(self) -> Awaitable[None]:
        """As `Run.close`, at once. Await what it returns to wait for the end as well."""
        self._status.close()
        return self._worker().ended
