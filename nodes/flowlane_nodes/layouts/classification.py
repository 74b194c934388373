"""Classifiers: one score per class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlane_nodes.layouts.base import Array, Layout, Size, softmax
from flowlane_nodes.models.onnx_header import Header
from flowlane_nodes.models.recipe import IMAGENET


class Classification(Layout):
    name = "classification"
    reads = "one output of [batch, classes]"

    def classes(self, header: Header, size: Size | None) -> int | None:
        shape = header.outputs[0].shape or ()
        fits = len(header.outputs) == 1 and len(shape) >= 2 and set(shape[2:]) <= {1}
        return (shape[1] or 0) if fits else None

    def identifies(self, header: Header) -> bool:
        is_boxes = "NonMaxSuppression" in header.operators  # [found, 7] is not a row per frame
        task = header.metadata.get("task", "classify")
        return task == "classify" and header.outputs[0].dim(1) != 1 and not is_boxes

    def recipe(self, header: Header) -> Mapping[str, Any]:
        if "task" in header.metadata:  # Ultralytics neither normalises nor crops in
            return {"size": 224, "resize": "crop"}
        return {"size": 224, "resize": "crop", "crop_fraction": 0.875, **IMAGENET}

    def scores(self, outputs: Mapping[str, Array], activation: str | None) -> Array:
        (output,) = outputs.values()
        values = output.reshape(-1).astype(np.float32)
        if activation is None:
            are_shares = values.min() >= 0 and abs(values.sum() - 1) < 0.01
            activation = "none" if are_shares else "softmax"
        if activation == "sigmoid":
            return np.asarray(0.5 + 0.5 * np.tanh(values / 2))  # this form cannot overflow
        return softmax(values) if activation == "softmax" else values
