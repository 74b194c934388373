import json
import signal
import subprocess

import numpy as np
import pytest

from tests.support import clips
from tests.support.runs import command, command_line, eventually, lines

DETECT = "run", "detect", "--model", "model.onnx"


def test_run_writes_the_folder_and_a_table(desk):
    done = command(*DETECT, "clip.mp4", "--set", "video=true", "--set", "classes=person,car")
    assert done.returncode == 0
    (folder,) = (desk / "runs").iterdir()
    for text in ("12 read: 12 done", "fps", "p99", "cpu (raw)", "bottleneck", folder.name):
        assert text in done.stdout
    person = {"box": [44, 22, 84, 42], "score": 0.9, "class_id": 0, "label": "person"}
    assert lines(folder / "results.jsonl")[3] == {
        "stream": "clip.mp4",
        "frame": 3,
        "time": 0.1,
        "width": 128,
        "height": 64,
        "outputs": {"detections": [person]},
    }
    (track,) = clips.probe(folder / "annotated.mp4", "-show_streams")["streams"]
    assert (track["codec_name"], track["pix_fmt"]) == ("h264", "yuv420p")
    frames = clips.shown(folder / "annotated.mp4", 128, 64)
    assert len(frames) == 12
    assert np.ptp(frames[0, 35, [44, 64]].astype(int).sum(axis=1)) > 200  # the box, and within it


def test_json_goes_to_stdout_alone(desk):
    printed = json.loads(command(*DETECT, "clip.mp4", "--json", "--out", "o").stdout)
    assert printed == {**json.loads((desk / "o/summary.json").read_text()), "out": "o"}


def test_check_and_nodes(desk):
    assert "is valid" in command("check", "detect", "--model", "model.onnx").stdout
    assert "preprocess(frame" in command("nodes").stdout
    assert json.loads(command("nodes", "--json").stdout)["infer"]["traits"] == ["batched"]


def test_one_bad_source_among_good_ones_exits_1(desk):
    done = command(*DETECT, "clip.mp4", "gone.mp4", "--out", "o")
    assert (done.returncode, len(lines(desk / "o/results.jsonl"))) == (1, 12)
    assert "stream 'gone.mp4' failed: no such file" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run detect gone.mp4 --model model.onnx", "'gone.mp4' failed: no such file"),
        ("run detect empty.mp4 --model model.onnx", "'empty.mp4' failed: the file is empty"),
        ("run detect notes.txt --model model.onnx", "'notes.txt' failed: not a video"),
        ("run detect clip.mp4 --model cut.onnx", "'cut.onnx' is cut off"),
        ("run detect clip.mp4 --model notes.txt", "'notes.txt' is not an ONNX model"),
        ("run detect clip.mp4 --model yolo11n.pt", "yolo export model=yolo11n.pt format=onnx"),
        ("run detect clip.mp4 --set scor=1", "unknown param 'scor'; did you mean 'score'?"),
        ("run detect clip.mp4 --set score=high", "'high' was given"),
        ("run detect clip.mp4 --model model.onnx --out notes.txt/run", "cannot write to the"),
        ("run detect clip.mp4 --model model.onnx --set providers=cdua", "did you mean 'cuda'?"),
        ("run detect clip.mp4 --model model.onnx --duration soon", "not a duration"),
        ("run cycle.yaml clip.mp4", "cycle.yaml:2: node 'a': it is part of a cycle"),
        ("check gone.yaml", "gone.yaml: cannot read it"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(arguments, message, desk):
    (desk / "empty.mp4").touch()
    (desk / "notes.txt").write_text("Dear diary, " * 200)
    (desk / "cut.onnx").write_bytes((desk / "model.onnx").read_bytes()[:500])
    (desk / "cycle.yaml").write_text("nodes:\n  a: {use: annotate, input: a}")
    done = command(*arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("error:")) == (2, "", 1)
    assert message in done.stderr
    assert not (desk / "runs").exists()


def test_a_users_exception_shows_its_line(desk):
    (desk / "mine.py").write_text("def f(frame):\n    return 1 / 0\n")
    (desk / "g.yaml").write_text("nodes: {a: {use: decode}, b: {use: 'mine:f', input: a}}")
    done = command("run", "g.yaml", "clip.mp4")
    assert done.returncode == 1
    assert "node 'b' failed on frame 0 of stream 'clip.mp4': ZeroDivisionError" in done.stderr
    assert "mine.py:2: return 1 / 0" in done.stderr


@pytest.fixture
def slow_run(desk):
    clips.numbered("long.mp4", 2000)
    (desk / "slow.py").write_text("import time\ndef f(frame):\n    time.sleep(0.02)\n    return 1")
    (desk / "g.yaml").write_text("nodes: {a: {use: decode}, b: {use: 'slow:f', input: a}}")
    with subprocess.Popen(command_line("run", "g.yaml", "long.mp4", "--out", "o")) as process:
        results = desk / "o/results.jsonl"
        eventually(lambda: results.exists() and results.stat().st_size)
        yield process
        process.kill()


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_the_run_with_its_books_closed(sent, code, slow_run, desk):
    slow_run.send_signal(sent)
    assert slow_run.wait() == code
    evidence = lines(desk / "o/evidence.jsonl")
    frames = evidence[-1]["frames"]
    assert frames["read"] == frames["done"] + frames["dropped"] < 2000
    assert frames["read"] == len(lines(desk / "o/evidence.jsonl", "frame"))
    assert (frames["dropped"] == 0) == (sent == signal.SIGTERM)


def test_a_killed_run_is_readable(slow_run, desk):
    slow_run.kill()
    slow_run.wait()
    assert lines(desk / "o/results.jsonl")[0]["frame"] == 0
    assert json.loads((desk / "o/summary.json").read_text())["state"] == "running"
