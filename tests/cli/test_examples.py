import subprocess
import sys
from pathlib import Path

from tests.support.runs import command, lines

EXAMPLES = Path(__file__).parents[2] / "examples"


def printed(script, *arguments):
    line = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.check_output(line, text=True).splitlines()


def test_the_script(desk):
    output = printed("count_people.py", "clip.mp4", "model.onnx")
    assert output[3] == "  0.10 s: 1 people"
    assert output[-1].startswith("12 frames at ")


def test_the_async_service(desk):
    output = printed("async_service.py", "clip.mp4", "model.onnx")
    assert "frame 11: Detections(person 0.90)" in output
    assert any(line.startswith("health: ") for line in output)


def test_the_graph_with_its_own_node(desk):
    graph = EXAMPLES / "own_node/busiest.yaml"
    assert command("run", graph, "clip.mp4", "--model", "model.onnx", "--out", "o").returncode == 0
    assert [line["outputs"]["busiest"] for line in lines(desk / "o/results.jsonl")] == [1] * 12
    assert lines(desk / "o/evidence.jsonl", "event")[0]["event"] == "new_peak"
