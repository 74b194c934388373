"""What became of each frame. Times are milliseconds on a monotonic clock from the run's start."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from flowlane.reports.result import Result

Outcome = Literal["done", "dropped", "failed"]


class StageTiming(Struct, frozen=True, gc=False, omit_defaults=True):
    """One node's work on one frame. The frames of a batch all show the whole call's times."""

    start_ms: float
    wait_ms: float
    work_ms: float
    cpu_ms: float | None = None  # None for an async node, which shares its thread
    lane: int = 0
    batch: int = 1
    items: int | None = None  # under `each`, where the times are this frame's share of the calls


class FrameReport(Struct, frozen=True):
    """What became of one frame: `result` if it is done, else `node` and `reason`."""

    stream: str
    frame: int
    outcome: Outcome
    arrived_ms: float
    latency_ms: float
    stages: Mapping[str, StageTiming]
    node: str | None = None
    reason: str | None = None
    late: bool = False  # done, but after its stream's max_latency
    result: Result | None = None
