"""Results on their way to the caller."""

from typing import TYPE_CHECKING

from flowlane.engine.channel import Channel
from flowlane.evidence.reports import FrameReport
from flowlane.values.result import Result

if TYPE_CHECKING:
    from flowlane.engine.feed import Feed
    from flowlane.engine.stage import Message


class Results:
    """An unread result keeps its stream's credit, so a slow caller holds the file back."""

    def __init__(self) -> None:
        self._channel: Channel[tuple[Result, Feed]] = Channel()

    def put(self, message: "Message") -> None:
        report, feed = message
        if feed is None or not isinstance(report, FrameReport):
            return
        if report.result is None:
            feed.credits.give_back()
        else:
            self._channel.put((report.result, feed))

    def get(self) -> Result:
        return self._hand_over(*self._channel.get())

    async def aget(self) -> Result:
        return self._hand_over(*await self._channel.aget())

    @staticmethod
    def _hand_over(result: Result, feed: "Feed") -> Result:
        feed.credits.give_back()
        return result

    def close(self) -> None:
        self._channel.close()

    def discard(self) -> None:
        self._channel.take(len(self._channel))
