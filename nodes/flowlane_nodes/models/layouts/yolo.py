"""YOLOX, and YOLOv5."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from flowlane import ModelError
from flowlane_nodes.models.labels import COCO
from flowlane_nodes.models.layouts.base import (
    Array,
    Candidates,
    Size,
    Table,
    TableLayout,
    corners,
)
from flowlane_nodes.models.onnx_header import Header, TensorSpec
from flowlane_nodes.models.recipe import fixed_size

STRIDES = (8, 16, 32)


@functools.lru_cache(8)
def cells_of(size: Size) -> Array:
    """Return the column, row and stride of each grid cell, row by row and stride by stride."""
    grids = []
    for stride in STRIDES:
        rows, columns = np.mgrid[: -(-size[1] // stride), : -(-size[0] // stride)]
        grids.append(np.stack([columns.ravel(), rows.ravel(), np.full(rows.size, stride)], axis=1))
    return np.concatenate(grids).astype(np.float32)


def _only_output(header: Header) -> TensorSpec | None:
    return header.outputs[0] if len(header.outputs) == 1 and header.outputs[0].rank == 3 else None


class YoloX(TableLayout):
    """YOLOX as it is usually exported, with its boxes still relative to their cells."""

    name = "yolox"
    reads = "one output of [batch, cells, 5 + classes], not yet decoded"
    labels = COCO
    score, iou = 0.25, 0.45
    table = Table(1, slice(4, 5))

    def classes(self, header: Header, size: Size | None) -> int | None:
        output = _only_output(header)
        if output is None or (size and output.dim(1) not in (None, len(cells_of(size)))):
            return None
        columns = output.dim(2)
        return columns - 5 if columns and columns > 5 else None

    def identifies(self, header: Header) -> bool:
        # Exports that decode in the graph (Exp) and YOLOv8's head (Softmax) can share its shape.
        image = header.inputs[0]
        is_sized = bool(image.shape) and None not in (image.shape or ())[1:]
        looks_alike = header.operators.keys() & {"Exp", "Softmax"} or "task" in header.metadata
        return is_sized and header.outputs[0].dim(1) is not None and not looks_alike

    def recipe(self, header: Header) -> Mapping[str, Any]:
        return {"align": "top-left", "color": "bgr", "divide": 1}

    def search(
        self, tables: Array, cells: Array | None, size: Size, score: float
    ) -> tuple[Candidates, Array]:
        grid = cells_of(size) if cells is None else cells_of(size)[cells]
        if (count := tables.shape[1]) != len(grid):
            raise ModelError(f"{size[0]}x{size[1]} has {len(grid)} cells; YOLOX gave {count}")
        rows, scores, frame, cell = _likely(tables, score)
        grid = grid[cell]
        boxes = np.concatenate([rows[:, :2] + grid[:, :2], np.exp(rows[:, 2:4])], 1) * grid[:, 2:]
        return Candidates(corners(boxes), scores, rows[:, 5:].argmax(axis=1)), frame


class YoloV5(TableLayout):
    """YOLOv5 and YOLOv7, with three anchors for each cell."""

    name = "yolov5"
    reads = "one output of [batch, 3 x cells, 5 + classes], as from YOLOv5 and YOLOv7"
    labels = COCO
    iou = 0.45
    table = Table(1, slice(4, 5))

    def classes(self, header: Header, size: Size | None) -> int | None:
        output = _only_output(header)
        rows, columns = (output.dim(1), output.dim(2) or 0) if output else (None, 0)
        if rows and size and rows < 3 * len(cells_of(size)):  # a P6 head only adds cells
            return None
        return columns - 5 if columns > 5 else None

    def identifies(self, header: Header) -> bool:
        metadata, image, rows = header.metadata, header.inputs[0], header.outputs[0].dim(1)
        if "task" in metadata or "NonMaxSuppression" in header.operators:
            return False
        size = fixed_size(image) if image.rank == 4 else None
        return {"stride", "names"} <= metadata.keys() or bool(
            size and rows == 3 * len(cells_of(size))
        )

    def recipe(self, header: Header) -> Mapping[str, Any]:
        return {"size": 640}

    def search(
        self, tables: Array, cells: Array | None, size: Size, score: float
    ) -> tuple[Candidates, Array]:
        rows, scores, frame, _ = _likely(tables, score)
        return Candidates(corners(rows), scores, rows[:, 5:].argmax(axis=1)), frame


def _likely(tables: Array, score: float) -> tuple[Array, Array, Array, Array]:
    """Return the rows that reach `score`, with the score, the table and the number of each."""
    frame, cell = (tables[:, :, 4] >= score).nonzero()  # a class's score can only lower this
    rows = tables[frame, cell].astype(np.float32, copy=False)
    scores = rows[:, 4] * rows[:, 5:].max(axis=1)
    kept = scores >= score
    return rows[kept], scores[kept], frame[kept], cell[kept]
