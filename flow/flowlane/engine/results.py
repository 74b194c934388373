"""Results on their way to the caller."""

import threading
from typing import TYPE_CHECKING, cast

from flowlane.engine.channel import Channel
from flowlane.evidence.reports import FrameReport
from flowlane.values.result import Result

if TYPE_CHECKING:
    from flowlane.engine.feed import Feed
    from flowlane.engine.requests import Request
    from flowlane.engine.stage import Message


class Results:
    """A file's unread result keeps its credit, so a slow caller holds the file back. A live
    stream's wait in a short queue of their own, where the newest displaces the oldest."""

    def __init__(self) -> None:
        self._channel: Channel[tuple[Result | None, Feed]] = Channel()
        self._lock = threading.Lock()

    def put(self, message: "Message") -> None:
        report, feed = message
        if feed is None or not isinstance(report, FrameReport):
            return
        if feed.is_request:
            cast("Request", feed).answer(report)
            return
        if report.result is not None and not feed.is_live:
            self._channel.put((report.result, feed))
            return
        if report.result is not None:
            with self._lock:
                feed.unread.append(report.result)
                if len(feed.unread) > feed.credits.issued:
                    feed.unread.popleft()
                    feed.account.displaced += 1
                else:
                    self._channel.put((None, feed))
        feed.release()

    def get(self) -> Result:
        return self._hand_over(*self._channel.get())

    async def aget(self) -> Result:
        return self._hand_over(*await self._channel.aget())

    def _hand_over(self, result: Result | None, feed: "Feed") -> Result:
        if result is not None:
            feed.release()
            return result
        with self._lock:
            return feed.unread.popleft()

    def close(self) -> None:
        self._channel.close()

    def discard(self) -> None:
        for _, feed in self._channel.take(len(self._channel)):
            feed.unread.clear()
