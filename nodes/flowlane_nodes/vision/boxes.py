"""Geometry of boxes."""

import numpy as np

from flowlane import box_iou
from flowlane_nodes.layouts.base import Array

_MOST_COMPARED = 1024  # at once, which keeps the table of overlaps small


def corners(centred: Array) -> Array:
    half = centred[:, 2:] / 2
    return np.hstack([centred[:, :2] - half, centred[:, :2] + half])


def suppress(boxes: Array, class_id: Array, iou: float, most: int) -> Array:
    """Indices of the boxes, given best first, that no better one of their class overlaps."""
    kept: list[int] = []
    for start in range(0, len(boxes), _MOST_COMPARED):
        block = np.arange(start, min(start + _MOST_COMPARED, len(boxes)))
        clashes = _clashes(boxes, class_id, block, block, iou)
        beaten = np.zeros(len(block), bool)
        if kept:
            beaten |= _clashes(boxes, class_id, np.array(kept), block, iou).any(axis=0)
        for index in range(len(block)):
            if not beaten[index]:
                kept.append(start + index)
                if len(kept) == most:
                    return np.array(kept)
                beaten |= clashes[index]
    return np.array(kept, np.intp)


def _clashes(boxes: Array, class_id: Array, rows: Array, columns: Array, iou: float) -> Array:
    is_same_class = class_id[rows, None] == class_id[columns]
    clashes: Array = (box_iou(boxes[rows], boxes[columns]) > iou) & is_same_class
    return clashes
