"""The interface behind which files, cameras and requests differ."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from flowlane.reports.frames import FrameReport
from flowlane.stages.packet import Packet, StreamHandle


@dataclass
class Share:
    """A place in the scheduler's round: whoever was admitted longest ago goes first."""

    admitted_at: float = 0.0


class Policy(ABC):
    """What happens to a stream's frames while the graph is busy, and to its results.

    All but `deliver` are called with the scheduler's lock held.
    """

    stream: StreamHandle
    share: Share

    @abstractmethod
    def admit(self, now: float) -> bool:
        """Admit the stream's waiting frame. Return False if it has no credit left."""

    @abstractmethod
    def inside(self) -> list[Packet]:
        """Return the stream's admitted frames that stages still have to work on."""

    @abstractmethod
    def drop_stale(self, before: float) -> None:
        """Drop a waiting frame that arrived before this moment, if nothing will replace it."""

    @abstractmethod
    def stop(self) -> None:
        """Make no frame wait any longer, since the stream reads no more."""

    @abstractmethod
    def deliver(self, reports: list[FrameReport]) -> None:
        """Hand over the results of frames that are on record, and take back their credits."""
