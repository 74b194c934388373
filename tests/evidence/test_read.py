import csv
import json
import random
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import flowlane
from flowlane import Detections, OutputError, Stream
from tests.support import clips
from tests.support.inline import answer, flowlane_command, refusal
from tests.support.runs import chain, command_line, eventually, lines


def boxes(number):
    count = number % 3
    return Detections([[number, 1, number + 5, 9]] * count, [0.5] * count, [7] * count)


def recorded(folder, node=boxes, frames=30, **record):
    graph = chain(node)
    graph.add("record", "record", options=record)
    graph.run(Stream(range(frames), name="s"), out=folder).wait()
    return flowlane.read(folder)


def test_pandas_takes_the_rows_across_rotated_files(tmp_path):
    run = recorded(tmp_path, frames=600, max_file_size="10kB")
    assert len(list(tmp_path.glob("results.*.jsonl"))) > 3
    rows = pd.DataFrame(run.rows())
    assert list(rows.frame) == [n for n in range(600) for _ in range(n % 3)]
    assert list(rows.x2 - rows.frame) == [5] * 600
    assert (set(rows.output), set(rows.label), rows.class_id.dtype) == ({"n0"}, {"7"}, "int64")
    evidence = pd.DataFrame(run.evidence())
    assert list(evidence.frame) == list(range(600))
    assert evidence["n0.work_ms"].mean() == pytest.approx(run.summary.stages["n0"].work_ms.mean)
    assert run.summary.to_dict() == json.loads((tmp_path / "summary.json").read_text())
    assert [row["event"] for row in run.events()] == ["stream_end"]
    assert run.is_whole


def test_a_run_whose_oldest_files_were_deleted(tmp_path):
    run = recorded(tmp_path, frames=600, max_file_size="10kB", keep_files=1)
    frames = [row["frame"] for row in run.evidence()]
    assert (run.is_whole, run.summary.frames.done) == (False, 600)
    assert frames == list(range(frames[0], 600))
    assert frames[0] > 0


@pytest.mark.parametrize("stem", ["evidence", "results"])
@pytest.mark.parametrize("place", [1, -1])
def test_any_missing_file_is_noticed(tmp_path, stem, place):
    recorded(tmp_path, frames=600, max_file_size="10kB")
    assert not flowlane_command("export", tmp_path).stderr
    sorted(tmp_path.glob(f"{stem}.*.jsonl"))[place].unlink()
    assert not flowlane.read(tmp_path).is_whole
    assert "only what is left" in flowlane_command("export", tmp_path, "--overwrite").stderr
    found = answer("compare", tmp_path, tmp_path)
    assert (found["verdict"], found["checks"][-1]["name"]) == ("inconclusive", "agreement")


def test_export_makes_its_folder_and_ignores_no_option(tmp_path):
    recorded(tmp_path)
    for kind in ("csv", "coco"):
        assert answer("export", tmp_path, "--format", kind, "--out", tmp_path / kind / "x")["rows"]
    assert "not for the evidence" in refusal("export", tmp_path, "--table=evidence", "--only=n0")
    assert "is for CSV" in refusal("export", tmp_path, "--table=events", "--format=mot")


