import json
import shutil
import time
from itertools import count

import pytest

from flowlane import Classes, Detections, Stream
from tests.support import clips
from tests.support.inline import answer, flowlane_command, refusal
from tests.support.runs import chain

ONLY_BOXES = "--skip", "latency", "--skip", "throughput"


def detector(*, shift=0, label="cat", seconds=0.0, fails=()):
    def detect(number):
        time.sleep(seconds)
        if number in fails:
            raise ValueError("planted")
        boxes = [[shift, 0, shift + 100, 100], [500, 0, 600, 100]]
        return Detections(boxes, [0.9, 0.8], [0, 1], [label, "dog"])

    return detect, {"on_error": "continue"}


def made(folder, node, *streams):
    chain(node).run(*streams or [range(20)], out=folder).wait()
    return folder


def checks(*arguments, code=0):
    return {check["name"]: check for check in answer("compare", *arguments, code=code)["checks"]}


def test_a_planted_slowdown_fails_and_a_run_passes_against_itself(tmp_path):
    old = made(tmp_path / "a", detector(seconds=0.04))
    new = made(tmp_path / "b", detector(seconds=0.08))
    assert {check["verdict"] for check in checks(old, old).values()} == {"pass"}
    found = checks(old, new, code=1)
    assert [found[name]["verdict"] for name in ("fps", "p50_ms")] == ["regression"] * 2
    assert found["agreement"]["candidate"] == 1
    assert flowlane_command("compare", new, old).stdout.endswith("\npass\n")
    assert checks(old, new, "--max-slowdown", "90%", "--max-latency-rise", "900%")


@pytest.mark.parametrize(
    ("change", "flags", "counts", "code"),
    [
        ({"shift": 33}, [], "40 matched, 0 missed, 0 extra", 0),  # IoU 67/133
        ({"shift": 34}, [], "20 matched, 20 missed, 20 extra", 1),  # IoU 66/134
        ({"shift": 34}, ["--iou", 0.4], "40 matched, 0 missed, 0 extra", 0),
        ({"label": "lynx"}, [], "20 matched, 20 missed, 20 extra", 1),
        ({"fails": (0, 19)}, [], "36 matched, 4 missed, 0 extra", 1),
        ({"fails": (0, 19)}, ["--min-agreement", "90%"], "36 matched, 4 missed, 0 extra", 0),
    ],
)
def test_agreement(tmp_path, change, flags, counts, code):
    old, new = made(tmp_path / "a", detector()), made(tmp_path / "b", detector(**change))
    assert checks(old, new, *ONLY_BOXES, *flags, code=code)["agreement"]["detail"] == counts


def test_drops_count_as_misses(tmp_path):
    camera = Stream(clips.numbered(tmp_path / "a.mp4", 20), realtime=True)
    old, new = tmp_path / "a", tmp_path / "b"
    chain("decode", detector()).run(camera, out=old).wait()
    chain("decode", detector(seconds=0.15)).run(camera, out=new).wait()
    done = [{json.loads(x)["frame"] for x in (f / "results.jsonl").open()} for f in (old, new)]
    found = checks(old, new, *ONLY_BOXES, code=1)["agreement"]
    assert found["candidate"] == len(done[0] & done[1]) / len(done[0])


def test_classifiers_are_compared_by_their_best_class(tmp_path):
    old = made(tmp_path / "a", lambda n: Classes([0.9, 0.1], [1, 2]))
    new = made(tmp_path / "b", lambda n: Classes([0.9, 0.1], [1 if n else 2, 3]))
    found = checks(old, new, *ONLY_BOXES, code=1)["agreement"]
    assert found["detail"] == "19 matched, 1 missed, 1 extra"


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([100, 101, 99], [80, 81, 79], "regression"),
        ([100, 130, 70], [80, 105, 60], "inconclusive"),
        ([100, 130, 70], [101, 129, 71], "inconclusive"),
        ([100, 130, 70], [100, 130, 70], "pass"),
        ([100, 130, 70], [40, 45, 35], "regression"),
        ([100, 101, 99], [97, 98, 96], "pass"),
        ([100, 101, 99], [50], "regression"),
        ([100, 125], [56], "regression"),
        ([100], [44, 56], "regression"),
        ([100, 125], [85], "inconclusive"),
        ([100, 300], [85], "inconclusive"),
    ],
)
def test_repeated_runs_and_their_noise(tmp_path, old, new, verdict):
    original = made(tmp_path / "original", detector())
    summary = json.loads((original / "summary.json").read_text())
    for side, rates in (("a", old), ("b", new)):
        for index, fps in enumerate(rates):
            copy = shutil.copytree(original, tmp_path / side / str(index))
            (copy / "summary.json").write_text(json.dumps({**summary, "fps": fps}))
    sides = "compare", tmp_path / "a", tmp_path / "b/*"
    assert answer(*sides, code=verdict == "regression")["verdict"] == verdict
    assert flowlane_command(*sides, "--strict").exit_code == (verdict != "pass")


