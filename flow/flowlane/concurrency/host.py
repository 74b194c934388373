"""The event loop on which async nodes and iterables run."""

import asyncio
import contextvars
import importlib.util
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from flowlane.concurrency.channel import Channel, Closed, Flag
from flowlane.concurrency.workers import ThreadWorker, Worker

Command = Callable[[TaskGroup], Any]


class _TaskWorker(Worker):
    """A task on the host's loop, which any thread may cancel."""

    def __init__(self, name: str, commands: Channel[Command], on_end: Callable[[], None]) -> None:
        super().__init__(name, on_end)
        self._commands = commands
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
        self._commands.put(lambda _: self._scope.cancel() if self._scope else None)


class HostLoop:
    """The caller's event loop, or else one on a thread that starts when it is first needed."""

    def __init__(self) -> None:
        self.ended = Flag()
        self._commands: Channel[Command] = Channel()
        self._borrowed: object = None  # asyncio keeps its tasks only weakly
        self._own: Worker | None = None

    def spawn(
        self, name: str, work: Callable[[], Awaitable[None]], on_end: Callable[[], None]
    ) -> Worker:
        if self._borrowed is None and self._own is None:
            self._own = ThreadWorker("loop", self._run_own_loop)
        task = _TaskWorker(name, self._commands, on_end)
        self._commands.put(lambda group: task.start(group, work))
        return task

    def borrow_running_loop(self) -> None:
        """Use the caller's loop.

        Our tasks are in none of its task groups, so that a run can be left from any task, as
        happens in an async generator. Cancelling the caller ends them through the supervisor.
        """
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
                        (await self._commands.aget())(group)
                group.cancel_scope.cancel()
        finally:
            self.ended.set()

    def _run_own_loop(self) -> None:
        has_uvloop = importlib.util.find_spec("uvloop") is not None
        anyio.run(self._serve, backend_options={"use_uvloop": has_uvloop})

    def close(self, deadline: float) -> None:
        self._commands.close()
        if self._own is not None:
            self._own.ended.wait(deadline)
            self._own.join()


def interrupts_this_task(error: BaseException) -> bool:
    """Tell whether the running task is being stopped, and did not just await what was cancelled."""
    if isinstance(error, GeneratorExit | KeyboardInterrupt):
        return True
    if not isinstance(error, anyio.get_cancelled_exc_class()):
        return False
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    return task is None or task.cancelling() > 0
