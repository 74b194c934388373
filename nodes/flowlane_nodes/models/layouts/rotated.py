"""Oriented boxes, as their four corners."""

import numpy as np

from flowlane_nodes.models.layouts.base import Array

_AROUND = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32) / 2
_TINY = 1e-7


def corners_of(centred: Array, radians: Array) -> Array:
    along, across = (_AROUND * centred[:, None, 2:4]).transpose(2, 0, 1)
    cos, sin = np.cos(radians)[:, None], np.sin(radians)[:, None]
    turned = np.stack([along * cos - across * sin, along * sin + across * cos], axis=2)
    points: Array = centred[:, None, :2] + turned
    return points


def overlaps(first: Array, second: Array) -> Array:
    """ProbIoU, as these models are trained with: 1 less two Gaussians' Hellinger distance."""
    (x1, y1, xx1, yy1, xy1), (x2, y2, xx2, yy2, xy2) = (
        _gaussian(first)[..., None],
        _gaussian(second),
    )
    xx, yy, xy, dx, dy = xx1 + xx2, yy1 + yy2, xy1 + xy2, x1 - x2, y1 - y2
    spread = xx * yy - xy**2 + _TINY
    apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / spread / 4
    own = np.sqrt(np.maximum((xx1 * yy1 - xy1**2) * (xx2 * yy2 - xy2**2), 0))
    bhattacharyya = np.maximum(apart + np.log(spread / (4 * own + _TINY)) / 2, 0)
    found: Array = 1 - np.sqrt(1 - np.exp(-bhattacharyya))
    return found


def _gaussian(points: Array) -> Array:
    """Return a filled rectangle's mean, and its covariance, which is a third of its corners'."""
    centre = points.mean(axis=1, dtype=np.float64)
    x, y = (points - centre[:, None]).transpose(2, 0, 1)
    return np.stack([*centre.T, *((a * b).mean(axis=1) / 3 for a, b in ((x, x), (y, y), (x, y)))])
