"""A result as a line of results.jsonl."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from flowlane.errors import OutputError

if TYPE_CHECKING:
    from flowlane.values.result import Result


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


def result_line(result: "Result") -> bytes:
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
