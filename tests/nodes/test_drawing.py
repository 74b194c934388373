import numpy as np
import pytest

import flowlane
from flowlane import Detections, FlowlaneError, NodeError
from tests.support import clips, models
from tests.support.runs import events, values, watch
from tests.support.scenes import at

BLACK = np.zeros((300, 400, 3), np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)


def drawing(use, found, picture=BLACK, **options):
    graph = flowlane.Graph()
    graph.add("frame", lambda number: picture)
    graph.add("found", found)
    graph.add("drawn", use, "frame", "found", options=options)
    return graph


def drawn(use, found, picture=BLACK, **options):
    return values(drawing(use, lambda _: found, picture, **options), [0])[0].rgb()


def test_masks_keypoints_and_corners_are_drawn_where_they_are():
    mask = np.zeros((1, 300, 400), bool)
    mask[0, 60:70, 60:70] = True
    points = [[[150, 100, 0.9], [150, 150, 0.1], [np.nan, 0, 1]]]
    found = Detections([[50, 50, 200, 200]], [0.9], [0], mask=mask, keypoints=points)
    lit = drawn("annotate", found, labels=False).any(axis=2)
    assert (lit[50, 120], lit[65, 65], lit[100, 150]) == (True, True, True)
    assert (lit[75, 65], lit[150, 150], lit[40, 60]) == (False, False, False)
    diamond = found.replace(corners=[[[125, 50], [200, 125], [125, 200], [50, 125]]])
    lit = drawn("annotate", diamond, labels=False).any(axis=2)
    assert (lit[162, 162], lit[200, 200]) == (True, False)


def test_a_trail_lasts_its_time():
    graph = drawing("annotate", lambda n: at((50 + 5 * n, 200), track_id=[1]))
    lit = values(graph, range(60))[-1].rgb().any(axis=2)[199:201].any(axis=0)
    assert (lit[205:320].all(), lit[:190].any()) == (True, False)


def test_labels_in_other_scripts_are_not_empty_boxes():
    def labelled(text):
        return Detections([[9, 99, 99, 199]], [0.9], [0], [text])

    graph = drawing("annotate", labelled)
    seen = watch(graph)
    texts = ["кот", "пёс", "γάτ", "قطة", "猫", "犬", "\U0010fff0", "\U0010fff1"]
    assert len({frame.rgb().tobytes() for frame in values(graph, texts)}) == len(texts)
    assert len(events(seen, "font_missing")) == 1


@pytest.mark.parametrize("use", ["annotate", "blur"])
def test_boxes_beyond_the_frame(use):
    boxes = [[-1e9, -50, -10, 1e9], [900, 0, 990, 50], [20, 20, 20, 20]]
    assert drawn(use, Detections(boxes, [1] * 3, [0] * 3, track_id=[1, 2, 3])).shape == BLACK.shape
    assert (drawn(use, Detections(), NOISE) == NOISE).all()


def detail(pixels):
    return np.abs(np.diff(np.asarray(pixels, float), axis=1)).mean()


@pytest.mark.parametrize("style", ["blur", "pixelate", "fill"])
def test_blur_hides_the_box_and_nothing_else(style):
    hidden = drawn("blur", Detections([[100, 100, 200, 200]], [1], [0]), NOISE, style=style)
    assert detail(hidden[85:215, 85:215]) < 1 < detail(NOISE) / 50
    changed = np.argwhere((hidden != NOISE).any(axis=2))
    assert (*changed.min(axis=0), *changed.max(axis=0)) == (85, 85, 214, 214)


def test_a_frame_without_detection_is_never_written_unblurred(tmp_path):
    def detector(number):
        if number % 4 == 1:
            raise ValueError("planted")
        box = [0, 0, 400, np.nan if number % 4 == 2 else 300]
        return None if number % 4 == 3 else Detections([box], [1], [0])

    graph = drawing("blur", detector, NOISE)
    graph.configure("found", on_error="continue")
    graph.add("video", "write_video", "drawn")
    graph.run(range(12), out=tmp_path).wait()
    written = clips.shown(tmp_path / "annotated.mp4", 400, 300)
    assert (len(written), max(map(detail, written)) < 1) == (9, True)


def test_plot_and_reprs(tmp_path):
    graph = flowlane.load("count", model=models.one_box(tmp_path / "m.onnx"))
    with graph.run([BLACK], keep_frames=True) as run:
        (result,) = run
    lit = np.asarray(result.plot()).any(axis=2)
    assert (lit[150, 20], lit[181, 200], result.image.any()) == (True, True, False)
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    assert "detections=Detections(#1 person 0.90)" in repr(result)
    assert repr(run.stats()).startswith("Summary(finished: 1 done, 0 dropped")
    with pytest.raises(FlowlaneError, match="keep_frames=True"):
        next(iter(graph.run([BLACK]))).plot()


def test_tags_make_room_for_each_other():
    def ink(*boxes):
        found = Detections(boxes, [0.9] * len(boxes), [0] * len(boxes), ["person"] * len(boxes))
        brightest = drawn("annotate", found).max(axis=2)
        return ((brightest > 0) & (brightest < 200)).sum()

    assert ink([50, 100, 90, 200], [60, 102, 99, 200]) == 2 * ink([50, 100, 90, 200]) > 0


@pytest.mark.parametrize(("rows", "value"), [(slice(4), np.nan), (slice(None), np.inf)])
def test_a_model_that_overflows_is_no_empty_scene(tmp_path, rows, value):
    table = np.zeros((1, 84, 84), "f4")
    table[0, 4, 0] = 0.9
    table[0, rows] = value
    model = models.constant(tmp_path / "m.onnx", {"o": table}, metadata={"task": "detect"})
    with pytest.raises(NodeError, match="gave NaN or infinity"):
        flowlane.load("blur", model=model).run([NOISE], out=tmp_path / "o").wait()


def test_a_frame_whose_tiles_were_all_skipped_is_hidden():
    graph = flowlane.Graph()
    graph.add("frames", "decode")
    graph.add("tiles", "tile", "frames", options={"size": 256})
    graph.add("found", lambda tile: None, "tiles", each=True)
    graph.add("hidden", "blur", "frames", graph.add("all", "stitch", "tiles", "found"))
    assert detail(values(graph, [NOISE])[0]) < 1
