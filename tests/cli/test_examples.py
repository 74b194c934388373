import subprocess
import sys
from pathlib import Path

import pytest

import flowlane
from tests.support import clips, models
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


def test_following(desk):
    assert printed("follow_people.py", "clip.mp4", "model.onnx") == [
        "person 1: from 0.00 to 0.37 s"
    ]


def outputs(name, **params):
    graph = flowlane.load(EXAMPLES / name, model="model.onnx", **params)
    return list(graph.run("clip.mp4", out=name))[-1].outputs


def test_the_graphs_of_the_guides(desk):
    assert outputs("doorway.yaml")["queue"].inside[0]["seconds"] == pytest.approx(11 / 30, abs=1e-3)
    classifier = models.mean_colour("colour.onnx")
    assert outputs("second_look.yaml", classifier=classifier)["detections"].kind_id[0] >= 0
    assert len(outputs("small_objects.yaml", size=64)["detections"]) >= 3
    assert len(outputs("hide_people.yaml")["people"]) == 1
    assert len(clips.shown(desk / "hide_people.yaml/blurred.mp4", 128, 64)) == 12


@pytest.mark.parametrize("name", ["track", "count", "tiled", "blur"])
def test_the_bundled_graphs_take_the_params_of_detect(desk, name):
    graph = flowlane.load(name, model="model.onnx", every=4, video=True, max_file_size="10kB")
    assert [len(result["detections"]) for result in graph.run("clip.mp4", out="o")] == [1] * 3
    assert len(list(desk.glob("o/*.mp4"))) == 1


def test_count_prints_its_totals(desk):
    done = command("run", "count", "clip.mp4", "--model", "model.onnx")
    assert "clip.mp4, line: 0 entered, 0 exited" in done.stdout


def test_mistakes_with_bundled_graphs(desk):
    fixed = "nodes: {a: {graph: detect, inherit_params: true, with: {classes: [person]}}}"
    Path("g.yaml").write_text(fixed)
    with pytest.raises(flowlane.GraphError, match="setting 'classes' changes nothing"):
        flowlane.load("g.yaml", model="model.onnx", classes=["car"])
    with pytest.raises(flowlane.FlowlaneError, match="detections"):
        flowlane.load("classify", model="model.onnx")


def test_providers_that_are_given_beat_a_cards_auto(desk):
    Path("card.yaml").write_text("source: model.onnx\nproviders: [auto]")
    graph = flowlane.load("detect", model="card.yaml", providers=["CPUExecutionProvider"])
    assert graph.run("clip.mp4").wait().providers == {"raw": "CPUExecutionProvider"}
