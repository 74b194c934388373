"""DETR: a fixed set of queries, each with a softmax whose last class means "nothing"."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlane_nodes.layouts.base import Array, Candidates, DetectionLayout, Size, softmax
from flowlane_nodes.models.labels import COCO91
from flowlane_nodes.models.onnx_header import Header
from flowlane_nodes.models.recipe import IMAGENET

_LOGITS = ("logits", "pred_logits")
_BOXES = "pred_boxes"
_USUAL_QUERIES = 100


class Detr(DetectionLayout):
    name = "detr"
    reads = "logits [batch, queries, classes + 1] and pred_boxes [batch, queries, 4]"
    labels = COCO91
    constants: Mapping[str, float] = {"pixel_mask": 1}
    score, iou = 0.7, None

    def classes(self, header: Header, size: Size | None) -> int | None:
        outputs = {spec.name: spec for spec in header.outputs if spec.rank == 3}
        logits = next((outputs[name] for name in _LOGITS if name in outputs), None)
        if logits is None or _BOXES not in outputs:
            return None
        return (logits.dim(2) or 1) - 1

    def identifies(self, header: Header) -> bool:
        # RT-DETR and its kin use the same names for sigmoid scores, with 300 queries or more.
        queries = next(spec.dim(1) for spec in header.outputs if spec.name == _BOXES)
        return "GridSample" not in header.operators and (queries or 0) <= _USUAL_QUERIES

    def recipe(self, header: Header) -> Mapping[str, Any]:
        return {"size": (640, 480), "resize": "stretch", **IMAGENET}

    def candidates(self, outputs: Mapping[str, Array], size: Size, score: float) -> Candidates:
        logits = next(outputs[name] for name in _LOGITS if name in outputs)
        shares = softmax(logits[0])[:, :-1]
        best = shares.max(axis=1)
        kept = best >= score
        boxes = outputs[_BOXES][0][kept] * np.array(size * 2, np.float32)
        return Candidates(boxes, best[kept], shares[kept].argmax(axis=1))
