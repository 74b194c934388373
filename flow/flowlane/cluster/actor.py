"""A worker: an ordinary run in a Ray actor, whose only observer mails everything to the driver."""

import logging
import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from flowlane.cluster.messages import Brief, Load, News, Orders, Piece, StreamNews, pack, unpack
from flowlane.cluster.shipping import install
from flowlane.engine.folder import Folder
from flowlane.engine.run import Run
from flowlane.engine.supervisor import Supervisor
from flowlane.errors import ClusterError, FlowlaneError, describe
from flowlane.evidence.reports import Event, FrameReport
from flowlane.graph.node import node
from flowlane.graph.spec import NodeSpec, Place
from flowlane.graph.step import check_node

_GATHER_SECONDS = 0.05  # a call through Ray costs about a millisecond
_LOAD_EVERY = 1.0
_MOST_MAIL = 16_000_000  # bytes; past this the worker's files wait for the driver
_PIECE = 4_000_000


class _Scratch(Folder):
    """Stands in for the run's folder, and knows which files are each stream's."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, resume=False)
        self.of_stream: dict[str | None, set[Path]] = defaultdict(set)

    def file(self, name: str, stream: str | None) -> Path:
        self.of_stream[stream].add(path := super().file(name, stream))
        return path


class Actor:
    def __init__(self) -> None:
        logging.getLogger("flowlane").disabled = True  # the driver logs each event
        self._mail: list[bytes] = []
        self._size, self._has_room = 0, threading.Condition()
        self._tags: dict[str, str | None] = {}  # of the streams that have not ended
        self._has_ended = threading.Event()
        self._load_due = 0.0

    def clock(self) -> float:
        return time.perf_counter()

    def open(self, brief: Brief, threads: int, origin: float) -> dict[str, Any] | BaseException:
        """Returns the run's provenance. An error is returned too, or Ray would rewrite it."""
        rays = ray.get_runtime_context().get_temp_dir()  # a killed worker's stays, with Ray's logs
        self._home = Path(tempfile.mkdtemp(prefix="flowlane-worker-", dir=rays))
        try:
            self._enter(brief, threads, origin)
        except Exception as error:
            shutil.rmtree(self._home)
            is_ours = isinstance(error, FlowlaneError)
            return error if is_ours else ClusterError(f"a worker cannot start: {describe(error)}")
        self._cpu_at_start = time.process_time()
        threading.Thread(target=self._run_to_the_end, name="flowlane worker", daemon=True).start()
        return self._state.provenance()

    def _enter(self, brief: Brief, threads: int, origin: float) -> None:
        install(brief.modules, self._home / "modules")
        with suppress(OSError):  # relative paths then fail by their names
            os.chdir(brief.directory)
        forward = node(observer=True, batched=True)(lambda reports: self._forward(reports))
        mailer = check_node(NodeSpec("ray", forward, (), {}, {}, Place("the worker")), {})
        self._folder = _Scratch(self._home / "out") if brief.has_folder else None
        self._supervisor = Supervisor(
            replace(unpack(brief.plan), observers=[mailer]),
            {},
            [],
            folder=self._folder,
            threads=threads,
            in_flight=brief.in_flight,
            keep_frames=brief.keep_frames,
            grace=brief.grace,
            max_requests=1,
        )
        self._state = self._supervisor.state
        self._state.ledger.origin = origin
        self._run = Run(self._supervisor).__enter__()

    def _run_to_the_end(self) -> None:
        try:
            with suppress(FlowlaneError):  # it goes to the driver with the next news
                self._run.wait()
            for path in sorted(self._home.glob("out/*")):
                self._mail_file(path, is_a_streams=False)
        except Exception as error:
            self._state.status.fail(ClusterError(f"a worker failed: {describe(error)}"))
        finally:
            shutil.rmtree(self._home, ignore_errors=True)
            self._has_ended.set()

    def _forward(self, reports: list[FrameReport | Event]) -> None:
        for event in (report for report in reports if isinstance(report, Event)):
            if event.name == "stream_end" and event.node is None:
                # Its files go first, so that a stream that has ended never lacks them.
                tag = self._tags.pop(event.stream or "", None)
                for path in self._folder.of_stream.pop(tag, ()) if self._folder and tag else ():
                    self._mail_file(path, is_a_streams=True)
        try:
            letter = pack(reports)
        except Exception as error:
            raise ClusterError(f"an output cannot be sent from a worker: {error}") from None
        self._post(letter)

    def _mail_file(self, path: Path, *, is_a_streams: bool) -> None:
        if path.is_file():
            with path.open("rb") as file:
                while content := file.read(_PIECE):
                    self._post(pack([Piece(path.name, content, is_a_streams)]))
            self._post(pack([Piece(path.name, b"", is_a_streams)]))
            path.unlink()

    def _post(self, letter: bytes) -> None:
        with self._has_room:
            self._has_room.wait_for(lambda: self._size < _MOST_MAIL)
            self._mail.append(letter)
            self._size += len(letter)

    def exchange(self, orders: Orders) -> News:
        self._obey(orders)
        if self._size < _MOST_MAIL or not orders.wants_mail:
            self._has_ended.wait(_GATHER_SECONDS)
        has_ended, mail = self._has_ended.is_set() and orders.wants_mail, []
        # Before the mail is taken, so that no stream's news is older than its last letter says.
        accounts = {name: self._state.ledger.streams.get(name) for name in self._tags.copy()}
        streams = {
            name: StreamNews(a.state, a.error, a.live, a.expected_frames)
            for name, a in accounts.items()
            if a is not None
        }
        if orders.wants_mail:
            with self._has_room:
                mail, self._mail, self._size = self._mail, [], 0
                self._has_room.notify_all()
        return News(mail, streams, self._load(has_ended), self._state.status.error, has_ended)

    def _obey(self, orders: Orders) -> None:
        roster, status = self._supervisor.roster, self._state.status
        for assignment in orders.add:
            source = unpack(assignment.source)
            with self._state.ledger.lock, suppress(FlowlaneError):  # when the run has failed
                feed = roster.add_checked(source)
                self._tags[source.name] = feed.file_tag = assignment.file_tag
                account = feed.account
                account.next_frame, account.last_time = assignment.first_frame, assignment.time
                account.last_frame_at = time.perf_counter()
        for name in orders.remove:
            with suppress(FlowlaneError):
                roster.remove(name)
        if orders.ending == "abort":
            self._supervisor.hurry()
        elif orders.ending == "close":
            status.close()

    def _load(self, is_last: bool) -> Load | None:
        if time.monotonic() < self._load_due and not is_last:
            return None
        state, self._load_due = self._state, time.monotonic() + _LOAD_EVERY
        used = time.process_time() - self._cpu_at_start
        return Load(state.gauges(), state.pools(), state.gil.share(), used)
