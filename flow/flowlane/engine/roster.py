"""The run's streams, from waiting to ended. Only the supervisor's thread calls it."""

from collections import deque
from collections.abc import Sequence

from flowlane.engine.feed import Feed
from flowlane.engine.host import Worker
from flowlane.engine.reader import Reader
from flowlane.engine.state import State
from flowlane.errors import StreamError, describe
from flowlane.graph.spec import Place
from flowlane.graph.stream import Stream

_FAILURES_SHOWN = 5


class Roster:
    def __init__(self, streams: Sequence[Stream], state: State) -> None:
        self._state = state
        self.is_finite = bool(streams)
        self._waiting: deque[Feed] = deque()
        self._readers: list[Reader] = []
        self._failed: list[Feed] = []
        for stream in streams:
            options = state.plan.options_for(stream, Place(f"stream '{stream.name}'"))
            self._waiting.append(Feed(stream, options, state, is_only=len(streams) == 1))

    @property
    def feeds(self) -> list[Feed]:
        """Those that were started and have not been cleared away."""
        return [reader.feed for reader in self._readers]

    @property
    def workers(self) -> list[Worker]:
        return [worker for reader in self._readers for worker in reader.workers]

    def tend(self) -> bool:
        """Clear away ended streams and start waiting ones. True once none is left."""
        for reader in list(self._readers):
            if reader.feed.has_ended and all(worker.ended for worker in reader.workers):
                self._clear(reader)
        state = self._state
        state.most_open_streams = max(state.most_open_streams, len(self._waiting))
        while self._waiting:
            self._readers.append(Reader(self._waiting.popleft(), state))
        return not self._readers

    def stop_reading(self) -> None:
        for reader in self._readers:
            reader.stop()

    def end_all(self) -> None:
        for feed in self._waiting:
            feed.seal()
        for feed in (*self.feeds, *self._waiting):
            feed.end()
        for reader in list(self._readers):
            self._clear(reader)

    def _clear(self, reader: Reader) -> None:
        self._readers.remove(reader)
        for worker in reader.workers:
            worker.join()
        if reader.feed.error is not None:
            self._failed.append(reader.feed)

    def failure(self) -> StreamError | None:
        reasons = {feed.name: describe(feed.error) for feed in self._failed if feed.error}
        if not reasons:
            return None
        lines = [f"stream '{name}' failed: {reason}" for name, reason in reasons.items()]
        if len(lines) > _FAILURES_SHOWN:
            lines[_FAILURES_SHOWN:] = [f"and {len(lines) - _FAILURES_SHOWN} more streams failed"]
        error = StreamError("\n".join(lines), reasons)
        error.__cause__ = self._failed[0].error
        return error
