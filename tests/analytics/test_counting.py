import cv2
import numpy as np
import pytest

import flowlane
from flowlane import Detections, GraphError, NodeError, Stream
from tests.support import models
from tests.support.inline import answer
from tests.support.runs import chain, events, lines, values, watch
from tests.support.scenes import at, timed

LINE = [0, 500, 3000, 500]


def counted(path, **options):
    """One person, with a known id, who stands on each point in turn."""
    frames = [at(point, track_id=[1]) for point in path]
    last = values(chain(("line_count", {"options": {"line": LINE, **options}})), frames)[-1]
    return last.entered, last.exited


@pytest.mark.parametrize("kept", [1, 0.5])
@pytest.mark.parametrize("seed", range(6))
def test_a_crowd_is_counted_exactly(seed, kept):
    dice = np.random.default_rng(seed)
    ways, starts = dice.choice([-1, 1], 12), dice.integers(0, 90, 12)
    speeds, frames = dice.uniform(4, 14, 12), []
    for frame in range(220):
        walked = (frame - starts) * speeds
        feet = [
            (200 * (n + 1) + 0.1 * walked[n], 500 + ways[n] * (walked[n] - 250))
            for n in np.flatnonzero((walked >= 0) & (walked < 500))
        ]
        noisy = np.array([*feet, (100, 500)]) + dice.uniform(-4, 4, (len(feet) + 1, 2))
        if dice.random() < kept:  # and the last of them jitters on the line throughout
            frames.append((at(*dice.permutation(noisy)), frame / 30))
    counts = values(chain(timed, "track", ("line_count", {"options": {"line": LINE}})), frames)
    expected = {"entered": (ways > 0).sum(), "exited": (ways < 0).sum()}
    assert counts[-1].by_label == {"person": expected}
    assert sum(len(count.crossings) for count in counts) == 12
    assert counts[0].by_label == {}


def test_hysteresis_direction_and_anchor():
    wavering = [(9, y) for y in (400, 505, 495, 505, 495, 500, 505, 520)]
    assert counted(wavering) == (1, 0)
    assert counted(wavering, hysteresis=0) == (3, 2)
    assert counted(wavering, hysteresis=25) == (0, 0)
    assert counted(wavering, hysteresis=0, direction="exited") == (0, 2)
    assert counted(wavering, anchor="center") == (0, 0)
    assert counted(wavering, line=[[3000, 500], [0, 500]]) == (0, 1)


def test_going_round_the_end_is_no_crossing():
    assert counted([(50, 400), (-50, 400), (-50, 600), (50, 600)]) == (0, 0)
    assert counted([(-50, 400), (-50, 600), (50, 600), (50, 400)]) == (0, 1)


def test_each_stream_has_its_own_line():
    graph = chain(("line_count", {"options": {"line": "$line"}}), params={"line": LINE})
    walk = [at((9, y), track_id=[1]) for y in (300, 450, 600)]
    streams = [
        Stream(walk, name="usual"),
        Stream(walk, name="reversed", params={"line": [99, 400, 0, 400]}),
        Stream(walk, name="none", params={"line": None}),
    ]
    last = {result.stream: result["n0"] for result in graph.run(*streams)}
    assert (last["usual"].entered, last["reversed"].exited, last["none"]) == (1, 1, None)


def test_dwell_time_survives_a_short_miss():
    square = {"options": {"polygon": [0, 0, 100, 0, 100, 100, 0, 100]}}
    inside, outside = at((50, 50), track_id=[7]), at((150, 50), track_id=[7])
    script = [(outside, 0), (inside, 1), (at(), 1.5), (inside, 1.9), (inside, 2.5), (outside, 3)]
    found = values(chain(timed, ("zone", square)), [*script, (outside, 4), (inside, 5)])
    assert [zone.count for zone in found] == [0, 1, 0, 1, 1, 0, 0, 1]
    visit = {"track_id": 7, "label": "person", "seconds": 1.5}
    assert (found[4].inside, found[6].departed) == ([visit], [visit])
    assert (found[-1].visits, found[-1].inside[0]["seconds"]) == (2, 0)


