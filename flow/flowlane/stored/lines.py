"""What each line of a run's files must hold to be read."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, json

from flowlane.evidence.reports import Event, FrameReport, Outcome, StageTiming

Milliseconds = Annotated[float, Meta(ge=-1e13, le=1e13)]
Count = Annotated[int, Meta(ge=1, le=10**9)]


class StageFacts(Struct):
    use: str
    kind: str
    inputs: list[str]
    lanes: Count
    batch: Count
    batch_wait_ms: Milliseconds


class RunLine(Struct, tag="run"):
    version: int
    part: int
    started: str
    graph: dict[str, Any]
    stages: dict[str, StageFacts]
    models: dict[str, dict[str, Any]]
    providers: dict[str, str]
    threads: Count
    in_flight: Count
    machine: dict[str, Any]
    libraries: dict[str, str]


class _Timing(StageTiming, frozen=True, gc=False):
    start_ms: Milliseconds
    wait_ms: Milliseconds
    work_ms: Milliseconds
    cpu_ms: Milliseconds | None = None
    lane: int = 0
    batch: Count = 1
    items: Count | None = None


class FrameLine(FrameReport, frozen=True, tag="frame"):
    outcome: Outcome
    arrived_ms: Milliseconds
    latency_ms: Milliseconds
    stages: Mapping[str, _Timing]
    result: None = None


class EventLine(Struct, tag="event"):
    event: str
    at_ms: Milliseconds
    level: str
    node: str | None = None
    stream: str | None = None
    frame: int | None = None

    def with_fields(self, line: bytes) -> Event:
        own = {"type", *self.__struct_fields__}
        fields = {key: value for key, value in json.decode(line).items() if key not in own}
        return Event(self.event, self.at_ms, self.level, fields, self.node, self.stream, self.frame)


class EndLine(Struct, tag="end"):
    pass


class ResultLine(Struct):
    stream: str
    frame: Annotated[int, Meta(ge=0, le=2**62)]
    time: float | None
    width: int | None
    height: int | None
    outputs: dict[str, Any]
    utc: str | None = None


EVIDENCE = json.Decoder(RunLine | FrameLine | EventLine | EndLine)
RESULTS = json.Decoder(ResultLine)
