"""The process's thread budget, as the runs that are open at one time share it."""

import threading
from collections import deque


class Cores:
    """Lanes take turns at the cores, first come first served. A run that is alone never waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._held: dict[object, int] = {}  # by run
        self._line: deque[object] = deque()
        self._budget = 1
        self._holders: set[int] = set()  # threads

    def join(self, run: object, budget: int) -> None:
        with self._lock:
            self._held[run], self._budget = 0, budget

    def leave(self, run: object) -> None:
        """Forget a run, and free whatever an abandoned thread of it still holds."""
        with self._lock:
            self._held.pop(run, None)
            self._changed.notify_all()

    def acquire(self, run: object, threads: int) -> bool:
        """Wait for this many cores. Return False if this thread holds some already."""
        if (thread := threading.get_ident()) in self._holders:
            return False
        with self._lock:
            self._holders.add(thread)
            if len(self._held) > 1 and run in self._held:
                self._line.append(ticket := object())
                self._changed.wait_for(lambda: self._line[0] is ticket and self._has_room(threads))
                self._line.popleft()
                self._changed.notify_all()
            if run in self._held:
                self._held[run] += threads
        return True

    def release(self, run: object, threads: int) -> None:
        with self._lock:
            self._holders.discard(threading.get_ident())
            if run in self._held:
                self._held[run] -= threads
            if self._line:
                self._changed.notify_all()

    def _has_room(self, threads: int) -> bool:
        used = sum(self._held.values())
        return not used or used + threads <= self._budget or len(self._held) < 2


CORES = Cores()


class Holding:
    """A context manager that holds some of the cores for a run."""

    __slots__ = ("_is_held", "_run", "_threads")

    def __init__(self, run: object, threads: int) -> None:
        self._run, self._threads = run, threads

    def __enter__(self) -> None:
        self._is_held = CORES.acquire(self._run, self._threads)

    def __exit__(self, *exception: object) -> None:
        if self._is_held:
            CORES.release(self._run, self._threads)
