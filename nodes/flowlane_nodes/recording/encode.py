"""Reports and results as the lines of a run's files."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from flowlane import Event, FrameReport, OutputError, Result, StageTiming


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


class _ResultLine(msgspec.Struct, omit_defaults=True):
    stream: str
    frame: int
    time: float | None
    width: int | None
    height: int | None
    outputs: Mapping[str, Any]
    utc: datetime | None = None


def _strictly(value: Any) -> Any:
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"a {type(value).__name__} is not JSON; give its class a to_json() method")


_strict = msgspec.json.Encoder(enc_hook=_strictly)


def frame_line(report: FrameReport) -> bytes:
    return _strict.encode(_FrameLine(*astuple(report)[:-1]))


def result_line(result: Result) -> bytes:
    head = result.stream, result.frame, result.time, result.width, result.height
    try:
        return _strict.encode(_ResultLine(*head, result.outputs, result.utc))
    except (TypeError, ValueError, RecursionError) as error:
        culprit = next((name for name, v in result.outputs.items() if not _is_json(v)), "?")
        raise OutputError(
            f"cannot record the output '{culprit}' of frame {result.frame}"
            f" of stream '{result.stream}': {error}"
        ) from None


def _is_json(value: Any) -> bool:
    try:
        _strict.encode(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def event_line(event: Event) -> bytes:
    place = {"node": event.node, "stream": event.stream, "frame": event.frame}
    own = {"event": event.name, "at_ms": event.at_ms, "level": event.level}
    own |= {key: value for key, value in place.items() if value is not None}
    # A node's field never replaces one of the line's own.
    fields = {f"{k}_" if k in own or k == "type" else k: v for k, v in event.fields.items()}
    return typed_line("event", own | fields)


def typed_line(kind: str, fields: Mapping[str, Any]) -> bytes:
    return _strict.encode({"type": kind, **fields})