@pytest.mark.parametrize("seed", range(8))
def test_polygons_agree_with_opencv(seed):
    dice = np.random.default_rng(seed)
    angles = (np.arange(9) + dice.random(9) * 0.5) * 2 * np.pi / 9
    star = 50 + np.column_stack([np.cos(angles), np.sin(angles)]) * dice.uniform(15, 50, (9, 1))
    polygon = star.round().astype(np.int32)
    points = np.vstack([dice.integers(0, 100, (400, 2)), polygon])
    graph = chain(("filter", {"options": {"polygon": polygon.tolist()}}))
    (kept,) = values(graph, [at(*points, row=np.arange(len(points)))])
    tests = [cv2.pointPolygonTest(polygon, point, False) for point in points.tolist()]
    assert kept.row.tolist() == [row for row, test in enumerate(tests) if test >= 0]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"classes": ["cat", 2]}, [0, 2]),
        ({"classes": []}, []),
        ({"score": 0.5}, [0, 1]),
        ({"min_area": 4, "max_area": 8}, [1]),
    ],
)
def test_filter(options, rows):
    boxes = [[0, 0, side, side] for side in (1, 2, 3)]
    found = Detections(boxes, [0.9, 0.5, 0.1], [0, 1, 2], ["cat", "dog", "owl"])
    kept, nothing = values(chain(("filter", {"options": options})), [found, Detections()])
    assert (kept, len(nothing)) == (found[np.array(rows, int)], 0)


@pytest.mark.parametrize(
    ("use", "options", "message"),
    [
        ("zone", {"polygon": [0, 0, 5, 5, 0, 0]}, "three different points"),
        ("zone", {"polygon": [0, 0, 1, 1, 2, 2]}, "no area"),
        ("zone", {"polygon": [0, 0, 9, 9, 9, 0, 0, 9]}, "crosses itself"),
        ("filter", {"polygon": [0, 0, 9, 9, 9]}, "an x and a y"),
        ("line_count", {"line": [1, 1, 1, 1]}, "two different points"),
        ("line_count", {"line": [0, 0, "half", 1]}, "'half' is not a number"),
        ("line_count", {"line": LINE, "hysteresis": -1}, "negative"),
    ],
)
def test_degenerate_shapes(use, options, message):
    with pytest.raises(GraphError, match=message):
        chain((use, {"options": options})).check()


@pytest.mark.parametrize(
    ("line", "reasons"),
    [([0, 0.5, 1, 0.5], ["percentages"]), (LINE, ["outside the frame"]), ([0, 9, 3000, 9], [])],
)
def test_a_line_that_nothing_can_cross_is_pointed_out_once(line, reasons):
    graph = chain(lambda picture: at(), ("line_count", {"options": {"line": line}}))
    seen = watch(graph)
    values(graph, [np.zeros((48, 64, 3), np.uint8)] * 3)
    for event, reason in zip(events(seen, "shape_misplaced"), reasons, strict=True):
        assert reason in event.fields["reason"]


def test_what_counting_lacks_is_named():
    with pytest.raises(NodeError, match="put a `track` node before it"):
        values(chain(("line_count", {"options": {"line": LINE}})), [at((1, 1))])
    with pytest.raises(NodeError, match="needs the frame's size"):
        values(chain(("line_count", {"options": {"line": [0, "5%", 9, 9]}})), [at()])


def test_motion_skips_a_still_scene_and_the_evidence_shows_it(tmp_path):
    dice = np.random.default_rng(0)

    def scene():
        for frame in range(100):
            picture = dice.normal(100, 8, (360, 640, 3)).astype(np.uint8)
            picture[100:130, (left := 20 * min(max(frame - 49, 0), 5)) : left + 20] = 250
            yield picture

    graph = flowlane.load("count", model=models.one_box(tmp_path / "m.onnx"), motion=True)
    stats = graph.run(scene(), out=tmp_path / "o").wait()
    results = lines(tmp_path / "o/results.jsonl")
    ran = [line["frame"] for line in results if line["outputs"]["detections"] is not None]
    assert ran == [0, 30, 50, 51, 52, 53, 54, 84]
    assert all(line["outputs"]["line"]["line"] == [[0, 180], [640, 180]] for line in results)
    assert stats.stages["detections/found/raw"].skipped == 92
    assert any("skipped 92%" in note for note in answer("report", tmp_path / "o")["notes"])
