"""YOLOX, and Ultralytics' YOLOv8 and YOLO11."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlane import ModelError
from flowlane_nodes.layouts.base import CELLS, Array, Candidates, DetectionLayout, Size, Table
from flowlane_nodes.models.labels import COCO
from flowlane_nodes.models.onnx_header import Header, TensorSpec

_STRIDES = (8, 16, 32)


@functools.lru_cache(8)
def _cells(size: Size) -> Array:
    """Column, row and stride of each grid cell, row by row and stride by stride."""
    grids = []
    for stride in _STRIDES:
        rows, columns = np.mgrid[: -(-size[1] // stride), : -(-size[0] // stride)]
        grids.append(np.stack([columns.ravel(), rows.ravel(), np.full(rows.size, stride)], axis=1))
    return np.concatenate(grids).astype(np.float32)


def _only_output(header: Header) -> TensorSpec | None:
    return header.outputs[0] if len(header.outputs) == 1 and header.outputs[0].rank == 3 else None


class YoloX(DetectionLayout):
    name = "yolox"
    reads = "one output of [batch, cells, 5 + classes], not yet decoded"
    labels = COCO
    score, iou = 0.25, 0.45
    table = Table(1, slice(4, 5))

    def classes(self, header: Header, size: Size | None) -> int | None:
        output = _only_output(header)
        if output is None or (size and output.dim(1) not in (None, len(_cells(size)))):
            return None
        columns = output.dim(2)
        return columns - 5 if columns and columns > 5 else None

    def identifies(self, header: Header) -> bool:
        # Exports that decode in the graph (Exp) and YOLOv8's head (Softmax) can share its shape.
        image = header.inputs[0]
        is_sized = bool(image.shape) and None not in (image.shape or ())[1:]
        looks_alike = header.operators & {"Exp", "Softmax"} or "task" in header.metadata
        return is_sized and header.outputs[0].dim(1) is not None and not looks_alike

    def recipe(self, header: Header) -> Mapping[str, Any]:
        return {"align": "top-left", "color": "bgr", "divide": 1}

    def candidates(self, outputs: Mapping[str, Array], size: Size, score: float) -> Candidates:
        (table,), cells = next(iter(outputs.values())), _cells(size)
        cells = cells[outputs[CELLS]] if CELLS in outputs else cells
        if len(table) != len(cells):
            raise ModelError(f"{size[0]}x{size[1]} has {len(cells)} cells; YOLOX gave {len(table)}")
        likely = np.flatnonzero(table[:, 4] >= score)  # a class's score can only lower this
        rows, cells = table[likely].astype(np.float32, copy=False), cells[likely]
        scores = rows[:, 4] * rows[:, 5:].max(axis=1)
        boxes = np.hstack([rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4])]) * cells[:, 2:]
        kept = scores >= score
        return Candidates(boxes[kept], scores[kept], rows[kept, 5:].argmax(axis=1))


class YoloV8(DetectionLayout):
    name = "yolov8"
    reads = "one output of [batch, 4 + classes, cells], as from YOLOv8 and YOLO11"
    labels = COCO
    score, iou = 0.25, 0.7
    table = Table(2, slice(4, None))

    def classes(self, header: Header, size: Size | None) -> int | None:
        output = _only_output(header)
        if output is None:
            return None
        rows, cells = output.dim(1), output.dim(2)
        if cells and size and cells < len(_cells(size)):  # P2 and P6 heads only add cells
            return None
        return 0 if rows is None else rows - 4 if rows > 4 else None

    def identifies(self, header: Header) -> bool:
        metadata, output = header.metadata, header.outputs[0]
        if "task" in metadata:  # pose and oriented boxes have the same shape
            has_nms = metadata.get("end2end") == "True" or "NonMaxSuppression" in header.operators
            return metadata["task"] == "detect" and not has_nms
        return (output.dim(2) or 0) > (output.dim(1) or np.inf)

    def recipe(self, header: Header) -> Mapping[str, Any]:
        return {"size": 640}

    def candidates(self, outputs: Mapping[str, Array], size: Size, score: float) -> Candidates:
        (table,) = next(iter(outputs.values()))
        best = table[4:].max(axis=0)
        kept = np.flatnonzero(best >= score)
        rows = table[:, kept].T.astype(np.float32)
        return Candidates(rows[:, :4], best[kept], rows[:, 4:].argmax(axis=1))
