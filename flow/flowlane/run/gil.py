"""Whether a node holds the GIL, which makes every other thread wait its turn."""

import sys
from collections import Counter
from collections.abc import Sequence
from time import perf_counter

from flowlane.concurrency.channel import Flag
from flowlane.stages.lane import Lane


class GilProbe:
    """It sleeps, and sees whether it then has to wait for the GIL for a good while."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.is_counting = False  # not while models load, nor once the summary is final
        self._lanes = lanes
        self._looks: Counter[str | None] = Counter()  # by the node at work; None counts them all
        self._waits: Counter[str | None] = Counter()

    def share(self, node: str | None = None) -> float:
        """Return how often a thread had to wait, of the times that this node was at work."""
        return round(self._waits[node] / max(1, self._looks[node]), 3)

    def sleep(self, seconds: float, stopped: Flag) -> None:
        """Sleep, unless stopped, and take one sample on waking."""
        before, was_counting = _times_blocked(), self.is_counting
        if stopped.wait(due := perf_counter() + seconds) or not (was_counting and self.is_counting):
            return
        # A holder yields after the switch interval, or sooner if another thread asked first.
        is_late = perf_counter() - due >= sys.getswitchinterval() / 4
        # Waiting for a core makes it late too, but only the GIL blocks it a second time.
        was_blocked = before is None or (_times_blocked() or 0) - before > 1
        activities = [lane.activity for lane in self._lanes]
        at_work = {None, *(each.node for each in activities if each is not None)}
        self._looks.update(at_work)
        if is_late and was_blocked:
            self._waits.update(at_work)


def _times_blocked() -> int | None:
    """Return how often this thread has given up its core, if the system tells."""
    if sys.platform != "linux":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw or None
