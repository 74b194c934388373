"""All the lanes of a run: starting them, waiting for them, and giving up on stuck ones."""

import time
from collections.abc import Callable, Iterable, Sequence

from flowlane.concurrency.clock import Clock
from flowlane.concurrency.host import HostLoop
from flowlane.concurrency.lifecycle import HURRIED_GRACE, Lifecycle
from flowlane.concurrency.workers import Worker
from flowlane.reports.reporter import Reporter
from flowlane.stages.lane import Activity, Lane
from flowlane.stages.node import Node

_LOOK_EVERY = 0.05  # for a stuck lane, once the run is closing


class Lanes:
    """The run's lanes. Only its supervisor calls these methods."""

    def __init__(
        self, clock: Clock, lifecycle: Lifecycle, host: HostLoop, reporter: Reporter
    ) -> None:
        self.all: list[Lane] = []
        self.has_abandoned = False
        self._clock, self._lifecycle, self._host, self._reporter = clock, lifecycle, host, reporter
        self._first_seen: dict[Lane, tuple[Activity, float]] = {}

    def add(self, first: Node, index: int) -> Lane:
        self.all.append(Lane(first, index, self._clock, self._lifecycle, self._host))
        return self.all[-1]

    def open(self, node: Node, lanes: Sequence[Lane]) -> bool:
        """Open a node on these lanes. Return False if the run failed or was stopped meanwhile."""
        for lane in lanes:
            lane.open(node)
        self.wait_for(lambda: all(node in lane.opened for lane in lanes), lanes)
        return not self._lifecycle.is_cut_short

    def wait_for(self, condition: Callable[[], object], lanes: Sequence[Lane]) -> None:
        """Wait for the condition, and hurry a closing run in which one of these lanes is stuck."""
        if not self._wait_unless(condition, lambda: any(map(self._is_stuck, lanes))):
            self._lifecycle.hurry()

    def close(self, lanes: Sequence[Lane], *, cancel: bool) -> None:
        """Wait for lanes whose queues are closed, and abandon those that do not end."""

        def have_ended() -> bool:
            return all(lane.worker.ended for lane in lanes)

        def the_rest_are_stuck() -> bool:
            stuck = set(filter(self._is_stuck, lanes))
            return all(lane.worker.ended or lane in stuck for lane in lanes)

        for lane in lanes:
            lane.close()
        # After a normal end a node may take as long as it needs to finish its files.
        is_stuck = not self._wait_unless(have_ended, the_rest_are_stuck)
        for lane in lanes if cancel or is_stuck else ():
            lane.worker.cancel()
        grace = self._lifecycle.grace
        self._lifecycle.wait_for(have_ended, min(grace, HURRIED_GRACE) if is_stuck else grace)
        for lane in lanes:
            if activity := lane.activity:  # a fused lane is named after the node that holds it up
                lane.worker.name = f"{activity.node}[{lane.index}]"
        self.has_abandoned |= abandon([lane.worker for lane in lanes], self._reporter)

    def _wait_unless(self, condition: Callable[[], object], is_stuck: Callable[[], bool]) -> bool:
        """Wait for the condition or the run's failure. Return False if it closes and is stuck."""
        lifecycle = self._lifecycle
        while not lifecycle.wait_for(lambda: condition() or lifecycle.is_cut_short, _LOOK_EVERY):
            if lifecycle.closing and is_stuck():
                return False
        return True

    def _is_stuck(self, lane: Lane) -> bool:
        """Tell whether the lane has been in one call for all of the grace since we first looked."""
        if (activity := lane.activity) is None:
            return False
        if lane not in self._first_seen or self._first_seen[lane][0] is not activity:
            self._first_seen[lane] = activity, time.perf_counter()
        return time.perf_counter() > self._first_seen[lane][1] + self._lifecycle.grace


def abandon(workers: Iterable[Worker], reporter: Reporter) -> bool:
    """Join the workers that have ended, and name the others. Return True if there are any."""
    stuck = []
    for worker in workers:
        if worker.ended:
            worker.join()
        else:
            stuck.append(worker)
            reporter.event("thread_abandoned", "warning", {"thread": worker.name})
    return bool(stuck)
