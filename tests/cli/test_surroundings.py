"""The command when nobody reads its log, and when it is told to end while a node hangs."""

import json
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import av
import pytest

from tests.support import clips
from tests.support.runs import command_line, eventually, lines
from tests.support.servers import MjpegCamera, free_port, web_server

DETECT = "run", "detect", "--model", "model.onnx", "--out", "o"

HANGING = """
import pathlib, time, flowlane

def hang(*_):
    pathlib.Path("hanging").touch()
    time.sleep(600)

class Fine:
    def __enter__(self): ...
    def __call__(self, item): ...
    def __exit__(self, *exception): ...

class Entering(Fine):
    __enter__ = hang

class Leaving(Fine):
    __exit__ = hang

@flowlane.node(per_stream=True)
class LeavingAStream(Leaving): ...

@flowlane.node(observer=True)
def observing(report):
    hang()
"""


@contextmanager
def started(*arguments, **settings):
    with subprocess.Popen(command_line(*arguments), **settings) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(params=["a closed pipe", "a full disk"])
def unheard(request):
    """Starts the command with a standard error that cannot be written to."""

    @contextmanager
    def start(*arguments):
        with open("/dev/full", "w") as full:
            stderr = full if request.param == "a full disk" else subprocess.PIPE
            with started(*arguments, stdout=subprocess.DEVNULL, stderr=stderr) as process:
                if process.stderr:
                    process.stderr.close()
                yield process

    return start


def summary():
    return json.loads(Path("o/summary.json").read_text())


def test_a_damaged_clip_gives_every_frame_that_it_has(desk, unheard):
    clip = Path(clips.numbered("damaged.mp4", 90))
    with av.open(clip) as container:
        at = list(container.demux())[40].pos
    clip.write_bytes(clip.read_bytes()[:at] + b"\xff" * 6 + clip.read_bytes()[at + 6 :])
    with unheard(*DETECT, clip) as process:
        assert process.wait(60) == 0
    assert summary()["frames"]["done"] == len(clips.shown(clip, 8, 8)) > 80
    assert "damaged_packet" in [line["event"] for line in lines(desk / "o/evidence.jsonl", "event")]


def test_a_folder_with_a_junk_file_ends_with_the_others_done(desk, unheard):
    (desk / "videos").mkdir()
    (desk / "clip.mp4").rename("videos/good.mp4")
    (desk / "videos/junk.mp4").write_text("not a video")
    with unheard(*DETECT, "videos") as process:
        assert process.wait(60) == 1
    assert summary()["frames"]["done"] == 12


def test_a_camera_is_read_after_it_reconnects(desk, unheard):
    port, results = free_port(), desk / "o/results.jsonl"
    with unheard(*DETECT, f"http://127.0.0.1:{port}/video") as process:
        evidence = desk / "o/evidence.jsonl"
        eventually(lambda: evidence.exists() and "reconnecting" in evidence.read_text())
        with web_server(MjpegCamera, port):
            eventually(lambda: results.exists() and results.read_text().count("\n") > 3)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
    assert summary()["streams"]["stream-0"]["reconnects"] == 1


@pytest.mark.parametrize("node", ["Entering", "Leaving", "LeavingAStream", "observing"])
def test_sigterm_ends_a_run_whose_node_hangs(node, desk):
    (desk / "hanging.py").write_text(HANGING)
    (desk / "g.yaml").write_text(f"nodes: {{a: {{use: decode}}, b: {{use: 'hanging:{node}'}}}}")
    arguments = "run", "g.yaml", "clip.mp4", "--out", "o"
    with started(*arguments, stderr=subprocess.PIPE, text=True) as process:
        eventually((desk / "hanging").exists)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        assert "b[0]" in process.stderr.read()
