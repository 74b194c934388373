import json
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import structlog

import flowlane
from flowlane import Context, OutputError, Stream, thread_budget
from tests.support.runs import chain, lines


def same(item):
    return item


def test_the_run_folder_holds_the_documented_fields(tmp_path):
    def picky(item):
        return {"half": item / 2} if item else 1 / item

    chain(same, (picky, {"on_error": "continue"})).run(
        Stream([4, 0], name="s"), out=tmp_path
    ).wait()
    header, done, failed, ended, end = lines(tmp_path / "evidence.jsonl")
    assert (header["type"], header["version"]) == ("run", 1)
    assert {"started", "graph", "models", "providers", "machine", "libraries"} <= header.keys()
    assert (done["stream"], done["frame"], done["outcome"]) == ("s", 0, "done")
    assert {"start_ms", "wait_ms", "work_ms", "cpu_ms"} <= done["stages"]["n1"].keys()
    assert done["arrived_ms"] <= done["stages"]["n0"]["start_ms"]
    assert (failed["outcome"], failed["node"]) == ("failed", "n1")
    assert failed["reason"] == "ZeroDivisionError: division by zero"
    assert (ended["type"], ended["event"], ended["state"]) == ("event", "stream_end", "finished")
    assert end["type"] == "end"
    (result,) = lines(tmp_path / "results.jsonl")
    assert (result["stream"], result["frame"], result["outputs"]) == ("s", 0, {"n1": {"half": 2}})
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["frames"] == end["frames"] == {"read": 2, "done": 1, "dropped": 0, "failed": 1}
    assert summary["streams"]["s"]["frames"] == summary["frames"]


def test_the_summary_agrees_with_numpy_over_the_evidence(tmp_path):
    dice = random.Random(1)

    def uneven(item):
        time.sleep(dice.expovariate(5000))
        return item

    summary = chain(same, uneven, same).run(range(2500), out=tmp_path).wait()
    latencies = [line["latency_ms"] for line in lines(tmp_path / "evidence.jsonl", "frame")]
    expected = {f"p{q}": np.percentile(latencies, q) for q in (50, 90, 95, 99)}
    expected |= {key: getattr(np, key)(latencies) for key in ("mean", "min", "max", "std")}
    assert summary.to_dict()["latency_ms"] == pytest.approx(expected, rel=0.01)
    assert summary.bottleneck == "n1"


def test_stats_is_a_snapshot_that_cannot_be_changed():
    with chain(same, in_flight=1).run(range(9)) as run:
        early = run.stats()
        run.wait()
    assert early.frames.done < run.stats().frames.done == 9
    with pytest.raises(AttributeError):
        early.fps = 1
    with pytest.raises(TypeError):
        early.streams["other"] = None


def test_an_earlier_run_is_never_overwritten(tmp_path):
    chain(same).run([1], out=tmp_path).wait()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OutputError, match="already holds a run"):
        chain(same).run([2], out=tmp_path).wait()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_output_that_is_not_json_is_named(tmp_path):
    with pytest.raises(OutputError, match=r"output 'n0' of frame 0.*to_json"):
        chain(lambda item: object()).run([1], out=tmp_path).wait()


def test_a_streams_name_cannot_lead_out_of_the_folder(tmp_path):
    @flowlane.node(per_stream=True)
    def note(item, ctx: Context):
        ctx.path("note.txt").write_text(ctx.stream)

    names = ["../../up", "/etc/x", "a/b", "a_b", "A_B", "観測"]
    chain(note).run(*(Stream([1], name=name) for name in names), out=tmp_path / "run").wait()
    assert sorted(p.read_text() for p in (tmp_path / "run").glob("note.*.txt")) == sorted(names)


def test_events_go_to_the_hosts_structlog():
    def warn(item, ctx: Context):
        ctx.event("too_dark", "warning", level_seen=3)

    with structlog.testing.capture_logs() as entries:
        chain(warn).run(Stream([1], name="s")).wait()
    structlog.reset_defaults()
    place = {"node": "n0", "stream": "s", "frame": 0}
    assert {"event": "too_dark", "log_level": "warning", "level_seen": 3, **place} in entries


def test_the_library_is_quiet(tmp_path):
    script = """
import logging, signal, sys
def state():
    handlers = [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)]
    return handlers, logging.root.handlers[:], sys.getswitchinterval()
before = state()
import flowlane
graph = flowlane.Graph()
graph.add("text", repr)
assert graph.run(range(3)).wait().frames.done == 3
assert state() == before
assert not {"av", "onnxruntime", "PIL"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "50000 100000"}, 1),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_the_thread_budget_follows_the_cgroup_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert thread_budget(tmp_path) == expected


@pytest.mark.parametrize("seed", range(5))
def test_tables_that_are_written_together_each_keep_their_own_rows(seed, tmp_path):
    dice = np.random.default_rng(seed)

    def rows():
        extra = dice.choice(["", "track_id", "note"])
        return [
            {
                "box": (dice.integers(0, 4000, 4) / 4).tolist(),
                "score": int(dice.integers(0, 9)) / 8,
                "class_id": (class_id := int(dice.integers(3))),
                "label": ["a", 'say "hi"', "blåbær"][class_id],
                **({extra: {"track_id": 7, "note": "x" * class_id}[extra]} if extra else {}),
            }
            for _ in range(dice.integers(1, 5))
        ]

    def table(rows):
        made = flowlane.Detections(**{str(key): [row[key] for row in rows] for key in rows[0]})
        return made[: len(rows) - 1]  # some have no rows

    given = [rows() for _ in range(300)]
    chain(table).run(given, out=tmp_path).wait()
    written = [line["outputs"]["n0"] for line in lines(tmp_path / "results.jsonl")]
    assert written == [own[:-1] for own in given]


def test_a_recorder_of_ones_own_writes_a_folder_that_reads_back(tmp_path):
    @flowlane.node(observer=True, batched=True)
    class Recorder:
        def __init__(self, ctx: Context):
            self.ctx, self.writer = ctx, flowlane.RunWriter(folder, ctx.provenance())

        def __enter__(self): ...

        def __call__(self, reports):
            self.writer.write(reports)

        def __exit__(self, *exception):
            self.writer.close(self.ctx.stats())

    folder, graph = str(tmp_path / "not yet/made"), chain(same)
    graph.add("own", Recorder)
    assert not flowlane.is_run_folder(folder)
    graph.run(range(5)).wait()
    assert flowlane.is_run_folder(folder)
    assert sorted(os.listdir(folder)) == sorted(flowlane.RUN_FILES)
    assert flowlane.read(folder).summary.frames.done == 5
