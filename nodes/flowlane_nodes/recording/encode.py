"""Reports and events as the lines of evidence.jsonl."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import astuple

from flowlane import Event, FrameReport, StageTiming


class _FrameLine(msgspec.Struct, tag="frame", omit_defaults=True):
    stream: str
    frame: int
    outcome: str
    arrived_ms: float
    latency_ms: float
    stages: Mapping[str, StageTiming]
    node: str | None = None
    reason: str | None = None
    late: bool = False


def frame_line(report: FrameReport) -> bytes:
    return msgspec.json.encode(_FrameLine(*astuple(report)[:-1]))


def event_line(event: Event) -> bytes:
    place = {"node": event.node, "stream": event.stream, "frame": event.frame}
    own = {"event": event.name, "at_ms": event.at_ms, "level": event.level}
    own |= {key: value for key, value in place.items() if value is not None}
    # A node's field never replaces one of the line's own.
    fields = {f"{k}_" if k in own or k == "type" else k: v for k, v in event.fields.items()}
    return typed_line("event", own | fields)


def typed_line(kind: str, fields: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode({"type": kind, **fields})
