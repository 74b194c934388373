"""Where work runs: threads of our own, and tasks on the host's event loop."""

import asyncio
import contextvars
import importlib.util
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from flowlane.engine.channel import Channel, Closed, Flag


class Worker:
    """A thread or a task, as its supervisor sees it."""

    def __init__(self, name: str, on_end: Callable[[], None]) -> None:
        self.name = name
        self.ended = Flag()
        self._on_end = on_end

    def cancel(self) -> None:
        """Interrupt the work, if it can be."""

    def join(self) -> None:
        """Wait for the last steps of a worker that has ended."""

    def _end(self) -> None:
        self.ended.set()
        self._on_end()


class ThreadWorker(Worker):
    def __init__(self, name: str, work: Callable[[], None], on_end: Callable[[], None]) -> None:
        super().__init__(name, on_end)
        # A daemon, so that a thread abandoned in a stuck call cannot keep the process alive.
        self._thread = threading.Thread(
            target=self._run, args=(work,), name=f"flowlane {name}", daemon=True
        )
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            self._end()

    def join(self) -> None:
        if self.ended:
            self._thread.join()


class _TaskWorker(Worker):
    def __init__(self, name: str, host: "Host", on_end: Callable[[], None]) -> None:
        super().__init__(name, on_end)
        self._host = host
        self._scope: anyio.CancelScope | None = None

    def start(self, group: TaskGroup, work: Callable[[], Awaitable[None]]) -> None:
        self._scope = anyio.CancelScope()
        group.start_soon(self._run, self._scope, work, name=f"flowlane {self.name}")

    async def _run(self, scope: anyio.CancelScope, work: Callable[[], Awaitable[None]]) -> None:
        try:
            with scope:
                await work()
        finally:
            self._end()

    def cancel(self) -> None:
        self._host.orders.put(lambda _: self._scope.cancel() if self._scope else None)


class Host:
    """The loop for async nodes and iterables: the caller's, or else one made when first needed."""

    def __init__(self) -> None:
        self.orders: Channel[Callable[[TaskGroup], Any]] = Channel()
        self.ended = Flag()
        self._borrowed: object = None  # asyncio keeps its tasks only weakly
        self._own: Worker | None = None

    def spawn(
        self, name: str, work: Callable[[], Awaitable[None]], on_end: Callable[[], None]
    ) -> Worker:
        if self._borrowed is None and self._own is None:
            self._own = ThreadWorker("loop", self._run_own_loop, lambda: None)
        task = _TaskWorker(name, self, on_end)
        self.orders.put(lambda group: task.start(group, work))
        return task

    def borrow_this_loop(self) -> None:
        """In a task of its own and no task group, so that a run can be left from any task, as
        happens in an async generator. Cancelling the caller ends it through the supervisor."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            from trio.lowlevel import spawn_system_task

            self._borrowed = spawn_system_task(self._serve, context=contextvars.copy_context())
        else:
            self._borrowed = loop.create_task(self._serve(), name="flowlane host")

    async def _serve(self) -> None:
        try:
            async with anyio.create_task_group() as group:
                with suppress(Closed):
                    while True:
                        (await self.orders.aget())(group)
                group.cancel_scope.cancel()
        finally:
            self.ended.set()

    def _run_own_loop(self) -> None:
        has_uvloop = importlib.util.find_spec("uvloop") is not None
        anyio.run(self._serve, backend_options={"use_uvloop": has_uvloop})

    def close(self, deadline: float) -> None:
        self.orders.close()
        if self._own is not None:
            self._own.ended.wait(deadline)
            self._own.join()
