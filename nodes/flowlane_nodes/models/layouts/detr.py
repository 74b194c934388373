"""DETR and its descendants: a fixed set of queries, each with a box and its classes' scores."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from flowlane_nodes.models.card import Card
from flowlane_nodes.models.labels import COCO, COCO91, metadata_labels
from flowlane_nodes.models.layouts.base import (
    Array,
    Candidates,
    DetectionLayout,
    Outputs,
    Size,
    corners,
    sigmoid,
    softmax,
)
from flowlane_nodes.models.onnx_header import Header, TensorSpec
from flowlane_nodes.models.recipe import IMAGENET

_LOGITS = ("logits", "pred_logits")
_BOXES = "pred_boxes"
_DEPLOYED = ("boxes", "scores", "labels")
_USUAL_QUERIES = 100


def _logits_spec(header: Header) -> TensorSpec | None:
    outputs = {spec.name: spec for spec in header.outputs if spec.rank == 3}
    found = next((outputs[name] for name in _LOGITS if name in outputs), None)
    return found if _BOXES in outputs else None


def _logits(outputs: Outputs) -> Array:
    found: Array = next(outputs[name] for name in _LOGITS if name in outputs)[0]
    return found


class Detr(DetectionLayout):
    """The layout of DETR, which gives a box and class logits for each query."""

    name = "detr"
    reads = "logits [batch, queries, classes + 1] and pred_boxes [batch, queries, 4]"
    labels = COCO91
    constants: Mapping[str, float] = {"pixel_mask": 1}
    score = 0.7

    def classes(self, header: Header, size: Size | None) -> int | None:
        logits = _logits_spec(header)
        return None if logits is None else (logits.dim(2) or 1) - 1

    def identifies(self, header: Header) -> bool:
        # RT-DETR and its kin use the same names for sigmoid scores, with 300 queries or more.
        queries = next(spec.dim(1) for spec in header.outputs if spec.name == _BOXES)
        return "GridSample" not in header.operators and (queries or 0) <= _USUAL_QUERIES

    def recipe(self, header: Header) -> Mapping[str, Any]:
        return {"size": (640, 480), "resize": "stretch", **IMAGENET}

    def candidates(self, outputs: Outputs, size: Size, score: float) -> Candidates:
        shares = softmax(_logits(outputs))[:, :-1]  # the last class means "nothing"
        best = shares.max(axis=1)
        kept = best >= score
        boxes = corners(outputs[_BOXES][0][kept]) * np.array(size * 2, np.float32)
        return Candidates(boxes, best[kept], shares[kept].argmax(axis=1))


class RtDetr(DetectionLayout):
    """The layout of RT-DETR and D-FINE, from transformers, their authors or Ultralytics."""

    name = "rtdetr"
    reads = "logits and pred_boxes; or labels, boxes and scores; or Ultralytics' one output"
    labels = COCO
    constants: Mapping[str, float] = {"orig_target_sizes": 1}  # which leaves boxes as fractions
    score = 0.5
    _is_ranked = False  # Ultralytics' newer rows end in a score and a class, not in all scores

    def for_model(self, header: Header, card: Card) -> Self:
        own = copy.copy(self)
        own._is_ranked = [spec.rank == 3 and spec.dim(2) for spec in header.outputs] == [6]
        if own._is_ranked and len(metadata_labels(header.metadata) or ()) == 2:
            own._is_ranked = header.operators["TopK"] > 1  # one picks the queries
        return own

    def classes(self, header: Header, size: Size | None) -> int | None:
        if logits := _logits_spec(header):
            return logits.dim(2) or 0
        if {spec.name for spec in header.outputs} == set(_DEPLOYED):
            return 0
        first = header.outputs[0]
        if len(header.outputs) > 1 or first.rank != 3 or (first.dim(2) or 0) < 5:
            return None
        return 0 if self._is_ranked else (first.dim(2) or 0) - 4

    def identifies(self, header: Header) -> bool:
        inputs = {spec.name for spec in header.inputs}
        if "GridSample" not in header.operators:
            return False
        if logits := _logits_spec(header):  # Deformable DETR and RF-DETR normalise their input
            return "pixel_mask" not in inputs and logits.dim(2) != len(COCO91)
        return "orig_target_sizes" in inputs or header.metadata.get("task") == "detect"

    def recipe(self, header: Header) -> Mapping[str, Any]:
        return {"size": 640, "resize": "stretch"}

    def candidates(self, outputs: Outputs, size: Size, score: float) -> Candidates:
        sides = np.array(size * 2, np.float32)
        if _BOXES in outputs:  # each class of each query is a candidate of its own
            shares = sigmoid(_logits(outputs))
            rows, classes = np.nonzero(shares >= score)
            boxes = corners(outputs[_BOXES][0][rows])
            return Candidates(boxes * sides, shares[rows, classes], classes)
        if len(outputs) > 1:
            boxes, scores, classes = (outputs[name][0] for name in _DEPLOYED)
        else:
            (table,) = next(iter(outputs.values()))
            boxes, scores, classes = corners(table), table[:, 4], table[:, -1]
            if not self._is_ranked:
                scores, classes = table[:, 4:].max(axis=1), table[:, 4:].argmax(axis=1)
        return Candidates(boxes * sides, scores, classes).rows(scores >= score)
