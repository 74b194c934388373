"""Resuming, rotating, and running out of disk."""

import json
import os
import random
import resource
import subprocess
from pathlib import Path

import pytest

import flowlane
from flowlane import OutputError, Stream
from tests.support import clips, models
from tests.support.runs import chain, command, command_line, eventually, lines

DETECT = "run", "detect", "in", "--model", "model.onnx"


@pytest.fixture
def folder(desk):
    """Forty clips of 12 frames."""
    Path("in").mkdir()
    for number in range(40):
        os.link("clip.mp4", f"in/{number}.mp4")


def stored(stem, kind=None):
    return [line for path in sorted(Path("o").glob(f"{stem}*.jsonl")) for line in lines(path, kind)]


def frames_in(rows):
    return sorted((row["stream"], row["frame"]) for row in rows)


def assert_whole():
    expected = sorted((f"in/{clip}.mp4", frame) for clip in range(40) for frame in range(12))
    assert frames_in(stored("results")) == frames_in(stored("evidence", "frame")) == expected
    summary = json.loads(Path("o/summary.json").read_text())
    assert summary["frames"] == {"read": 480, "done": 480, "dropped": 0, "failed": 0}
    assert {stream["state"] for stream in summary["streams"].values()} == {"finished"}
    assert stored("evidence", "end") == stored("evidence")[-1:]


def ended():
    return sum(path.read_text().count("stream_end") for path in Path("o").glob("evidence.jsonl"))


def test_a_run_that_is_killed_twice_resumes_with_no_line_lost_or_doubled(folder):
    detect, kept = (*DETECT, "--set", "video=true"), []
    for flag, enough in (("--out", 5), ("--resume", 15)):
        with subprocess.Popen(command_line(*detect, flag, "o")) as process:
            eventually(lambda enough=enough: ended() >= enough)
            process.kill()
        assert ended() < 40
        kept = kept or [
            line for line in stored("evidence", "frame") if line["stream"] == "in/0.mp4"
        ]
    assert command(*detect, "--resume", "o").returncode == 0
    assert_whole()
    assert [line for line in stored("evidence", "frame") if line["stream"] == "in/0.mp4"] == kept
    videos = list(Path("o").glob("*.mp4"))
    assert chain("decode").run(*videos).wait().frames.done == 12 * len(videos) == 480


@pytest.mark.parametrize("seed", range(8))
def test_files_cut_off_anywhere_resume_whole(seed, folder):
    dice = random.Random(seed)
    graph = flowlane.load("detect", model="model.onnx", max_file_size=dice.choice([None, "30kB"]))
    graph.run("in", out="o").wait()
    for path in (Path("o/results.jsonl"), Path("o/evidence.jsonl")):
        os.truncate(path, dice.randrange(min(3000, path.stat().st_size - 1), path.stat().st_size))
    graph.run("in", out="o", resume=True).wait()
    assert_whole()
    assert list(graph.run("in", out="o", resume=True)) == []
    assert_whole()


def test_new_changed_and_failed_clips_are_read_on_resuming(folder):
    Path("in/39.mp4").unlink()
    Path("in/39.mp4").write_text("not yet a video")
    Path("in/38.mp4").unlink()
    Path("in/37.mp4").unlink()
    clips.numbered("in/37.mp4", 20)
    assert command(*DETECT, "--out", "o").returncode == 1
    for number in (37, 38, 39):
        Path(f"in/{number}.mp4").unlink(missing_ok=True)
        os.link("clip.mp4", f"in/{number}.mp4")
    assert "resumed skipped=37" in command(*DETECT, "--resume", "o").stderr
    assert_whole()


def test_a_file_that_has_gone_keeps_its_results_and_new_params_redo_one(desk):
    graph = flowlane.load("detect", model="model.onnx")
    os.link("clip.mp4", "gone.mp4")
    graph.run("gone.mp4", Stream("clip.mp4", params={"every": 6}), out="o").wait()
    os.unlink("gone.mp4")
    graph.run("gone.mp4", "clip.mp4", out="o", resume=True).wait()
    assert frames_in(stored("results")) == [
        (s, n) for s in ("clip.mp4", "gone.mp4") for n in range(12)
    ]


def test_a_refused_run_changes_nothing(folder):
    command(*DETECT, "--out", "o")
    before = {path: path.read_bytes() for path in Path("o").iterdir()}

    def refusal(*arguments):
        done = command(*arguments)
        assert done.returncode == 2
        assert {path: path.read_bytes() for path in Path("o").iterdir()} == before
        return done.stderr

    assert "params.score was None, and is now 0.5" in refusal(
        *DETECT, "--resume=o", "--set=score=.5"
    )
    assert "is not a file" in refusal(*DETECT, "--resume", "o", "--realtime")
    assert "there is no run in it" in refusal(*DETECT, "--resume", "in")
    elsewhere = "run", "detect", "--model", "model.onnx"
    assert "it read other sources" in refusal(*elsewhere, "./in", "--resume", "o")
    assert "no such file" in refusal(*elsewhere, "gone.mp4", "--out", "o")
    model = Path("model.onnx")
    model.write_bytes(model.read_bytes().replace(b"person", b"people"))
    assert "the model of node 'raw' has changed" in refusal(*DETECT, "--resume", "o")


def test_a_changed_card_is_a_changed_model(desk):
    models.one_box("m.onnx")
    for resume, labels in ((False, "[a, b]"), (True, "[b, a]")):
        Path("card.yaml").write_text(f"source: m.onnx\nlabels: {labels}")
        run = flowlane.load("detect", model="card.yaml").run("clip.mp4", out="o", resume=resume)
        if not resume:
            run.wait()
    with pytest.raises(OutputError, match=r"the model of node 'raw' has changed"):
        run.wait()


def test_a_run_that_is_still_going_cannot_be_resumed(desk):
    graph = chain("decode", in_flight=1)
    with graph.run("clip.mp4", out="o"), pytest.raises(OutputError, match="still writing"):
        graph.run("clip.mp4", out="o", resume=True).wait()


@pytest.mark.parametrize("keep_files", [None, 2])
def test_files_rotate_within_their_size(keep_files, desk):
    graph = chain(repr)
    graph.add("record", "record", options={"max_file_size": "20kB", "keep_files": keep_files})
    graph.run(Stream(range(2000), name="s"), out="o").wait()
    assert max(path.stat().st_size for path in Path("o").iterdir()) <= 20_000
    parts = sorted(Path("o").glob("evidence*"))
    assert {lines(part)[0]["type"] for part in parts} == {"run"}
    assert len(parts) == 3 if keep_files else parts[0].name == "evidence.0001.jsonl"
    for rows in (stored("results"), stored("evidence", "frame")):
        assert [row["frame"] for row in rows] == list(
            range(rows[0]["frame"] if keep_files else 0, 2000)
        )


def test_a_full_disk_is_a_clear_error_that_leaves_whole_lines_and_can_be_resumed(folder):
    def no_room():  # writes past it fail as they do on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    done = command(*DETECT, "--out", "o", preexec_fn=no_room)
    assert (done.returncode, done.stderr.count("error:")) == (1, 1)
    assert "evidence.jsonl': File too large" in done.stderr
    assert 50 < len(stored("evidence", "frame")) <= len(stored("results")) < 480
    assert json.loads(Path("o/summary.json").read_text())["state"] == "failed"
    assert command(*DETECT, "--resume", "o").returncode == 0
    assert_whole()
