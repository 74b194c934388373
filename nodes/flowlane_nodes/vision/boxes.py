"""Removing the weaker of two boxes that show the same thing."""

from collections.abc import Callable

import numpy as np

from flowlane_nodes.models.layouts.base import Array, Candidates

_MOST_COMPARED = 1024  # at once, which keeps the table of overlaps small


def suppress(
    found: Candidates, overlaps: Callable[[Candidates, Candidates], Array], iou: float, most: int
) -> Array:
    """Indices of the boxes, given best first, that no better one of their class overlaps."""

    def clashes(first: Candidates, second: Candidates) -> Array:
        is_same_class: Array = first.class_id[:, None] == second.class_id
        return (overlaps(first, second) > iou) & is_same_class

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
