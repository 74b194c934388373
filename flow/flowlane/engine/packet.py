"""A frame on its way through the graph."""

from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from flowlane.evidence.reports import Outcome, StageTiming

if TYPE_CHECKING:
    from flowlane.engine.feed import Feed

UNTIMED_RATE = 30


class Verdict(NamedTuple):
    """Why a frame is not done. It holds text, since an exception would keep buffers alive."""

    outcome: Outcome
    node: str | None
    reason: str


class Packet:
    """One frame's record, shared by all branches. Values travel beside it, and so die early."""

    __slots__ = (
        "arrived",
        "branches",
        "deadline",
        "feed",
        "frame",
        "is_inside",
        "joins",
        "kept",
        "outputs",
        "position",
        "size",
        "time",
        "timings",
        "utc",
        "verdict",
    )

    def __init__(self, feed: "Feed", frame: int, time: float | None, arrived: float) -> None:
        self.feed = feed
        self.frame = frame
        self.time = time
        self.arrived = arrived
        self.position = 0  # among the stream's admitted frames
        self.branches = 1  # still to end
        self.is_inside = False  # and no longer waiting to get in
        self.deadline: float | None = None
        self.utc: datetime | None = None
        self.size: tuple[int, int] | None = None
        self.kept: object = None
        self.verdict: Verdict | None = None
        self.joins: dict[str, dict[int, Any]] = {}
        self.outputs: dict[str, Any] = {}
        self.timings: dict[str, StageTiming] = {}


Job = tuple[Packet, tuple[Any, ...], float]
"""A packet, a node's inputs for it, and when they were ready. No inputs marks a stream's end."""
