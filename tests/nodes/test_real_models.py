import json
from pathlib import Path

import numpy as np
import pytest

import flowlane
from benchmarks.agreement import MATCH, best_overlaps, iou
from flowlane_graphs import SAMPLE_CLIP

# What the publishers' own code, transformers and timm, gives for the sample's first frame.
PUBLISHED = json.loads((Path(__file__).parents[1] / "data/publisher_outputs.json").read_text())


def first_result(graph):
    with flowlane.load(graph).run(SAMPLE_CLIP) as run:
        return next(run)


def test_yolox_agrees_with_the_plain_opencv_recipe(data):
    model, video = data / "models/yolox_nano.onnx", data / "videos/demo_vtest.mp4"
    overlaps = best_overlaps(str(model), str(video))
    assert len(overlaps) > 1000
    assert np.mean(overlaps >= MATCH) >= 0.98
    assert np.median(overlaps) >= 0.95


@pytest.mark.download
def test_the_default_detector_finds_the_people_that_transformers_finds():
    found = first_result("detect")["detections"]
    ours = found[found.label == "person"].box
    theirs = [row["box"] for row in PUBLISHED["detr-resnet-50"] if row["label"] == "person"]
    assert min(iou(np.array(box), ours).max() for box in theirs) > 0.7
    assert len(ours) <= len(theirs) + 2


@pytest.mark.download
def test_the_default_classifier_agrees_with_timm():
    best = first_result("classify")["classes"]
    theirs = {int(class_id): score for class_id, score in PUBLISHED["resnet18"].items()}
    assert best.class_id[0] == max(theirs, key=theirs.get)
    assert len(theirs.keys() & set(best.class_id)) >= 4