def test_sources_are_known_by_their_content(tmp_path):
    clip = clips.numbered(tmp_path / "clip.mp4", 5)
    moved = shutil.copy(clip, tmp_path / "moved.mp4")
    old, new = made(tmp_path / "a", "decode", clip), made(tmp_path / "b", "decode", moved)
    assert answer("compare", old, new, *ONLY_BOXES)["verdict"] == "pass"
    paced = made(tmp_path / "c", "decode", Stream(clip, realtime=True))
    assert "as a camera in only one" in refusal("compare", old, paced)
    both = made(tmp_path / "d", "decode", clip, moved)
    assert "moved.mp4' is only in the second" in refusal("compare", old, both)
    (tmp_path / "clip.mp4").write_bytes(moved.read_bytes().replace(b"x264", b"x999"))
    assert "different sources" in refusal("compare", old, made(tmp_path / "e", "decode", clip))


def test_a_candidate_that_did_not_end_is_a_regression(tmp_path):
    old, new = made(tmp_path / "a", detector()), made(tmp_path / "b", detector())
    (new / "summary.json").unlink()
    assert "killed" in checks(old, new, *ONLY_BOXES, code=1)["ending"]["detail"]


def test_bad_input(tmp_path):
    old = made(tmp_path / "a", detector())
    assert "20 frames in one" in refusal("compare", old, made(tmp_path / "b", detector(), range(9)))
    assert "no folder matches" in refusal("compare", old, tmp_path / "x*")
    assert "takes a percentage" in refusal("compare", old, old, "--max-slowdown", "0.1")


def stopped(folder, node, frames):
    def numbers():
        for number in count():
            if number == frames:
                run.close()
            yield number

    run = chain(node).run(Stream(numbers(), name="s"), out=folder)
    assert run.wait().state == "stopped"
    return folder


def test_a_stopped_run_answers_for_the_frames_that_it_lost_at_its_end(tmp_path):
    old = stopped(tmp_path / "a", detector(), 60)
    shorter = stopped(tmp_path / "b", detector(), 30)
    assert checks(old, shorter, *ONLY_BOXES)["agreement"]["candidate"] == 1
    broken = stopped(tmp_path / "c", detector(fails=range(5, 99)), 30)
    assert checks(old, broken, *ONLY_BOXES, code=1)["agreement"]["candidate"] < 0.2


def test_a_resumed_run_is_pointed_out(tmp_path):
    clip = clips.numbered(tmp_path / "clip.mp4", 5)
    old, new = made(tmp_path / "a", "decode", clip), made(tmp_path / "b", "decode", clip)
    chain("decode").run(clip, out=new, resume=True).wait()
    notes = answer("compare", old, new, *ONLY_BOXES)["notes"]
    assert [note.split("'")[1] for note in notes if "was resumed" in note] == [str(new)]
    assert "was resumed" in " ".join(answer("report", new)["notes"])
    assert "was resumed" not in " ".join(answer("report", old)["notes"])


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ({"entered": 3}, {"entered": 0}, "inconclusive"),
        *(
            (*([{"box": [0, 0, 9, 9], "label": "car", "kind": k}] for k in ("van", other)), verdict)
            for other, verdict in (("van", "pass"), ("taxi", "regression"))
        ),
    ],
)
def test_counts_and_second_models_do_not_pass_unseen(first, second, verdict, tmp_path):
    for name, value in (("a", first), ("b", second)):
        chain(lambda item: item).run([value] * 3, out=tmp_path / name).wait()
    flags = "--skip", "throughput", "--skip", "latency", "--strict"
    found = answer("compare", tmp_path / "a", tmp_path / "b", *flags, code=verdict != "pass")
    assert found["verdict"] == verdict
