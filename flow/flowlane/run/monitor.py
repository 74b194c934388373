"""The thread that looks after a run while it goes on, away from its frames' path."""

from collections.abc import Sequence

from flowlane.concurrency.channel import Flag
from flowlane.concurrency.clock import Clock
from flowlane.concurrency.workers import ThreadWorker, Worker
from flowlane.evidence.ledger import Ledger
from flowlane.reports.reporter import Reporter
from flowlane.run.gil import GilProbe
from flowlane.stages.lane import Lane

_EVERY = 0.04
_LONG = {"opening": 60.0, "working": 10.0, "closing": 10.0}  # seconds in one call


class Monitor:
    """Samples the GIL, has the ledger catch up, and warns of nodes that are stuck."""

    def __init__(
        self, lanes: Sequence[Lane], ledger: Ledger, reporter: Reporter, clock: Clock
    ) -> None:
        self.gil = GilProbe(lanes)
        self._lanes, self._ledger, self._reporter, self._now = lanes, ledger, reporter, clock.now
        self._warned_at: dict[tuple[str, str], float] = {}  # seconds, by node and phase
        self._stopped = Flag()
        self._worker: Worker | None = None

    def start(self) -> None:
        self._worker = ThreadWorker("monitor", self._run)

    def stop(self) -> None:
        self._stopped.set()
        if self._worker is not None:
            self._worker.ended.wait()
            self._worker.join()

    def _run(self) -> None:
        self._stopped.wait(Clock.now() + _EVERY)  # so that it has blocked once
        while not self._stopped:
            self.gil.sleep(_EVERY, self._stopped)
            self._warn_of_stuck_nodes()
            self._ledger.catch_up()

    def _warn_of_stuck_nodes(self) -> None:
        """Warn again only of a call twice as long, since a node may be slow on every frame."""
        now = self._now()
        for call in filter(None, [lane.activity for lane in self._lanes]):
            key, seconds = (call.node, call.phase), now - call.since
            if seconds >= max(_LONG[call.phase], 2 * self._warned_at.get(key, 0)):
                self._warned_at[key] = seconds
                fields = {"phase": call.phase, "seconds": round(seconds, 1)}
                place = call.node, call.stream, call.frame
                self._reporter.event("node_stuck", "warning", fields, *place)