def test_the_docs_example_works_without_detections(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/reports.md").read_text()
    monkeypatch.chdir(tmp_path)
    graph = flowlane.Graph()
    graph.add("detections", lambda n: boxes(0), graph.add("raw", abs))
    graph.run(range(3), out="runs/today").wait()
    exec(page.split("```python")[1].split("```")[0], names := {})
    assert (len(names["people"]), len(names["slowest"])) == (0, 3)


def test_no_line_is_missed_while_the_run_rotates_its_files(tmp_path):
    graph = chain(boxes)
    graph.add("record", "record", options={"max_file_size": "10kB"})
    with graph.run(range(3000), out=tmp_path) as run:
        assert next(result for result in run if result.frame == 300)
        stored = flowlane.read(tmp_path).results()
        seen = [next(stored)["frame"]]
        run.wait()
    assert seen + [line["frame"] for line in stored] == list(range(3000))


def test_values_of_other_shapes_are_flattened(tmp_path):
    shapes = [3, {"in": 1, "by": {"car": 2}, "frame": "own"}, ["a", "b"], None]
    rows = list(recorded(tmp_path, lambda n: shapes[n], frames=4).rows())
    head = ("stream", "time", "width", "height", "output")
    assert [{k: v for k, v in row.items() if k not in head} for row in rows] == [
        {"frame": 0, "value": 3},
        {"frame": 1, "in": 1, "by.car": 2, "frame_": "own"},
        {"frame": 2, "value": "a"},
        {"frame": 2, "value": "b"},
    ]
    with pytest.raises(OutputError, match="unknown output 'n1'"):
        list(flowlane.read(tmp_path).rows("n1"))


def test_a_killed_run_is_counted_from_its_evidence(tmp_path):
    (tmp_path / "g.yaml").write_text("nodes: {frames: {use: decode}}")
    clip, out = clips.numbered(tmp_path / "a.mp4", 20), tmp_path / "o"
    line = command_line("run", tmp_path / "g.yaml", clip, "--loop", "--out", out)
    with subprocess.Popen(line) as process:
        eventually(lambda: (path := out / "results.jsonl").exists() and path.stat().st_size > 9000)
        process.kill()
    for name in ("evidence.jsonl", "results.jsonl"):
        whole = (out / name).read_bytes().rpartition(b"\n")[0] + b"\n"
        (out / name).write_bytes(whole)
    written = len(lines(out / "evidence.jsonl", "frame"))
    for name in ("evidence.jsonl", "results.jsonl"):
        with (out / name).open("a") as file:
            file.write('{"stream": "cut o')
    run = flowlane.read(out)
    assert (run.summary.state, run.summary.frames.done) == ("running", written)
    assert run.summary.streams[clip].frames.done == written
    times = [line["time"] for line in run.results()]
    assert times == pytest.approx([number / 30 for number in range(len(times))], abs=1e-3)
    assert "killed" in answer("report", out)["notes"][0]
    (out / "summary.json").unlink()
    assert flowlane.read(out).summary.frames.done == written


FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "\r=1"]


def test_csv_keeps_text_as_text(tmp_path):
    texts = [*FORMULAS, 'a,"b"\n人']
    recorded(tmp_path, lambda n: {"=key": texts[n], "n": -n}, frames=len(texts))
    assert answer("export", tmp_path)["rows"] == len(texts)
    assert (tmp_path / "results.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=key"] for row in rows] == [*("'" + text for text in FORMULAS), texts[-1]]
    assert list(pd.read_csv(tmp_path / "results.csv").n) == [-n for n in range(len(texts))]
    assert "exists already" in refusal("export", tmp_path)
    assert answer("export", tmp_path, "--table", "evidence")["rows"] == len(texts)


def everything(folder):
    run = flowlane.read(folder)
    return run.summary, list(run.rows()), list(run.evidence()), list(run.events())


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("evidence.jsonl", '"version":1', '"version":2', "evidence.jsonl is of format version 2"),
        ("summary.json", '"version": 1', '"version": 2', "summary.json is of format version 2"),
        ("summary.json", '"fps"', "fps", "summary.json is damaged"),
        ("evidence.jsonl", '"frame":3,', '"frame":"x",', "line 5 of evidence.jsonl is damaged"),
        ("evidence.jsonl", '"type":"run"', '"type":"x"', "does not begin with a header"),
        ("results.jsonl", '"frame":3,', "", "line 4 of results.jsonl is damaged"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, name, old, new, message):
    recorded(tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new, 1))
    with pytest.raises(OutputError, match=message) as caught:
        everything(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_a_wrong_folder_is_named(tmp_path):
    recorded(tmp_path / "runs/today")
    assert "no such folder" in refusal("report", tmp_path / "nothing")
    assert f"did you mean '{tmp_path}/runs/today'" in refusal("report", tmp_path / "runs")
    assert "it is a file" in refusal("export", tmp_path / "runs/today/summary.json")


def test_random_damage_gives_only_our_errors(tmp_path):
    recorded(tmp_path, frames=5)
    pick, refused = random.Random(0), 0
    files = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    for _ in range(400):
        path, content = pick.choice(list(files.items()))
        at = pick.randrange(len(content))
        junk = pick.choice([b"", b"-", b"9e99", b"\xff", b"null", b'"', b"\n", b"x", b"0"])
        path.write_bytes(content[:at] + junk + content[at + pick.randrange(3) :])
        try:
            everything(tmp_path)
        except OutputError:
            refused += 1
        path.write_bytes(content)
    assert 100 < refused < 400
