"""What all parts of one run share."""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from flowlane.engine.channel import Channel
from flowlane.engine.each import EachStage
from flowlane.engine.folder import Folder
from flowlane.engine.gate import Gate
from flowlane.engine.gil import GilProbe
from flowlane.engine.host import Host, Worker
from flowlane.engine.results import Results
from flowlane.engine.stage import Message, ObserverStage, OrderedStage, Outlet, SourceStage, Stage
from flowlane.errors import DeviceError, FlowlaneError, describe
from flowlane.evidence.ledger import Ledger
from flowlane.evidence.machine import describe_machine, library_versions
from flowlane.evidence.plain import as_json
from flowlane.evidence.summary import FORMAT_VERSION, PoolSummary, RunState, Summary
from flowlane.evidence.tally import Gauges
from flowlane.graph.plan import Plan
from flowlane.memory.pool import trim_heap


class RunStatus:
    """How the run is to end. Setting any of it takes no lock, so a signal handler may."""

    def __init__(self) -> None:
        self.closing = False  # read no more, and finish the frames in flight
        self.aborted = False  # and drop those too
        self.error: BaseException | None = None
        self._nudges: Channel[None] = Channel()

    def close(self) -> None:
        self.closing = True
        self.nudge()

    def abort(self) -> None:
        self.aborted = True
        self.close()

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.close()

    def nudge(self) -> None:
        """Have the supervisor look at whatever it is waiting for."""
        self._nudges.put(None)

    def until(self, done: Callable[[], object], seconds: float | None = None) -> bool:
        """For the supervisor alone: wait for a condition whose changes come with a nudge."""
        deadline = None if seconds is None else time.perf_counter() + seconds
        while not done():
            if not self.wait(deadline):
                return False
        return True

    def wait(self, deadline: float | None) -> bool:
        """For the supervisor alone: wait for a nudge."""
        try:
            self._nudges.get(deadline)
        except TimeoutError:
            return False
        self._nudges.take(len(self._nudges))
        return True


class State:
    def __init__(
        self,
        plan: Plan,
        graph: Mapping[str, Any],
        folder: Folder | None,
        threads: int,
        in_flight: int | None,
        keep_frames: bool,
        grace: float,
    ) -> None:
        self.plan, self.folder, self.threads, self.keep_frames = plan, folder, threads, keep_frames
        self.grace = grace
        self.status = RunStatus()
        self.host = Host()
        self.results = Results()
        self.phase: RunState = "running"
        self.most_open_streams = 1
        self.has_fixed_credits = in_flight is not None
        self._graph, self._in_flight = graph, in_flight
        self._started = datetime.now(UTC)

        self.publish: Callable[[Message], None] = self.results.put
        self.observers: list[ObserverStage] = []
        # Observers are chained ahead of the caller, so a result is on record before it is seen.
        for step in reversed(plan.observers):
            observer = ObserverStage(step, self, self.publish)
            self.observers.insert(0, observer)
            self.publish = observer.observe
        self.source = SourceStage(plan.source, self) if plan.source else None
        self.stages, self.entry = _wired(plan, self, self.source)
        self.gate = Gate(self.stages)
        self.gil = GilProbe(self.stages)
        self._timed: list[Stage] = [*filter(None, [self.source]), *self.stages]
        self.ledger = Ledger(
            [stage.name for stage in self._timed], lambda event: self.publish((event, None))
        )

    def in_flight(self) -> int:
        """A stream's credits: enough to fill every lane, with a frame waiting and one read."""
        return self._in_flight or 2 + sum(stage.frames_at_once() for stage in self.stages)

    def pools(self) -> dict[str, PoolSummary]:
        return {name: pool.summary() for s in self._timed for name, pool in s.pools().items()}

    def gauges(self) -> dict[str, Gauges]:
        return {
            stage.name: Gauges(stage.lanes(), stage.queued(), self.gil.share(stage.name))
            for stage in self._timed
        }

    def summary(self) -> Summary:
        error = describe(self.status.error) if self.status.error else None
        return self.ledger.summary(self.phase, error, self.gauges(), self.pools(), self.gil.share())

    def provenance(self) -> dict[str, Any]:
        models = self.ledger.models
        return {
            "version": FORMAT_VERSION,
            "started": self._started.isoformat(timespec="milliseconds"),
            "graph": as_json(self._graph),
            "models": as_json(models),
            "providers": {name: facts["provider"] for name, facts in models.items()},
            "threads": self.threads,
            "in_flight": self.in_flight(),
            "stages": as_json({stage.name: stage.facts() for stage in self._timed}),
            "machine": describe_machine(),
            "libraries": library_versions(),
        }

    def unobserved(self) -> int:
        return sum(observer.queued() for observer in self.observers)

    def abandon(self, workers: Sequence[Worker]) -> list[Worker]:
        """Join the workers that have ended, and name those that have not."""
        stuck = [worker for worker in workers if not worker.ended]
        for worker in workers:
            worker.join()
        for worker in stuck:
            self.ledger.event("thread_abandoned", "warning", {"thread": worker.name})
        return stuck

    def shed_memory(self) -> None:
        """For a run that has no stream left, and may stay so for long."""
        if not any(call for stage in self.stages for call in stage.calls):
            self.close_pools()
            trim_heap()

    def close_pools(self) -> None:
        for stage in (*self._timed, *self.observers):
            for pool in stage.pools().values():
                try:
                    pool.close()
                except DeviceError as error:  # a device that has failed refuses to free, too
                    self.status.fail(FlowlaneError(f"cannot free memory: {describe(error)}"))


def _wired(plan: Plan, state: State, source: Stage | None) -> tuple[Sequence[Stage], Outlet]:
    """The graph's stages wired together, and the outlet that a stream's items enter by."""
    entry = source.outlet if source else Outlet()
    outlets = {source.name: entry} if source else {}
    stages = []
    for step in plan.steps:
        kind = EachStage if step.each else OrderedStage if step.info.per_stream else Stage
        stage = kind(step, state)
        for slot, outlet in enumerate([outlets[name] for name in step.spec.inputs] or [entry]):
            outlet.consumers.append((stage, slot))
        outlets[step.name] = stage.outlet
        stages.append(stage)
    return stages, entry
