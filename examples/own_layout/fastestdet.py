"""FastestDet gives [1, 5 + classes, rows, columns]: objectness, a box, and the classes."""

import numpy as np

from flowlane import Detections


def decode(outputs: dict[str, np.ndarray], size: tuple[int, int]) -> Detections:
    """Boxes in the input's pixels. Flowlane filters them, and maps them to the frame."""
    (grid,) = next(iter(outputs.values()))
    scores = grid[0] ** 0.6 * grid[5:].max(axis=0) ** 0.4
    rows, columns = np.nonzero(scores > 0.1)
    cells = grid[:, rows, columns].T
    centre = (np.column_stack([columns, rows]) + np.tanh(cells[:, 1:3])) / scores.shape[::-1]
    half = 0.5 / (1 + np.exp(-cells[:, 3:5]))
    boxes = np.hstack([centre - half, centre + half]) * (size * 2)
    return Detections(boxes, scores[rows, columns], cells[:, 5:].argmax(axis=1))
