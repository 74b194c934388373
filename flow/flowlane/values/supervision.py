"""To and from the `Detections` of Roboflow's supervision, which need not be installed."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlane.errors import FlowlaneError

_FIELDS = {"box": "xyxy", "score": "confidence", "class_id": "class_id", "track_id": "tracker_id"}
_DATA = {"label": "class_name", "corners": "xyxyxyxy"}


def columns_of(theirs: Any) -> dict[str, Any]:
    ours = {name: key for key, name in _DATA.items()}
    columns = {ours.get(name, name): values for name, values in theirs.data.items()}
    columns |= {key: getattr(theirs, name) for key, name in _FIELDS.items()}
    for key, usual in (("score", 1), ("class_id", 0)):
        if columns[key] is None:
            columns[key] = np.full(len(theirs.xyxy), usual)
    return columns | {"mask": theirs.mask}


def made_of(columns: Mapping[str, Any]) -> Any:
    try:
        supervision = importlib.import_module("supervision")
    except ImportError:
        raise FlowlaneError("supervision is not installed: pip install supervision") from None
    data = {_DATA.get(key, key): column.copy() for key, column in columns.items()}
    fields = {name: data.pop(key, None) for key, name in _FIELDS.items()}
    masks = data.pop("mask", ())
    stacked = np.stack([np.asarray(mask) for mask in masks]) if len(masks) else None
    return supervision.Detections(**fields, mask=stacked, data=data)
