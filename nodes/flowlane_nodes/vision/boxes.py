"""Overlapping boxes: their IoU, and suppressing the weaker of two that show the same thing."""

import numpy as np

from flowlane import box_iou
from flowlane_nodes.models.layouts.base import Array, Candidates, Overlaps

_MOST_COMPARED = 1024  # at once, which keeps the table of overlaps small
_MOST_PAIRS = 20_000  # for each frame; past this, most would be compared for nothing


def suppress(
    found: Candidates, frame: Array, overlaps: Overlaps | None, iou: float, most: int
) -> Array:
    """Return the indices of the boxes that no better one of their frame and class overlaps.

    The boxes come by frame, and the best first within each. At least a frame's `most` best
    survivors are returned, in the same order. `overlaps` is for shapes other than upright boxes.
    """
    if len(frame) < 2:
        return np.arange(len(frame))
    if overlaps is None:
        order = np.lexsort((found.class_id, frame))
        group = frame[order], found.class_id[order]
        ends = np.flatnonzero((group[0][1:] != group[0][:-1]) | (group[1][1:] != group[1][:-1]))
        ends, rows = np.append(ends, len(order) - 1), np.arange(len(order))
        rivals = ends[ends.searchsorted(rows)] - rows  # the weaker boxes of its group
        if rivals.sum() <= _MOST_PAIRS * (frame[-1] + 1):
            return np.sort(order[_survivors(found.box[order], rivals, iou)])
    each = np.split(np.arange(len(frame)), np.flatnonzero(np.diff(frame)) + 1)
    return np.concatenate([own[_by_blocks(found.rows(own), overlaps, iou, most)] for own in each])


def _survivors(boxes: Array, rivals: Array, iou: float) -> Array:
    """Compare each box with this many after it, all at once, and return which are kept."""
    rows = np.arange(len(boxes))
    better = rows.repeat(rivals)
    worse = np.arange(len(better)) + (rows + 1 + rivals - rivals.cumsum()).repeat(rivals)
    corners = np.ascontiguousarray(boxes.T, np.float32)
    clashes = paired_iou(corners.repeat(rivals, axis=1), corners.take(worse, axis=1)) > iou
    better, worse = better[clashes], worse[clashes]
    # Greedy suppression is the fixed point of "kept unless a kept, better box clashes with it".
    beaten = worse
    while True:
        is_kept = np.ones(len(boxes), bool)
        is_kept[beaten] = False
        before, beaten = beaten, worse[is_kept[better]]
        if np.array_equal(before, beaten):
            return is_kept


def _by_blocks(found: Candidates, overlaps: Overlaps | None, iou: float, most: int) -> Array:
    """Suppress one frame's boxes, however many, and stop once `most` are kept."""

    def clashes(first: Candidates, second: Candidates) -> Array:
        is_same_class: Array = first.class_id[:, None] == second.class_id
        overlap = overlaps(first, second) if overlaps else box_iou(first.box, second.box)
        return (overlap > iou) & is_same_class

    kept: list[int] = []
    for start in range(0, len(found.box), _MOST_COMPARED):
        block = found.rows(np.arange(start, min(start + _MOST_COMPARED, len(found.box))))
        within, beaten = clashes(block, block), np.zeros(len(block.box), bool)
        if kept:
            beaten |= clashes(found.rows(np.array(kept)), block).any(axis=0)
        for index in range(len(beaten)):
            if not beaten[index]:
                kept.append(start + index)
                if len(kept) == most:
                    return np.array(kept)
                beaten |= within[index]
    return np.array(kept, np.intp)


@np.errstate(invalid="ignore")  # for infinite boxes, which never match
def paired_iou(boxes: Array, others: Array) -> Array:
    """Return the IoU of boxes [4, ...] one to one, where `box_iou` compares each with each."""
    low, high, other_low, other_high = boxes[:2], boxes[2:], others[:2], others[2:]
    shared = _area(np.maximum(np.minimum(high, other_high) - np.maximum(low, other_low), 0))
    union = _area(high - low) + _area(other_high - other_low) - shared
    iou: Array = shared / np.maximum(union, 1e-12)
    return iou


def _area(size: Array) -> Array:
    area: Array = size[0] * size[1]
    return area
