"""Each model's input and output as its own authors would handle them, with nothing of Flowlane.

Detections are rows of x1, y1, x2, y2, score, class.
"""

import cv2
import numpy as np
import onnxruntime


def session(model: str, threads: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Recipe:
    side, score, iou = 416, 0.25, 0.45
    is_rgb, is_stretched, is_centred, gain = False, False, False, 1.0

    def __init__(self, width: int, height: int) -> None:
        ratio = self.side / max(width, height)
        fitted = round(width * ratio), round(height * ratio)
        self.size = (self.side, self.side) if self.is_stretched else fitted
        self._corner = [(self.side - side) // 2 * self.is_centred for side in self.size]
        self._frame = np.array([width, height], np.float32)

    def tensor(self, planes: np.ndarray) -> np.ndarray:
        """From [channel, row, column] at `size`, in the model's order of colours."""
        (left, top), (width, height) = self._corner, self.size
        blob = np.empty((1, 3, self.side, self.side), np.float32)
        if not self.is_stretched:
            blob.fill(114 * self.gain)
        np.multiply(
            planes, np.float32(self.gain), blob[0, :, top : top + height, left : left + width]
        )
        return blob

    def detections(self, output: np.ndarray) -> np.ndarray:
        centre, size, scores, classes = self._candidates(output[0])
        scale = self._frame / self.size
        corner, size = (centre - size / 2 - self._corner) * scale, size * scale
        kept = cv2.dnn.NMSBoxesBatched(
            np.hstack([corner, size]), scores, classes, self.score, self.iou
        )
        boxes = np.hstack([corner, corner + size]).clip(0, np.tile(self._frame, 2))
        return np.column_stack([boxes, scores, classes])[list(kept)]

    def _candidates(self, table: np.ndarray) -> tuple[np.ndarray, ...]:
        raise NotImplementedError


class Yolox(Recipe):
    CELLS = np.array(
        [(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)], "f4"
    )

    def _candidates(self, table):
        likely = table[:, 4] >= self.score
        rows, cells = table[likely], self.CELLS[likely]
        centre, size = (
            (rows[:, :2] + cells[:, :2]) * cells[:, 2:],
            np.exp(rows[:, 2:4]) * cells[:, 2:],
        )
        return centre, size, rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)


class FastestDet(Recipe):
    side, score, is_stretched, gain = 352, 0.65, True, 1 / 255

    def _candidates(self, grid):
        scores = grid[0] ** 0.6 * grid[5:].max(axis=0) ** 0.4
        rows, columns = np.nonzero(scores >= self.score)
        cells = grid[:, rows, columns].T
        centre = (
            (np.column_stack([columns, rows]) + np.tanh(cells[:, 1:3])) * self.side / len(scores)
        )
        size = self.side / (1 + np.exp(-cells[:, 3:5]))
        return centre, size, scores[rows, columns], cells[:, 5:].argmax(axis=1)


class Yolov8(Recipe):
    iou, is_rgb, is_centred, gain = 0.7, True, True, 1 / 255

    def _candidates(self, table):
        best = table[4:].max(axis=0)
        rows = table[:, best >= self.score].T
        return rows[:, :2], rows[:, 2:4], best[best >= self.score], rows[:, 4:].argmax(axis=1)


class Free(Yolov8):
    side = 96


RECIPES = {"yolox": Yolox, "fastestdet": FastestDet, "yolov8": Yolov8, "free": Free}
