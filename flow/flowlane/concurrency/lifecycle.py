"""How a run is to end."""

import math
import time
from collections.abc import Callable

from flowlane.concurrency.channel import Signal

HURRIED_GRACE = 0.5


class Lifecycle:
    """A run's stop flags, and the signal on which its supervisor sleeps.

    Setting a flag takes no lock, so a signal handler may. Its waits are in real time whatever the
    run's clock, since they are waits for real threads.
    """

    def __init__(self, grace: float) -> None:
        self.grace = grace  # how long a stop waits for a busy thread
        self.closing = False  # read no more, and finish the frames in flight
        self.aborted = False  # and drop those too
        self.error: BaseException | None = None
        self.changed = Signal()

    @property
    def is_cut_short(self) -> bool:
        return self.aborted or self.error is not None

    def close(self) -> None:
        self.closing = True
        self.changed.notify()

    def abort(self) -> None:
        self.aborted = True
        self.close()

    def hurry(self) -> None:
        """Abort, and hardly wait for busy threads."""
        self.grace = min(self.grace, HURRIED_GRACE)
        self.abort()

    def fail(self, error: BaseException) -> None:
        """Close the run with this error, unless it has one already."""
        self.error = self.error or error
        self.close()

    def wait_for(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Wait, on the supervisor's thread, for a condition whose changes notify `changed`."""
        deadline = time.perf_counter() + seconds
        while not condition():
            if not self.changed.wait(deadline):
                return False
        return True
