"""The run's streams on the driver: who reads each, and what has been heard of it."""

import math
import os
import re
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from flowlane.cluster.member import Member
from flowlane.cluster.messages import Assignment, StreamNews, pack
from flowlane.config.text import unknown
from flowlane.engine.channel import Flag
from flowlane.engine.credits import Credits
from flowlane.engine.roster import is_file, stream_error
from flowlane.engine.state import State
from flowlane.errors import GraphError, StreamError
from flowlane.evidence.reports import Event, FrameReport
from flowlane.graph.sources import Source, check_one
from flowlane.graph.stream import Stream
from flowlane.values.result import Result

if TYPE_CHECKING:
    from flowlane.engine.feed import Feed

_NAMES_A_FILE = re.compile(r"(?i)^https?://[^?]+\.(mp4|mov|mkv|avi|webm|jpe?g|png)(\?|$)")
_LOSSES_TO_RUN_ALONE, _LOSSES_TO_FAIL = 2, 3  # a file may itself be what kills its workers


class RemoteFeed:
    """What `Results` needs of a Feed, and what moving the stream takes."""

    is_request = False

    def __init__(self, source: Source, state: State, unread: deque[None], is_only: bool) -> None:
        self.source, self.name = source, source.name
        self.account = state.ledger.open_account(self.name)
        self.file_tag = None if is_only else self.account.file_tag(self.name)
        stream = source.stream
        self.is_live = bool(stream.live or stream.realtime)
        # A URL is likely a file if it is named like one. Any other must not wait for a turn.
        is_download = _NAMES_A_FILE.search(source.target) or stream.live is False
        self.is_file = bool(is_file(source) or is_download) and not self.is_endless
        self.events_heard = self.events_to_skip = 0
        self.credits, self._all_unread = Credits(), unread
        self.unread: deque[Result] = deque()
        self.ended, self.is_leaving, self.losses = Flag(), False, 0
        self._start = self.account.next_frame, self._time()

    @property
    def is_endless(self) -> bool:
        return self.is_live or self.source.stream.loop

    def release(self) -> None:
        self._all_unread.pop()

    def assignment(self) -> Assignment:
        """A file is read from its start again, which rebuilds the state of its nodes."""
        start = (self.account.next_frame, self._time()) if self.is_endless else self._start
        self.events_to_skip = 0 if self.is_endless else self.events_heard
        return Assignment(pack(self.source), self.file_tag, *start)

    def _time(self) -> float | None:
        return None if self.account.last_time is None else self.account.time_now()


