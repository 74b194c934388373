"""What files and requests have in common: their frames wait for their turn, and none is lost."""

from contextlib import suppress

from flowlane.concurrency.channel import Channel, Closed
from flowlane.stages.packet import Packet
from flowlane.streams.policy import Policy, Share
from flowlane.streams.scheduler import Scheduler
from flowlane.streams.stream import OpenStream


class LosslessPolicy(Policy):
    """A policy whose reading thread blocks until its frame is admitted."""

    stream: OpenStream

    def __init__(self, stream: OpenStream, scheduler: Scheduler, share: Share) -> None:
        self.stream, self.share, self._scheduler = stream, share, scheduler
        self._admissions: Channel[None] = Channel()
        self._waiting: Packet | None = None

    def wait_for_admission(self, packet: Packet) -> None:
        with self._scheduler.lock:
            if self.stream.is_stopping:
                return
            self._waiting = packet
            self._scheduler.ask(self)
        with suppress(Closed):
            self._admissions.get()
        self._waiting = None

    def admit(self, now: float) -> bool:
        if self._waiting is not None:
            self._waiting.is_inside = True  # already, or the next frame would get the same lane
        self._admissions.put(None)
        return True

    def inside(self) -> list[Packet]:
        return self.stream.inside()

    def drop_stale(self, before: float) -> None:
        """Keep the frame, however long it has waited."""

    def stop(self) -> None:
        self._admissions.close()
