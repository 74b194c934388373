import json
import sys
import types
from dataclasses import dataclass

import numpy as np
import pytest
from pycocotools.coco import COCO

from flowlane import Detections, FlowlaneError, Stream
from tests.support.inline import answer, refusal
from tests.support.runs import chain, lines

PICTURE = np.zeros((20, 30, 3), np.uint8)
MASKS = np.random.default_rng(0).random((4, 20, 30)) < np.reshape([0.5, 0.02, 0, 1], (4, 1, 1))
FOUND = Detections(
    [[1, 2, 11, 7]] * 4,
    [0.5] * 4,
    [3, 3, 0, 0],
    ["owl", "owl", "cat", "cat"],
    mask=MASKS,
    track_id=[1, 2, 3, 4],
    keypoints=[[[5, 6, 0.9], [7, 8, 0.1]]] * 4,
)


def test_pycocotools_reads_the_export(tmp_path):
    found = iter([FOUND[:0], FOUND])
    with chain(lambda _: next(found)).run([PICTURE] * 2, out=tmp_path) as run:
        assert [result.to_dict() for result in run] == lines(tmp_path / "results.jsonl")
    coco = COCO(answer("export", tmp_path, "--format", "coco")["path"])
    assert (len(coco.imgs), coco.getAnnIds(1), coco.cats[3]["name"]) == (2, [], "owl")
    entries = coco.loadAnns(coco.getAnnIds(2))
    assert np.array_equal([coco.annToMask(entry) for entry in entries], MASKS)
    assert [entry["area"] for entry in entries] == MASKS.sum(axis=(1, 2)).tolist()
    assert (entries[0]["bbox"], entries[0]["keypoints"]) == ([1, 2, 10, 5], [5, 6, 2, 7, 8, 0])


def test_mot_files_stay_in_their_folder(tmp_path):
    streams = [Stream([FOUND[:0], FOUND[:1]], name=name) for name in ("gate", "../../up")]
    chain(lambda found: found).run(*streams, out=tmp_path).wait()
    assert answer("export", tmp_path, "--format", "mot")["rows"] == 2
    texts = [file.read_text() for file in (tmp_path / "mot").iterdir()]
    assert texts == ["2,1,2.00,3.00,10.00,5.00,0.5,-1,-1,-1\n"] * 2
    assert "exists already" in refusal("export", tmp_path, "--format", "mot")


def test_a_run_without_detections(tmp_path):
    chain(json.dumps).run([1], out=tmp_path).wait()
    assert "no output with detections" in refusal("export", tmp_path, "--format", "coco")


def test_supervision_both_ways(monkeypatch):
    """It needs OpenCV's other wheel, so scripts/check_layouts.py tries the real one."""

    @dataclass
    class Theirs:
        xyxy: np.ndarray
        mask: object = None
        confidence: object = None
        class_id: object = None
        tracker_id: object = None
        data: object = None

    monkeypatch.setitem(sys.modules, "supervision", types.SimpleNamespace(Detections=Theirs))
    theirs = FOUND.to_supervision()
    assert (theirs.data["class_name"][0], theirs.tracker_id[3]) == ("owl", 4)
    assert np.array_equal(theirs.mask, MASKS)
    assert Detections.from_supervision(theirs) == FOUND
    assert Detections.from_supervision(Theirs(np.ones((1, 4)), data={})).score.tolist() == [1]
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(FlowlaneError, match="pip install supervision"):
        FOUND.to_supervision()
