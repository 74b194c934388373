"""Tools for testing programs that use Flowlane."""

import threading
from collections.abc import Callable
from contextlib import suppress

from flowlane.concurrency.clock import Clock

__all__ = ["ManualClock"]

_ROUNDING = 1e-6  # of frames' times, so that thirty steps of 1/30 s give thirty frames


class ManualClock(Clock):
    """A clock that stands still until it is advanced. Give it to `graph.run(clock=...)`.

    It governs pacing, admission, the wait for a batch, backoff and every time in the evidence.
    """

    def __init__(self) -> None:
        self._time = 0.0
        self._alarms: dict[Callable[[], object], float] = {}
        self._lock = threading.Lock()
        self.now = lambda: self._time

    def advance(self, seconds: float) -> None:
        """Move the time on, and wake whatever waits for a moment that has now come."""
        if not seconds >= 0:
            raise ValueError(f"a clock cannot be advanced by {seconds} seconds")
        with self._lock:
            self._time += seconds
            due = [wake for wake, deadline in self._alarms.items() if self._has_come(deadline)]
            for wake in due:
                del self._alarms[wake]
        for wake in due:
            with suppress(RuntimeError):  # something else has woken it already
                wake()

    def _has_come(self, deadline: float) -> bool:
        if self._time < deadline <= self._time + _ROUNDING:
            self._time = deadline
        return deadline <= self._time

    @property
    def alarms(self) -> list[float]:
        """The seconds from now to each moment that the run is waiting for, the soonest first."""
        with self._lock:
            return sorted(deadline - self._time for deadline in self._alarms.values())

    def set_alarm(self, deadline: float, wake: Callable[[], object]) -> float | None:
        with self._lock:
            if self._has_come(deadline):
                return 0.0
            self._alarms[wake] = deadline
        return None

    def cancel_alarm(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._alarms.pop(wake, None)
