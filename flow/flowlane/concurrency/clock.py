"""The clock that times frames, which a test can replace."""

import time
from collections.abc import Callable
from math import floor


class Clock:
    """The system's monotonic clock, in seconds."""

    now: Callable[[], float] = staticmethod(time.perf_counter)

    def set_alarm(self, deadline: float, wake: Callable[[], object]) -> float | None:
        """Return how long to sleep for `deadline`, or None if this clock will call `wake` then."""
        return max(0.0, deadline - self.now())

    def cancel_alarm(self, wake: Callable[[], object]) -> None:
        """Forget an alarm whose sleeper has woken."""


SYSTEM_CLOCK = Clock()


def milliseconds(seconds: float) -> float:
    """Convert to the microsecond, so that it prints short. `round` costs three times as much."""
    return floor(seconds * 1e6) / 1000
