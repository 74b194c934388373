"""A run's life when Ray's actors do the work."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, ClassVar

import ray
from msgspec import structs
from ray.exceptions import RayActorError, RayError, RayTaskError

from flowlane.cluster.connection import connected, shares
from flowlane.cluster.member import Member
from flowlane.cluster.messages import Brief, News, Piece, pack, unpack
from flowlane.cluster.settings import Ray
from flowlane.cluster.shipping import own_modules
from flowlane.cluster.state import ClusterState
from flowlane.cluster.streams import Dispatcher
from flowlane.engine.resume import is_same_model
from flowlane.engine.supervisor import Supervisor
from flowlane.errors import ClusterError, GraphError, OutputError
from flowlane.evidence.reports import Event, FrameReport
from flowlane.graph.plan import Plan
from flowlane.graph.sources import Source

_LOOK_EVERY = 0.1
_PATIENCE = 30.0  # for a worker to open, before the run goes on without it
_MOST_FAILED_STARTS = 3
_MOST_UNREAD, _MOST_UNREAD_IMAGES = 1024, 16
_ABORT_SECONDS = 5.0


class Driver(Supervisor):
    state: ClusterState
    _state_kind: ClassVar[type[ClusterState]] = ClusterState

    def __init__(
        self,
        settings: Ray,
        plan: Plan,
        graph: Mapping[str, Any],
        sources: Sequence[Source],
        **limits: Any,
    ) -> None:
        super().__init__(plan, graph, sources, **limits)
        self._settings, self._threads, self._shares_cores = settings, limits["threads"], False
        self.streams = self._dispatcher = Dispatcher(sources, self.state)
        self.desk.refusal = "a run on Ray takes no requests; serve from a local run"
        self._members: list[Member] = []
        self._cluster = ExitStack()
        self._failed_starts = 0
        self._drafts: dict[tuple[int, str], Path] = {}
        try:
            packed = pack(replace(plan, observers=[]))
        except Exception as error:
            raise GraphError(f"the graph cannot be sent to Ray's workers: {error}") from None
        kept = limits["in_flight"], limits["keep_frames"], limits["grace"]
        has_folder = limits["folder"] is not None
        self._brief = Brief(own_modules(plan), packed, os.getcwd(), has_folder, *kept)

    def _open_nodes(self) -> bool:
        self._cluster.enter_context(connected(self._settings.address))
        wanted = shares(self._settings, self._threads, len(self._sources) or math.inf)
        origin = self.state.ledger.origin
        self._members = [Member(n, share, self._brief, origin) for n, share in enumerate(wanted)]
        last = math.inf
        while not self.status.closing and time.monotonic() < last:
            self._listen(None)
            if len(self._working()) == len(self._members):
                break
            if self._working():
                last = min(last, time.monotonic() + _PATIENCE)
        return bool(self._working()) and not (self.status.error or self.status.aborted)

    def _working(self) -> list[Member]:
        return [member for member in self._members if member.provenance is not None]

    def _serve(self) -> bool:
        while not (self.status.closing or self._dispatcher.share_out(self._working())):
            self._listen(None)
        return not self.status.closing

    def _end_streams(self) -> None:
        last = math.inf
        with self._cluster:
            try:
                while self._working() and time.monotonic() < last:
                    if self.status.aborted or not self.is_open:
                        last = min(last, time.monotonic() + _ABORT_SECONDS)
                    self._listen("close" if last == math.inf else "abort")
                self.state.ledger.end()
            finally:
                for member in self._members:
                    member.kill()
                for draft in self._drafts.values():
                    draft.unlink(missing_ok=True)

    def _listen(self, ending: str | None) -> None:
        """Take what answers there are, or wait a moment for one."""
        by_call = {member.call: member for member in self._members}
        answered, _ = ray.wait(list(by_call), timeout=_LOOK_EVERY)
        if answered and len(by_call) > 1:
            answered, _ = ray.wait(list(by_call), num_returns=len(by_call), timeout=0)
        most = _MOST_UNREAD_IMAGES if self.state.keep_frames else _MOST_UNREAD
        for member in (by_call[call] for call in answered):
            wants_mail = bool(ending or member.leaving) or len(self._dispatcher.unread) < most
            was_open = member.provenance is not None
            try:
                news = member.advance(ending, wants_mail=wants_mail)
            except RayError as error:
                self._lose(member, error, replace_it=ending is None)
            except Exception:
                self._dismiss(member)
                raise
            else:
                if news is not None:
                    self._hear(member, news)
                elif member.provenance is not None and not was_open:
                    self._welcome(member, member.provenance)
        self._warn_of_the_late()

    def _welcome(self, member: Member, header: dict[str, Any]) -> None:
        models, self._failed_starts = self.state.ledger.models, 0
        for node, facts in header["models"].items():
            if not is_same_model(models.setdefault(node, facts), facts):
                raise ClusterError(f"the workers have different models for node '{node}'")
        self.state.headers[member.slot] = header

    def _warn_of_the_late(self) -> None:
        for member in self._members:
            if member.provenance is None and time.monotonic() > member.asked_at + _PATIENCE:
                member.asked_at = math.inf  # so that it is said once
                fields = {"worker": member.slot, **member.share._asdict()}
                self.state.ledger.event("worker_awaited", "warning", fields)

    def _dismiss(self, member: Member) -> None:
        member.kill()
        self._members.remove(member)
        for key in [key for key in self._drafts if key[0] == member.slot]:
            self._drafts.pop(key).unlink(missing_ok=True)

    def _lose(self, member: Member, error: RayError, *, replace_it: bool) -> None:
        self._dismiss(member)
        lines = [line for line in str(error).splitlines() if line.strip()] or [repr(error)]
        if isinstance(error, RayTaskError):  # a fault of ours, which another worker would have too
            raise ClusterError(f"a worker failed: {lines[-1]}") from error
        self._failed_starts += member.provenance is None
        could_not_begin = isinstance(error, RayActorError) and error.actor_init_failed
        if could_not_begin or self._failed_starts >= _MOST_FAILED_STARTS:
            hint = "every machine needs this version of Flowlane"
            raise ClusterError(f"workers die as they start ({hint}): {lines[-1]}") from error
        streams = sorted(member.files | member.cameras)
        fields = {"worker": member.slot, "reason": lines[0], "streams": streams}
        self.state.ledger.event("worker_lost", "warning", fields)
        self._dispatcher.take_back(member)
        if replace_it:
            origin = self.state.ledger.origin
            self._members.append(Member(member.slot, member.share, self._brief, origin))

    def _hear(self, member: Member, news: News) -> None:
        state, dispatcher = self.state, self._dispatcher
        for name, stream in news.streams.items():
            dispatcher.note(name, stream)
        offsets = {name: state.lanes_before(member.slot, name) for name in state.gauges()}
        for item in (item for letter in news.mail for item in unpack(letter)):
            if isinstance(item, FrameReport):
                dispatcher.hear_frame(_with_lanes_after(offsets, item))
            elif isinstance(item, Event):
                dispatcher.hear_event(item, member)
            else:
                self._keep(item, member.slot)
        if news.load is not None:
            state.cpu_seconds += news.load.cpu_seconds - member.cpu_counted
            state.loads[member.slot], member.cpu_counted = news.load, news.load.cpu_seconds
        if news.error is not None:
            self.status.fail(news.error)
        if news.has_ended:
            self._dismiss(member)

    def _keep(self, piece: Piece, slot: int) -> None:
        """A file gets its name only once it is whole."""
        folder, name = self.state.folder, PurePath(piece.name)
        assert folder is not None
        if not piece.is_a_streams and len(self.state.headers) > 1:  # each worker writes its own
            name = name.with_stem(f"{name.stem}.worker-{slot}")
        path, key = folder.file(name.name, None), (slot, piece.name)
        try:
            mode = "ab" if key in self._drafts else "wb"
            with self._drafts.setdefault(key, path.with_name(f".{name}.tmp")).open(mode) as file:
                file.write(piece.content)
            if not piece.content:
                self._drafts.pop(key).replace(path)
        except OSError as error:
            raise OutputError(f"cannot write '{path}': {error.strerror}") from None


def _with_lanes_after(offsets: Mapping[str, int], report: FrameReport) -> FrameReport:
    """So that no two workers' lanes have one number."""
    stages = {
        name: structs.replace(timing, lane=timing.lane + offsets[name])
        for name, timing in report.stages.items()
    }
    return structs.replace(report, stages=stages)
