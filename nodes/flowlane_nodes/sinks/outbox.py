"""Messages on their way out: a bounded queue, and a thread that delivers it whatever happens."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import NamedTuple

from flowlane import Context
from flowlane.config import redact

_BATCH_SIZE = 100
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_WARN_EVERY = 60.0
_GRACE_SECONDS = 1.0  # for what is left when a run is stopped


class Message(NamedTuple):
    """One encoded result, with the name of its stream."""

    stream: str
    payload: bytes


class Rejected(Exception):
    """The receiver will never take these messages, so they are not sent again."""


Send = Callable[[Sequence[Message]], Awaitable[None]]
Connect = Callable[[], AbstractAsyncContextManager[Send]]


class Outbox:
    """A bounded queue of messages, and the thread that delivers them.

    It has an event loop of its own, since the host's may be Trio's, and must not wait for a
    network.
    """

    def __init__(
        self, ctx: Context, host: str, connect: Connect, size: int, timeout: float
    ) -> None:
        self._ctx, self._connect, self._size, self._timeout = ctx, connect, size, timeout
        self._host = host
        self._queue: deque[Message] = deque()
        self._changed = threading.Condition()
        self._taken = self._sent = self._overflowed = self._rejected = 0
        self._warned_at: dict[str, float] = {}
        self._problem: str | None = None
        self._loop, self._has_messages = asyncio.new_event_loop(), asyncio.Event()
        # aiomqtt leaves futures behind when a connection breaks, which is reported already.
        self._loop.set_exception_handler(lambda loop, context: None)
        self._is_closing = asyncio.Event()
        self._task = self._loop.create_task(self._deliver())
        self._thread = threading.Thread(target=self._run, name=f"flowlane {ctx.node}", daemon=True)
        self._thread.start()

    def put(self, messages: Sequence[Message]) -> None:
        """Queue the messages. If the queue is full, the newest displace the oldest."""
        with self._changed:
            self._queue.extend(messages)
            self._taken += len(messages)
            excess = max(0, len(self._queue) - self._size)
            for _ in range(excess):
                self._queue.popleft()
            self._overflowed += excess
        if excess:
            self._warn_throttled("sink_overflow", overflowed=self._overflowed)
        if messages:
            self._loop.call_soon_threadsafe(self._has_messages.set)

    def close(self) -> None:
        """Stop delivering. After a normal end, first send the rest while the receiver takes it."""
        is_finished = self._ctx.stats().state == "finished"
        last = math.inf if is_finished else time.monotonic() + _GRACE_SECONDS
        self._loop.call_soon_threadsafe(self._is_closing.set)
        with self._changed:
            while self._unsent():
                if not self._changed.wait(min(self._timeout, last - time.monotonic())):
                    break
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_GRACE_SECONDS)
        lost = {"overflowed": self._overflowed, "rejected": self._rejected}
        lost["unsent"] = self._unsent()
        level = "warning" if any(lost.values()) else "info"
        self._ctx.event("sink_end", level, sent=self._sent, **lost)  # type: ignore[arg-type]

    def _unsent(self) -> int:
        return self._taken - self._sent - self._overflowed - self._rejected

    def _run(self) -> None:
        with suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    async def _deliver(self) -> None:
        held: list[Message] = []
        pause = _FIRST_PAUSE
        while not self._task.cancelling():  # a client may turn a cancellation into its own error
            try:
                async with self._connect() as send:
                    while True:
                        held = held or await self._next()
                        await self._send(send, held)
                        held, pause = [], _FIRST_PAUSE
            except Exception as error:
                if self._task.cancelling():
                    return
                self._report_problem(redact(str(error)) or type(error).__name__)
            await asyncio.sleep(_FIRST_PAUSE)
            with suppress(TimeoutError):  # at the end, there is no time for long pauses
                await asyncio.wait_for(self._is_closing.wait(), pause - _FIRST_PAUSE)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _next(self) -> list[Message]:
        while True:
            self._has_messages.clear()
            with self._changed:
                if self._queue:
                    return [
                        self._queue.popleft() for _ in range(min(_BATCH_SIZE, len(self._queue)))
                    ]
            await self._has_messages.wait()

    async def _send(self, send: Send, messages: list[Message]) -> None:
        try:
            await send(messages)
        except Rejected as error:
            self._rejected += len(messages)
            self._warn_throttled("sink_rejected", reason=str(error), rejected=self._rejected)
        else:
            self._sent += len(messages)
        self._report_problem(None)
        with self._changed:
            self._changed.notify_all()

    def _report_problem(self, problem: str | None) -> None:
        """Log the connection's state only when it changes: a receiver may be away for weeks."""
        if problem is None and self._problem is not None:
            self._ctx.event("sink_reconnected")
        elif problem != self._problem:
            self._ctx.event("sink_reconnecting", "warning", host=self._host, reason=problem)
        self._problem = problem

    def _warn_throttled(self, name: str, **fields: object) -> None:
        if time.monotonic() > self._warned_at.get(name, -math.inf) + _WARN_EVERY:
            self._warned_at[name] = time.monotonic()
            self._ctx.event(name, "warning", **fields)
