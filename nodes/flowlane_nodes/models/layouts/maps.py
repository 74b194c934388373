"""Maps that cover a model's input, brought back to the frame's pixels."""

import numpy as np

from flowlane import Transform
from flowlane_nodes.models.layouts.base import Array


def resampled(
    plane: Array, transform: Transform, box: tuple[int, int, int, int], *, nearest: bool = False
) -> Array:
    """Return the part of `plane` under a box of the frame, with a value for each of its pixels."""
    for axis in (1, 0):
        side, length = 1 - axis, plane.shape[axis]
        centres = np.arange(box[side], box[side + 2], dtype=np.float32) + 0.5
        in_input = centres * transform.scale[side] + transform.offset[side]
        at = np.clip(in_input * length / transform.input_size[side] - 0.5, 0, length - 1)
        if nearest:
            plane = plane.take(np.rint(at).astype(np.intp), axis)
            continue
        low = at.astype(np.intp)
        before, after = plane.take(low, axis), plane.take(np.minimum(low + 1, length - 1), axis)
        plane = before + (after - before) * np.expand_dims(at - low.astype(np.float32), side)
    return plane
