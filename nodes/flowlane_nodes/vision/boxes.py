"""Geometry of boxes."""

import numpy as np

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
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = boxes[rows].T[..., None], boxes[columns].T
    width = np.maximum(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
    shared = width * np.maximum(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    clashes: Array = (shared > iou * union) & (class_id[rows, None] == class_id[columns])
    return clashes
