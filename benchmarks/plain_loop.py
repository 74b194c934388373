"""YOLOX the usual way, with OpenCV and ONNX Runtime at their defaults and nothing of Flowlane."""

from collections.abc import Iterator

import cv2
import numpy as np
import onnxruntime

SIDE = 416


class PlainYolox:
    def __init__(self, model: str, score: float = 0.25, iou: float = 0.45) -> None:
        self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        self.score, self.iou = score, iou
        cells = [
            (x, y, stride)
            for stride in (8, 16, 32)
            for y in range(SIDE // stride)
            for x in range(SIDE // stride)
        ]
        self.cells = np.array(cells, np.float32)
        self.detect(np.zeros((SIDE, SIDE, 3), np.uint8))

    def detect(self, bgr: np.ndarray) -> np.ndarray:
        """Rows of x1, y1, x2, y2, score, class."""
        ratio = SIDE / max(bgr.shape[:2])
        small = cv2.resize(bgr, (int(bgr.shape[1] * ratio), int(bgr.shape[0] * ratio)))
        padded = np.full((SIDE, SIDE, 3), 114, np.uint8)
        padded[: small.shape[0], : small.shape[1]] = small
        blob = np.ascontiguousarray(padded.transpose(2, 0, 1)[None], np.float32)
        table = self.session.run(None, {"images": blob})[0][0]

        classes = table[:, 5:].argmax(axis=1)
        scores = table[:, 4] * table[np.arange(len(table)), 5 + classes]
        good = scores >= self.score
        table, cells, classes, scores = table[good], self.cells[good], classes[good], scores[good]
        size = np.exp(table[:, 2:4]) * cells[:, 2:] / ratio
        corner = (table[:, :2] + cells[:, :2]) * cells[:, 2:] / ratio - size / 2
        kept = cv2.dnn.NMSBoxesBatched(np.hstack([corner, size]), scores, classes, 0, self.iou)
        boxes = np.hstack([corner, corner + size]).clip(0, bgr.shape[1::-1] * 2)
        return np.column_stack([boxes, scores, classes])[list(kept)]

    def run(self, video: str) -> Iterator[np.ndarray]:
        capture = cv2.VideoCapture(video)
        while (read := capture.read())[0]:
            yield self.detect(read[1])
        capture.release()
