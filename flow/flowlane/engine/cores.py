"""The process's thread budget, as the runs that are open at one time share it."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class Cores:
    """Lanes take turns, first come first served. A run that is alone never waits."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: dict[object, int] = {}  # by run
        self._line: deque[object] = deque()
        self._budget = 1
        self._holders: set[int] = set()  # threads

    def join(self, run: object, budget: int) -> None:
        with self._changed:
            self._held[run], self._budget = 0, budget

    def leave(self, run: object) -> None:
        """What an abandoned thread of the run still holds is free again, too."""
        with self._changed:
            self._held.pop(run, None)
            self._changed.notify_all()

    @contextmanager
    def holding(self, run: object, threads: int) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._holders:  # it would wait for itself
            yield
            return
        with self._changed:
            self._holders.add(thread)
            if len(self._held) > 1 and run in self._held:
                self._line.append(ticket := object())
                self._changed.wait_for(lambda: self._line[0] is ticket and self._has_room(threads))
                self._line.popleft()
                self._changed.notify_all()
            self._add(run, threads)
        try:
            yield
        finally:
            with self._changed:
                self._holders.discard(thread)
                self._add(run, -threads)
                self._changed.notify_all()

    def _has_room(self, threads: int) -> bool:
        used = sum(self._held.values())
        return not used or used + threads <= self._budget or len(self._held) < 2

    def _add(self, run: object, threads: int) -> None:
        if run in self._held:
            self._held[run] += threads


CORES = Cores()
