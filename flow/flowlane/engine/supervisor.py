"""A run's life, from opening its nodes to the last closed file, on one thread of its own.

The caller only sets flags and waits for others, so Ctrl-C or a cancellation cannot land in the
middle of an opening or a shutdown.
"""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from flowlane.engine.budget import thread_budget
from flowlane.engine.channel import Flag
from flowlane.engine.folder import Folder
from flowlane.engine.host import ThreadWorker, Worker
from flowlane.engine.lane import Lane, start_lane
from flowlane.engine.roster import Roster
from flowlane.engine.stage import Stage
from flowlane.engine.state import State
from flowlane.graph.plan import Plan
from flowlane.graph.stream import Stream

_READER_GRACE = 0.5  # a blocked read cannot be woken, so it is not worth a long wait


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        graph: Mapping[str, Any],
        streams: Sequence[Stream],
        *,
        out: str | os.PathLike[str] | None,
        threads: int | None,
        in_flight: int | None,
        keep_frames: bool,
        grace: float,
    ) -> None:
        folder = None if out is None else Folder(out)
        self.state = State(plan, graph, folder, threads or thread_budget(), in_flight, keep_frames)
        self.status = self.state.status
        self.roster = Roster(streams, self.state)
        self.opened = Flag()  # or failed to
        self.is_open = False
        self.worker: Worker | None = None
        self._grace = grace
        self._lanes: dict[Stage, list[Lane]] = {}
        self._abandoned: list[Worker] = []

    def start(self) -> Worker:
        if self.worker is not None:
            raise RuntimeError("a run can be entered only once; call graph.run() again")
        self.worker = ThreadWorker("supervisor", self._supervise, self.opened.set)
        return self.worker

    def _supervise(self) -> None:
        finished = False
        try:
            if self._open():
                self.is_open = True
                self.opened.set()
                finished = self._serve()
        except BaseException as error:
            self.status.fail(error)
        try:
            self._end_streams()
            self._close(finished)
        except BaseException as error:
            self.status.fail(error)
        finally:
            self.state.host.close(time.perf_counter() + self._grace)
            self.state.results.close()

    def _open(self) -> bool:
        if self.state.folder is not None:
            self.state.folder.prepare()
        # Consumers open first, to say which memory they want; observers last, to see the models.
        stages = [*reversed(self.state.stages), *self.state.observers]
        return all(self._open_stage(stage) for stage in stages)

    def _open_stage(self, stage: Stage) -> bool:
        def all_open() -> bool:
            status = self.status
            status.until(lambda: status.error or status.aborted or all(x.opened for x in lanes))
            return not (status.error or status.aborted)

        lanes = self._lanes[stage] = [start_lane(stage, 0)]
        if not all_open():
            return False
        stage.fix_lanes()
        lanes += [start_lane(stage, index) for index in range(1, stage.lanes())]
        return all_open()

    def _serve(self) -> bool:
        """True if the streams came to their own end."""
        roster, status = self.roster, self.status
        status.until(lambda: status.closing or (roster.tend() and roster.is_finite))
        return not status.closing

    def _end_streams(self) -> None:
        roster, status = self.roster, self.status

        def settled() -> bool:
            return all(feed.is_settled for feed in roster.feeds)

        if status.aborted:
            for feed in roster.feeds:
                feed.stop_after(None)
        roster.stop_reading()
        status.until(lambda: all(w.ended for w in roster.workers), min(_READER_GRACE, self._grace))
        self._abandon(roster.workers)
        for feed in roster.feeds:
            feed.end_reading(cut_short=True)
        status.until(lambda: settled() or status.aborted or status.error)
        status.until(lambda: settled() or status.aborted, self._grace)
        for feed in roster.feeds:
            feed.seal()
        self.state.ledger.run.ended = time.perf_counter()

    def _close(self, finished: bool) -> None:
        state, status = self.state, self.status
        self._close_stages(state.stages, cancel=True)
        self.roster.end_all()
        if failure := self.roster.failure():
            status.fail(failure)
        state.phase = "failed" if status.error else "finished" if finished else "stopped"
        for observer in state.observers:
            self._close_stages([observer], cancel=False)
        if status.error:
            state.phase = "failed"
        if not self._abandoned:  # freeing pinned memory would wait for the stuck thread's lock
            state.close_pools()
        if state.folder is not None:
            state.folder.remove_if_unused()

    def _close_stages(self, stages: Sequence[Stage], *, cancel: bool) -> None:
        status = self.status
        workers = [lane.worker for stage in stages for lane in self._lanes.get(stage, [])]

        def ended() -> bool:
            return all(worker.ended for worker in workers)

        for stage in stages:
            for channel in stage.channels:
                channel.close()
        # After a normal end a node may take as long as it needs to finish its files.
        status.until(lambda: ended() or status.aborted or status.error)
        if cancel:
            for worker in workers:
                worker.cancel()
        status.until(ended, self._grace)
        self._abandoned += self._abandon(workers)

    def _abandon(self, workers: Sequence[Worker]) -> list[Worker]:
        stuck = [worker for worker in workers if not worker.ended]
        for worker in workers:
            worker.join()
        for worker in stuck:
            self.state.ledger.event("thread_abandoned", "warning", {"thread": worker.name})
        return stuck
