"""Detections that need no model."""

import numpy as np

import flowlane
from flowlane import Detections


def at(*feet, score=0.9, size=(40, 100), **columns):
    """People standing on these points."""
    width, height = size
    boxes = [[x - width / 2, y - height, x + width / 2, y] for x, y in feet]
    return Detections(
        boxes, [score] * len(feet), [0] * len(feet), ["person"] * len(feet), **columns
    )


@flowlane.node(source=True)
def timed(pairs):
    yield from pairs


def bright_box(pixels):
    """The extent of what is white in [height, width, 3], to a part of a pixel."""
    light = np.asarray(pixels, float)[..., 0]
    spans = []
    for profile in (light.max(axis=0), light.max(axis=1)):
        profile = profile / profile.max()
        middle = (profile * (np.arange(len(profile)) + 0.5)).sum() / profile.sum()
        spans.append((middle - profile.sum() / 2, middle + profile.sum() / 2))
    return [spans[0][0], spans[1][0], spans[0][1], spans[1][1]]
