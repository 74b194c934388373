"""A queue with a blocking face and an awaitable one, so threads hand over without the loop.

A put never blocks: the streams' credits bound what can be in a channel. There is no lock, only
deque's atomic operations, so `put` and `close` are also safe in a signal handler.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from threading import Lock
from typing import Any, Generic, TypeVar

import anyio

T = TypeVar("T")


class Closed(Exception):
    """The channel is closed, and nothing is left in it."""


class Channel(Generic[T]):
    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = deque(items)
        self._waiters: deque[Callable[[], object]] = deque()
        self.closed = False

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._waiters:
            self._wake_one()

    def put_all(self, items: Sequence[T]) -> None:
        """Together, so that a getter who gathers a batch finds them all."""
        self._items.extend(items)
        for _ in range(min(len(items), len(self._waiters))):
            self._wake_one()

    def close(self) -> None:
        """Let getters take what is left, and then raise Closed."""
        self.closed = True
        while self._waiters:
            self._wake_one()

    def take(self, most: int) -> list[T]:
        """Up to `most` items that are waiting now."""
        items: list[T] = []
        try:
            while self._items and len(items) < most:
                items.append(self._items.popleft())
        except IndexError:  # another getter was quicker
            pass
        return items

    def remove(self, item: T) -> None:
        """Take an item back, unless a getter has it already."""
        with suppress(ValueError):
            self._items.remove(item)

    def get(self, deadline: float | None = None) -> T:
        """The next item. Raises TimeoutError once `time.perf_counter()` passes `deadline`."""
        while True:
            if self._items:
                try:
                    return self._items.popleft()
                except IndexError:  # another getter was quicker
                    continue
            if self.closed and not self._items:
                raise Closed
            timeout = -1 if deadline is None or deadline == math.inf else _left(deadline)
            gate = Lock()
            gate.acquire()
            wake = gate.release
            # Register before the last look, so that a put in between cannot be missed.
            self._waiters.append(wake)
            if self._items or self.closed or not gate.acquire(True, timeout):
                self._withdraw(wake)

    async def aget(self, deadline: float | None = None) -> T:
        """As `get`. It gives way to other tasks only if it has to wait."""
        while True:
            if items := self.take(1):
                return items[0]
            if self.closed and not self._items:
                raise Closed
            timeout = None if deadline is None else _left(deadline)
            woken = anyio.Event()
            wake = _from_any_thread(woken.set)
            self._waiters.append(wake)
            try:
                if not (self._items or self.closed):
                    with anyio.move_on_after(timeout):
                        await woken.wait()
            except BaseException:
                self._withdraw(wake)
                self._wake_one()  # in case this getter had been picked for an item
                raise
            self._withdraw(wake)

    def __iter__(self) -> Iterator[T]:
        with suppress(Closed):
            while True:
                yield self.get()

    def _wake_one(self) -> None:
        try:
            wake = self._waiters.popleft()
        except IndexError:
            return
        wake()

    def _withdraw(self, wake: Callable[[], object]) -> None:
        with suppress(ValueError):
            self._waiters.remove(wake)


class Flag:
    """Set once, from any thread. Wait for it with `wait()` or `await`."""

    def __init__(self) -> None:
        self._channel: Channel[None] = Channel()

    def __bool__(self) -> bool:
        return self._channel.closed

    def set(self) -> None:
        self._channel.close()

    def wait(self, deadline: float | None = None) -> bool:
        with suppress(Closed, TimeoutError):
            self._channel.get(deadline)
        return bool(self)

    def __await__(self) -> Generator[Any, None, None]:
        with suppress(Closed):
            yield from self._channel.aget().__await__()


def _left(deadline: float) -> float:
    seconds = deadline - time.perf_counter()
    if seconds <= 0:
        raise TimeoutError
    return seconds


def _from_any_thread(callback: Callable[[], None]) -> Callable[[], None]:
    """Schedule `callback` on the running loop. `anyio.from_thread` would wait, and can deadlock."""
    schedule: Callable[[Callable[[], None]], object]
    try:
        schedule = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        from trio.lowlevel import current_trio_token

        schedule = current_trio_token().run_sync_soon

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has ended, and the waiter with it
            schedule(callback)

    return wake
