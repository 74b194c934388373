"""A stream's credits: the only bound on how many frames it has in the graph's channels."""

import threading


class Credits:
    """A semaphore whose limit can change, and which can be closed."""

    def __init__(self, limit: int) -> None:
        self.in_use = 0
        self._limit, self._refill = limit, 1
        self._lock = threading.Lock()
        self._has_room = threading.Condition(self._lock)
        self._waiting, self._is_closed = 0, False

    def resize(self, limit: int, refill: int) -> None:
        """Set the limit, and how many credits must be free again before a waiting taker wakes."""
        with self._lock:
            self._limit, self._refill = limit, refill

    def try_take(self) -> bool:
        """Take a credit if there is one."""
        with self._lock:
            if self.in_use >= self._limit:
                return False
            self.in_use += 1
            return True

    def take(self, count: int = 1) -> None:
        """Wait until there is a credit, and take `count`. After `close` nothing is waited for."""
        with self._lock:
            if self.in_use >= self._limit:
                self._wait_for_refill()
            self.in_use += count

    def wait_for_room(self) -> int:
        """Wait until a refill of credits is free, and return how many are."""
        with self._lock:
            self._wait_for_refill()
            return self._limit - self.in_use

    def _wait_for_refill(self) -> None:
        self._waiting += 1
        self._has_room.wait_for(self._is_refilled)
        self._waiting -= 1

    def give_back(self, count: int = 1) -> None:
        with self._lock:
            self.in_use -= count
            if self._waiting and self._is_refilled():
                self._has_room.notify(count)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._has_room.notify_all()

    def _is_refilled(self) -> bool:
        return self.in_use <= self._limit - self._refill or self._is_closed
