"""The process-wide lock that keeps other CUDA calls away from a graph capture."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class CaptureLock:
    """A readers-writer lock that a thread may take again, and where writers go first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: Counter[int] = Counter()
        self._writer: int | None = None
        self._writers_waiting = self._long_readers = 0

    @contextmanager
    def shared(self, *, long: bool = False) -> Iterator[None]:
        """Hold it beside other threads, for copies, launches, allocations and waits.

        long: it may be held for minutes, so other readers need not queue behind a waiting writer.
        """
        me = threading.get_ident()
        with self._changed:
            if self._writer != me and me not in self._readers:
                self._changed.wait_for(self._is_open_to_readers)
            self._readers[me] += 1
            self._long_readers += long
        try:
            yield
        finally:
            with self._changed:
                self._readers[me] -= 1
                self._long_readers -= long
                if not self._readers[me]:
                    del self._readers[me]
                    self._changed.notify_all()

    def _is_open_to_readers(self) -> bool:
        return self._writer is None and bool(self._long_readers or not self._writers_waiting)

    def is_within_reach(self) -> bool:
        """Tell whether this thread could have it exclusively, and soon."""
        return threading.get_ident() not in self._readers and not self._long_readers

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold it alone, to capture, or to create a session or free, which synchronise the GPU."""
        me = threading.get_ident()
        if self._writer == me:
            yield
            return
        with self._changed:
            if me in self._readers:
                raise RuntimeError("the capture lock cannot be taken exclusively while shared")
            self._writers_waiting += 1
            try:
                self._changed.wait_for(lambda: self._writer is None and not self._readers)
                self._writer = me
            finally:
                self._writers_waiting -= 1
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._writer = None
                self._changed.notify_all()


capture_lock = CaptureLock()
