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
    """It sleeps, and sees whether it then has to wait for the GIL for a good while."""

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
        self._stopped.wait(perf_counter() + _EVERY)  # so that it has blocked once
        while True:
            before = _times_blocked()
            if self._stopped.wait(due := perf_counter() + _EVERY):
                return
            # A holder yields after the switch interval, or sooner if another thread asked first.
            is_late = perf_counter() - due >= sys.getswitchinterval() / 4
            # Waiting for a core makes it late too, but only the GIL blocks it a second time.
            was_blocked = not before or _times_blocked() - before > 1
            at_work = [None, *(stage.name for stage in self._stages if any(stage.calls))]
            self._looks.update(at_work)
            if is_late and was_blocked:
                self._waits.update(at_work)


def _times_blocked() -> int:
    """For this thread, or 0 where the system does not tell."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
