"""Nodes' values as JSON."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from flowlane.values.predictions import Classes, Detections, Table, for_json

_TABLES = frozenset({Detections, Classes})  # a subclass may have a `to_json` of its own


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"a {type(value).__name__} is not JSON; give its class a to_json() method")


encode = msgspec.json.Encoder(enc_hook=_as_builtin).encode


def is_json(value: Any) -> bool:
    try:
        encode(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def with_tables_as_rows(frames: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return frames' outputs with each table as a list of rows, converting like tables together."""
    converted = [dict(outputs) for outputs in frames]
    alike: dict[object, list[tuple[dict[str, Any], str, Table]]] = {}
    for outputs in converted:
        for name, value in outputs.items():
            if type(value) in _TABLES:
                form = [(key, c.dtype.char, c.shape[1:]) for key, c in vars(value).items()]
                alike.setdefault(tuple(form), []).append((outputs, name, value))
    for group in alike.values():
        rows, start = _rows([table for _, _, table in group]), 0
        for outputs, name, table in group:
            outputs[name] = rows[start : (start := start + len(table.score))]
    return converted


def _rows(tables: Sequence[Table]) -> list[Any]:
    names = tuple(vars(tables[0]))
    columns = (np.concatenate([vars(table)[name] for table in tables]) for name in names)
    values = [for_json(name, column).tolist() for name, column in zip(names, columns, strict=True)]
    return list(map(_row_type(names), *values))


@functools.lru_cache(64)
def _row_type(names: tuple[str, ...]) -> type[msgspec.Struct]:
    """Return a struct for a row, which is several times cheaper to make and encode than a dict."""
    fields = {f"column{index}": name for index, name in enumerate(names)}
    return msgspec.defstruct("Row", list(fields), rename=fields, gc=False)
