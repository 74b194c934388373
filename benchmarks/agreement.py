"""How many confident boxes Flowlane and the plain OpenCV loop have in common."""

import numpy as np

import flowlane
from benchmarks.common import arguments
from benchmarks.peers.contenders import Job, plain_loop

CONFIDENT = 0.5
MATCH = 0.5


def iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(axis=1)
    areas = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(axis=1)
    return shared / (areas - shared)


def best_overlaps(model: str, video: str) -> np.ndarray:
    """For each confident box of either side, its best IoU with a box of its class on the other."""
    overlaps = []
    results = list(flowlane.load("detect", model=model, providers="cpu").run(video))
    job = Job("yolox", model, model, video, results[0].width, results[0].height, 1, "")
    for result, (_, _, theirs) in zip(results, plain_loop(job), strict=False):
        found = result["detections"]
        ours = np.column_stack([found.box, found.score, found.class_id])
        for mine, other in ((ours, theirs), (theirs, ours)):
            for row in mine[mine[:, 4] >= CONFIDENT]:
                overlaps.append(iou(row, other[other[:, 5] == row[5]]).max(initial=0))
    return np.array(overlaps)


if __name__ == "__main__":
    given = arguments(__doc__, detector=True)
    found = best_overlaps(given.model, given.video)
    print(f"{len(found)} confident boxes, {np.mean(found >= MATCH):.1%} matched")
    print(f"median IoU {np.median(found):.3f}")
