"""Threads and tasks, as whoever waits for their end sees them."""

import threading
from collections.abc import Callable
from contextvars import Context

from flowlane.concurrency.channel import Flag


class Worker:
    """A thread or a task, which calls `on_end` when it has ended."""

    def __init__(self, name: str, on_end: Callable[[], None] | None) -> None:
        self.name = name
        self.ended = Flag()
        self._on_end = on_end

    def cancel(self) -> None:
        """Interrupt the work, if it can be."""

    def join(self) -> None:
        """Wait for the last steps of a worker that has ended."""

    def _end(self) -> None:
        self.ended.set()
        if self._on_end is not None:
            self._on_end()


class ThreadWorker(Worker):
    """A thread, which starts at once."""

    def __init__(
        self, name: str, work: Callable[[], None], on_end: Callable[[], None] | None = None
    ) -> None:
        super().__init__(name, on_end)
        # A daemon, so that a thread abandoned in a stuck call cannot keep the process alive.
        # In an empty context: free-threaded Python would pass on the caller's, and its event loop.
        self._thread = threading.Thread(
            target=Context().run, args=(self._run, work), name=f"flowlane {name}", daemon=True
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
