"""Whether a node holds the GIL, which makes every other thread wait its turn."""

import sys
from collections import Counter
from collections.abc import Sequence
from time import perf_counter

from flowlane.engine.channel import Flag
from flowlane.engine.host import ThreadWorker, Worker
from flowlane.engine.stage import Stage

_EVERY = 0.04


class GilProbe:
    """It sleeps, and sees how late it wakes: a holder yields only after the switch interval."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self._looks: Counter[str | None] = Counter()  # by the node at work; None counts them all
        self._waits: Counter[str | None] = Counter()
        self._stopped = Flag()
        self._worker: Worker | None = None

    def start(self) -> None:
        self._worker = ThreadWorker("GIL probe", self._watch, lambda: None)

    def stop(self) -> None:
        self._stopped.set()
        if self._worker is not None:
            self._worker.ended.wait()
            self._worker.join()

    def share(self, node: str | None = None) -> float:
        """How often a thread had to wait, of the times that this node was at work."""
        return round(self._waits[node] / max(1, self._looks[node]), 3)

    def _watch(self) -> None:
        queued = _seconds_without_a_core()
        while not self._stopped.wait(due := perf_counter() + _EVERY):
            late = perf_counter() - due
            at_work = [None, *(stage.name for stage in self._stages if any(stage.calls))]
            before, queued = queued, _seconds_without_a_core()
            self._looks.update(at_work)
            # Half of it, since the wait for a core may have run at the same time.
            interval = sys.getswitchinterval()
            if late >= interval and late - (queued - before) >= interval / 2:
                self._waits.update(at_work)


def _seconds_without_a_core() -> float:
    """How long this thread has been ready to run and not running, where the system tells."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(100).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
