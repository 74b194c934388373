import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import flowlane
from flowlane import ProviderError
from flowlane_cli.bench import bench
from flowlane_cli.compile import compile
from flowlane_graphs import SAMPLE_CLIP
from flowlane_nodes import Compiled, compile_model, diagnose, time_model
from flowlane_nodes.providers.ort import CpuProvider
from tests.support import models
from tests.support.runs import command, values


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
def test_a_compiled_model_runs_without_its_source(provider, desk):
    Path("card.yaml").write_text("source: model.onnx\nlabels: [hat, cap]\ninput: {align: top-left}")
    before = values(flowlane.load("detect", model="card.yaml"), "clip.mp4")
    made = json.loads(command("compile", "card.yaml", "--provider", provider, "--json").stdout)
    again = command("compile", "card.yaml", "--provider", provider)
    assert (again.returncode, "exists already" in again.stderr) == (2, True)
    Path("card.yaml").unlink()
    Path("model.onnx").unlink()
    with flowlane.load("detect", model=made["path"]).run("clip.mp4") as run:
        assert [result["detections"] for result in run] == before
    assert run.stats().providers == {"raw": provider}
    assert {path.name for path in desk.iterdir()} == {"clip.mp4", made["path"]}


@pytest.mark.download
@pytest.mark.parametrize("provider", ["cpu", "openvino"])
def test_a_model_with_weights_elsewhere_compiles_into_one_file(provider, desk):
    path = compile_model("resnet18", provider).path
    ours, theirs = (
        values(flowlane.load("classify", model=m, end=0.1), SAMPLE_CLIP)[0]
        for m in (path, "resnet18")
    )
    assert ours.label.tolist() == theirs.label.tolist()
    assert np.abs(ours.score - theirs.score).max() < 0.001


class Miscompiling(CpuProvider):
    def compile(self, model, example, batch, host):
        return Compiled("onnx", model.path.read_bytes().replace(b"Add", b"Sub"))

    def open(self, model, example, batch, host):
        session = super().open(model, example, batch, host)
        run = session.run
        session.run = lambda frames: run([example])  # as a graph that ignores its inputs
        return session


def test_an_artifact_that_disagrees_is_not_written(desk):
    models.affine("affine.onnx")
    Path("old.onnx").write_text("the last good one")
    before = sorted(desk.iterdir())
    with pytest.raises(ProviderError, match="differ from the source's"):
        compile_model("affine.onnx", f"{__name__}:Miscompiling", out="old.onnx", overwrite=True)
    assert (sorted(desk.iterdir()), Path("old.onnx").read_text()) == (before, "the last good one")


def test_a_provider_that_compiles_nothing_is_an_error(desk):
    done = command("compile", "model.onnx", "--provider", "CPUExecutionProvider")
    assert (done.returncode, "cannot compile model.onnx" in done.stderr) == (2, True)


def test_doctor_says_how_far_each_provider_gets(desk):
    done = command("doctor", "model.onnx", "--device", 99, "--json")
    found = {row["provider"]: row for row in json.loads(done.stdout)}
    assert done.returncode == 0
    assert found["cpu"]["passed"][-1] == found["openvino"]["passed"][-1] == "agrees"
    assert found["cuda"]["failed"] in ("installed", "device present")
    assert all(row["remedy"] for row in found.values() if row["failed"])


def test_doctor_registers_a_real_plugin_and_fails_for_one_that_was_asked_for():
    pytest.importorskip("onnxruntime_ep_openvino")
    done = command("doctor", "--provider", "ort-openvino", "--device", 99)
    assert done.returncode == 1
    assert "installed, libraries load, FAILED: device present" in done.stdout


def test_doctor_finds_a_provider_that_runs_wrongly():
    (found,) = diagnose(providers=[f"{__name__}:Miscompiling"])
    assert (found.passed[-1], found.failed) == ("ran", "agrees")


@pytest.mark.parametrize(
    ("subcommand", "function", "name"),
    [
        (compile, compile_model, "tolerance"),
        (bench, time_model, "warmup"),
        (bench, time_model, "runs"),
    ],
)
def test_a_flag_has_the_librarys_default(subcommand, function, name):
    """The command repeats them, so that --help shows them without importing the nodes."""
    ours, theirs = (inspect.signature(x).parameters[name].default for x in (subcommand, function))
    assert ours == theirs
