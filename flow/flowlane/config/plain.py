"""Settings and event fields as data that JSON can hold."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from flowlane.credentials import redact
from flowlane.errors import printable


def as_json(value: Any) -> Any:
    """Return a value as JSON data. An object becomes its type's name: a repr may hold a secret."""
    if isinstance(value, str | PurePath):
        return printable(redact(str(value)))
    if isinstance(value, Mapping):
        return {as_json(str(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    if isinstance(value, np.generic | np.ndarray) and value.size <= 1024:
        return as_json(value.tolist())
    try:
        return msgspec.to_builtins(value, str_keys=True)
    except (TypeError, ValueError, RecursionError):
        return f"<{type(value).__name__}>"