class Dispatcher:
    """In the place of a Roster. Other threads call only `add` and `remove`."""

    def __init__(self, sources: Sequence[Source], state: State) -> None:
        self._sources, self._state, self._ledger = sources, state, state.ledger
        self.unread: deque[None] = deque()  # one for each report that has not been released
        self._open: dict[str, RemoteFeed] = {}
        self._files: deque[RemoteFeed] = deque()
        self._cameras: deque[RemoteFeed] = deque()
        self._leaving: list[RemoteFeed] = []
        self._failures: dict[str, BaseException] = {}
        self._count, self._is_shut = len(sources), False
        for source in sources:
            _check_portable(source)

    def enrol(self, finished: set[str]) -> None:
        is_only = len(self._sources) == 1 and not self._sources[0].is_one_of_many
        with self._ledger.lock:
            for source in self._sources:
                if source.name not in finished:
                    self._enrol(source, is_only)

    def _enrol(self, source: Source, is_only: bool) -> None:
        if is_file(source):
            source = replace(source, target=os.path.abspath(source.target))
        feed = self._open[source.name] = RemoteFeed(source, self._state, self.unread, is_only)
        (self._files if feed.is_file else self._cameras).append(feed)

    def add(self, given: Any) -> str:
        stream = given if isinstance(given, Stream) else Stream(given)
        source = check_one(stream, self._count, self._open, self._state.plan)
        _check_portable(source)
        with self._ledger.lock:
            if self._is_shut or self._state.status.closing:
                raise StreamError(f"cannot add the stream '{source.name}': the run has ended")
            if source.name in self._open:
                raise GraphError(f"the run already has a stream named '{source.name}'")
            self._count += 1
            self._enrol(source, False)
            self._ledger.note_added(source.name, self._open)
        return source.name

    def remove(self, name: str) -> Flag:
        with self._ledger.lock:
            if (feed := self._open.get(name)) is not None:
                feed.is_leaving = True
                self._leaving.append(feed)
                return feed.ended
            if name not in self._ledger.streams:
                raise GraphError(unknown("stream", name, self._open))
        (already := Flag()).set()
        return already

    def share_out(self, members: Sequence[Member]) -> bool:
        """Give waiting streams to open workers. True once a finite run has none left."""
        with self._ledger.lock:
            while self._leaving:
                self._see_off(self._leaving.pop(), members)
            while members and self._cameras:
                freest = min(members, key=lambda m: (len(m.cameras) + 1) / m.share.cpus)
                self._give(self._cameras.popleft(), freest, freest.cameras)
            while self._files and (roomy := [m for m in members if self._has_room(m, members)]):
                freest = min(roomy, key=lambda m: len(m.files | m.cameras) / m.share.cpus)
                self._give(self._files.popleft(), freest, freest.files)
            self._is_shut = bool(self._sources) and not self._open
            return self._is_shut

    def _has_room(self, member: Member, members: Sequence[Member]) -> bool:
        if not member.files:
            return True
        own = (self._open[name] for name in member.files)
        if any(feed.losses >= _LOSSES_TO_RUN_ALONE for feed in (self._files[0], *own)):
            return False
        # One more than it needs, except at the end; and many more of files that are soon over.
        since = time.monotonic() - 1
        lately = sum(moment > since for moment in member.ends)
        spare = len(self._files) > len(members)
        return len(member.files) < math.ceil(member.share.cpus / 2) + spare + lately // 3

    def _give(self, feed: RemoteFeed, member: Member, held: set[str]) -> None:
        held.add(feed.name)
        member.to_add.append(feed.assignment())
        feed.credits.issued = (member.provenance or {})["in_flight"]
        if feed.losses:
            self._ledger.event("stream_moved", "info", {"worker": member.slot}, None, feed.name)
        else:
            self._ledger.start(feed.account)

    def _see_off(self, feed: RemoteFeed, members: Sequence[Member]) -> None:
        for member in members:
            if feed.name in member.files | member.cameras:
                member.to_remove.append(feed.name)
                member.leaving.add(feed.name)
        for queue in (self._files, self._cameras):
            if feed in queue:
                queue.remove(feed)
                self._end(feed, {"state": "stopped"})

    def take_back(self, member: Member) -> None:
        """The streams of a worker that was lost."""
        with self._ledger.lock:
            for name in sorted(member.files | member.cameras, reverse=True):
                feed = self._open[name]
                feed.losses += 1
                if feed.is_leaving:
                    self._end(feed, {"state": "stopped"})
                elif feed.losses >= _LOSSES_TO_FAIL and not feed.is_endless:
                    reason = f"{feed.losses} workers died while they read it"
                    self._end(feed, {"state": "failed", "reason": reason})
                else:
                    feed.account.state = "waiting"
                    feed.is_file |= bool(feed.account.frames.read) and not feed.is_endless
                    (self._files if feed.is_file else self._cameras).appendleft(feed)

    def note(self, name: str, news: StreamNews) -> None:
        if (feed := self._open.get(name)) is not None:
            account = feed.account
            feed.is_live = account.live = feed.is_live or news.live
            account.expected_frames = news.expected_frames
            if news.state in ("running", "reconnecting"):
                account.state, account.error = news.state, news.error

    def hear_frame(self, report: FrameReport) -> None:
        with self._ledger.lock:
            feed = self._open[report.stream]
            account, result = feed.account, report.result
            if report.frame < account.next_frame and not feed.is_live:
                return  # the lost worker reported it
            account.next_frame = max(account.next_frame, report.frame + 1)
            if result is not None:
                account.last_time = result.time
                account.last_frame_at = self._ledger.origin + report.arrived_ms / 1000
            self._ledger.enter(account)
            self._ledger.settle(account, report)
            self.unread.append(None)
            self._state.publish((report, cast("Feed", feed)))

    def hear_event(self, event: Event, member: Member) -> None:
        with self._ledger.lock:
            feed = self._open.get(event.stream or "")
            if feed is not None and event.name == "stream_end" and event.node is None:
                member.files.discard(feed.name)
                member.cameras.discard(feed.name)
                member.leaving.discard(feed.name)
                member.ends.append(time.monotonic())
                self._end(feed, {**event.fields, "worker": member.slot})
                return
            if feed is not None and feed.events_to_skip:  # the lost worker told of it
                feed.events_to_skip -= 1
                return
            if feed is not None:
                feed.events_heard += 1
                feed.account.reconnects += event.name == "reconnected"
            self._ledger.announce(event)

    def _end(self, feed: RemoteFeed, fields: dict[str, Any]) -> None:
        account, has_failed = feed.account, fields["state"] == "failed"
        account.ended = time.perf_counter()
        self._ledger.restore_end(feed.name, fields)
        if has_failed and self._sources:
            self._failures[feed.name] = feed.source.error or StreamError(fields["reason"])
        fields["frames"] = account.frames.read
        self._ledger.event("stream_end", "error" if has_failed else "info", fields, None, feed.name)
        del self._open[feed.name]
        feed.ended.set()

    def end_all(self) -> None:
        with self._ledger.lock:
            self._is_shut = True
            for feed in list(self._open.values()):
                self._end(feed, {"state": "stopped"})

    def failure(self) -> StreamError | None:
        return stream_error(self._failures) if self._failures else None


def _check_portable(source: Source) -> None:
    if not source.stream.is_location:
        raise GraphError(f"the stream '{source.name}' is an iterable; Ray takes files and URLs")
    if source.target == "-":
        raise GraphError("a worker cannot read this process's standard input")
