"""A run's life, from opening its nodes to the last closed file, on one thread of its own.

The caller only sets flags and waits for others, so Ctrl-C or a cancellation cannot land in the
middle of an opening or a shutdown.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from flowlane.engine.budget import thread_budget
from flowlane.engine.channel import Flag
from flowlane.engine.cores import CORES
from flowlane.engine.folder import Folder
from flowlane.engine.host import ThreadWorker, Worker
from flowlane.engine.lane import Lane, start_lane
from flowlane.engine.reader import READER_GRACE
from flowlane.engine.requests import Desk
from flowlane.engine.resume import EarlierRun
from flowlane.engine.roster import Roster, Streams, stream_error
from flowlane.engine.stage import Stage
from flowlane.engine.state import State
from flowlane.graph.plan import Plan
from flowlane.graph.sources import Source

_HURRIED_GRACE = 0.5
_LOOK_EVERY = 0.1  # for a node that is stuck, while frames drain


class Supervisor:
    _state_kind: ClassVar[type[State]] = State

    def __init__(
        self,
        plan: Plan,
        graph: Mapping[str, Any],
        sources: Sequence[Source],
        *,
        folder: Folder | None,
        threads: int | None,
        in_flight: int | None,
        keep_frames: bool,
        grace: float,
        max_requests: int,
    ) -> None:
        self._shares_cores = threads is None
        threads = threads or thread_budget()
        self.state = self._state_kind(plan, graph, folder, threads, in_flight, keep_frames, grace)
        self.status = self.state.status
        self.desk = Desk(self.state, max_requests)
        self.roster = Roster(sources, self.state, self.desk)
        self.streams: Streams = self.roster
        self._sources = sources
        self.opened = Flag()  # or failed to
        self.is_open = False
        self.worker: Worker | None = None
        self._lanes: dict[Stage, list[Lane]] = {}
        self._abandoned: list[Worker] = []

    def start(self, first: Callable[[], None] = lambda: None) -> Worker:
        if self.worker is not None:
            raise RuntimeError("a run can be entered only once; call graph.run() again")
        first()
        self.worker = ThreadWorker("supervisor", self._supervise, self.opened.set)
        return self.worker

    def hurry(self) -> None:
        """Drop the frames in flight, and hardly wait for busy nodes."""
        self.state.grace = min(self.state.grace, _HURRIED_GRACE)
        self.status.abort()

    def _supervise(self) -> None:
        finished = False
        if self._shares_cores:
            CORES.join(self.state, self.state.threads)
        try:
            if self._open():
                self.is_open = True
                self.state.gil.start()
                self.opened.set()
                finished = self._serve()
        except BaseException as error:
            self.status.fail(error)
        try:
            self._end_streams()
        except BaseException as error:
            self.status.fail(error)
        try:
            self._close(finished)
        except BaseException as error:
            self.status.fail(error)
        finally:
            CORES.leave(self.state)
            self.state.gil.stop()
            self.state.host.close(time.perf_counter() + self.state.grace)
            if self.state.folder is not None:
                self.state.folder.release()
            self.state.results.close()
            for request in self.desk.requests:
                request.answered.set()

    def _open(self) -> bool:
        state, sources, earlier = self.state, self._sources, None
        if sources and all(source.error for source in sources):  # so load no model for nothing
            raise stream_error({source.name: source.error for source in sources if source.error})
        if state.folder is not None:
            state.folder.prepare()
            if state.folder.is_resumed:
                earlier = EarlierRun(state.folder.path, state.folder.shown, sources)
                state.ledger.origin -= earlier.last_ms / 1000
        if not self._open_nodes():
            return False
        if earlier is not None:
            earlier.check_same(state.provenance())
            earlier.take_over(state.ledger)
            state.ledger.event("resumed", "info", {"skipped": len(earlier.finished)})
        self.streams.enrol(earlier.finished if earlier else set())
        return all(map(self._open_stage, state.observers))  # last, to see the models

    def _open_nodes(self) -> bool:
        """Consumers first, to say which memory they want."""
        return all(map(self._open_stage, reversed(self.state.stages)))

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
        while not (status.closing or roster.tend()):
            with self.state.ledger.lock:
                due = self.state.gate.admit()
            status.wait(min(due, roster.due))
        return not status.closing

    def _end_streams(self) -> None:
        roster, status, desk = self.roster, self.status, self.desk

        def settled() -> bool:
            with self.state.ledger.lock:
                self.state.gate.admit()  # a request may wait there still
            return all(feed.is_settled for feed in (*roster.feeds, *desk.requests))

        desk.shut()
        if status.aborted:
            desk.drop_all()
            for feed in roster.feeds:
                feed.stop_after(None)
        roster.stop_reading()
        status.until(
            lambda: all(w.ended for w in roster.workers), min(READER_GRACE, self.state.grace)
        )
        self.state.abandon(roster.workers)
        for feed in roster.feeds:
            feed.end_reading(cut_short=True)
        since = time.perf_counter()
        while not status.until(lambda: settled() or status.aborted or status.error, _LOOK_EVERY):
            calls = [call for stage in self.state.stages for call in stage.calls if call]
            if calls and time.perf_counter() > max(since, min(calls)[0]) + self.state.grace:
                self.hurry()
        is_whole = settled()
        desk.drop_all()
        status.until(lambda: settled() or status.aborted, self.state.grace)
        for feed in (*roster.feeds, *desk.requests):
            feed.seal()
        desk.end(is_whole=is_whole and not status.aborted)
        self.state.ledger.end()

    def _close(self, finished: bool) -> None:
        state, status = self.state, self.status
        self._close_stages(state.stages, cancel=True)
        self.streams.end_all()
        if failure := self.streams.failure():
            status.fail(failure)
        state.phase = "finished" if finished else "stopped"
        for observer in state.observers:
            state.phase = "failed" if status.error else state.phase
            state.publish = observer.onward  # for what is still to be said about this one
            self._close_stages([observer], cancel=False)
            observer.step_aside()
        if status.error:
            state.phase = "failed"
        if not self._abandoned:  # freeing pinned memory would wait for the stuck thread's lock
            state.close_pools()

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
        status.until(ended, self.state.grace)
        self._abandoned += self.state.abandon(workers)
