"""A stream's credits: the only bound on what it has in the graph's channels."""

from collections.abc import Mapping

from flowlane.engine.channel import Channel, Closed
from flowlane.evidence.reports import StageTiming

_TRIVIAL_MS = 0.05  # of work on a frame in all, which is about what one change of thread costs
_EXTRA = 64
_REVIEW_EVERY = 16


class Credits:
    """While frames take next to no work a stream gets extra credits, so that each lane serves
    many for one wake-up. They add about 3 ms of queued work at most, and go when work grows."""

    def __init__(self) -> None:
        self.latest: Mapping[str, StageTiming] | None = None  # of the last frame to settle
        self._tokens: Channel[None] = Channel()
        self.issued = 0
        self._may_grow = False
        self._extra = self._wanted = self._taken = 0

    def issue(self, count: int, *, may_grow: bool) -> None:
        self.issued, self._may_grow = count, may_grow
        for _ in range(count):
            self.give_back()

    def give_back(self) -> None:
        self._tokens.put(None)

    def in_use(self) -> int:
        return self.issued + self._extra - len(self._tokens)

    def try_take(self) -> bool:
        return bool(self._tokens.take(1))

    def take(self) -> None:
        """For the stream's own thread: wait for a credit, or for `close`."""
        self._taken += 1
        if self._may_grow and self.latest is not None and not self._taken % _REVIEW_EVERY:
            is_trivial = sum([timing.work_ms for timing in self.latest.values()]) < _TRIVIAL_MS
            self._wanted = _EXTRA if is_trivial else 0
        if self._extra < self._wanted:
            self._extra += 1
            return
        try:
            self._tokens.get()
            while self._extra > self._wanted:
                self._tokens.get()
                self._extra -= 1
        except Closed:
            pass

    def close(self) -> None:
        self._tokens.close()
