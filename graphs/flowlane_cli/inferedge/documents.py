"""Reading InferEdge's JSON files."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from flowlane import FlowlaneError
from flowlane.config import ConfigError, read_text

T = TypeVar("T")

Word = Annotated[str, msgspec.Meta(min_length=1)]
Side = Annotated[int, msgspec.Meta(ge=1, le=16384)]


class Invalid(FlowlaneError):
    """A file does not keep to InferEdge's contract."""


def read_object(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path), parse_constant=_refuse)
    except ConfigError as error:
        raise Invalid(error.at(path)) from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path}: not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise Invalid(f"{path}: it must hold a JSON object")
    return data


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not a number")


def checked(data: Any, kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Invalid(f"{path}: {str(error).replace('`$.', '`')}") from None


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
