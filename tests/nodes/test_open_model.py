import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import flowlane
from flowlane import ModelError, ProviderError, Tensor
from flowlane_nodes import Provider, open_model
from tests.support import models
from tests.support.runs import chain, values

ONES = np.ones((2, 4), "f4")
ON_CPU = {"use": "torch", "with": {"device": "cpu"}}


@pytest.fixture
def affine(tmp_path):
    return models.affine(tmp_path / "m.onnx")


@pytest.mark.parametrize("provider", ["cpu", "openvino", "CPUExecutionProvider"])
def test_specs_provider_and_the_callers_buffers(provider, affine):
    with open_model(affine, providers=provider) as model:
        assert (str(model.inputs[0]), model.outputs[0].name) == ("x: float32[?, 4]", "y")
        assert (model.provider, model.replay, model.events) == (provider, False, ())
        for mine in (np.zeros((2, 4), "f4"), np.zeros((4, 2), "f4").T):
            assert model.run({"x": ONES}, out={"y": mine})["y"].address == mine.ctypes.data
            assert mine.tolist() == [[3] * 4] * 2
    with pytest.raises(RuntimeError, match="closed"):
        model.run(ONES)


def test_buffers_are_reused_only_once_they_are_let_go(affine):
    with open_model(affine) as model:
        kept = model.run(ONES)["y"]
        assert len({model.run(2 * ONES)["y"].address for _ in range(20)} - {kept.address}) == 1
    assert kept.numpy().tolist() == [[3] * 4] * 2


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"z": ONES}, "unknown output 'z'"),
        ({"y": np.zeros((2, 4))}, "its buffer is float64"),
        ({"y": np.zeros((1, 4), "f4")}, r"shape \[2, 4\], but its buffer is \[1, 4\]"),
        ({"y": np.broadcast_to(ONES, (2, 4))}, "read-only"),
    ],
)
def test_a_buffer_that_does_not_fit(out, message, affine):
    with open_model(affine) as model, pytest.raises(ModelError, match=message):
        model.run(ONES, out=out)


@pytest.mark.parametrize(
    "dtype",
    [
        "f2",
        "f4",
        "f8",
        "i1",
        "i2",
        "i4",
        "i8",
        "u1",
        "u2",
        "u4",
        "u8",
        "bool",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
    ],
)
def test_every_dense_type(dtype, tmp_path):
    spec, given = (dtype, [1, 3]), np.array([[0, 1, 2]]).astype(dtype)
    path = models.save(
        tmp_path / "m.onnx",
        [helper.make_node("Identity", ["x"], ["y"])],
        {"x": spec},
        {"y": spec},
        opset=21,
    )
    with open_model(path) as model:
        got = Tensor.deserialize(model.run(given)["y"].serialize()).numpy()
    assert (got.dtype, got.tobytes()) == (given.dtype, given.tobytes())


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
def test_dimensions_are_fixed_by_name(provider, tmp_path):
    path = models.affine(tmp_path / "m.onnx", ("batch", "width"))
    with open_model(path, providers=provider, dims={"width": 4}) as model:
        assert model.outputs[0].shape == (None, 4)
        assert model.run(ONES)["y"].shape == (2, 4)
        with pytest.raises(ModelError, match=r"but got float32\[1, 5\]"):
            model.run(np.ones((1, 5), "f4"))
    with pytest.raises(ModelError, match="did you mean 'width'"):
        open_model(path, dims={"with": 4})


def test_a_fallback_is_among_its_events(affine):
    with open_model(affine, providers=["NoSuchExecutionProvider", "cpu"]) as model:
        assert (model.provider, model.events[0].name) == ("cpu", "provider_fallback")
    with pytest.raises(ProviderError, match="did you mean 'openvino'"):
        open_model(affine, providers="openvimo")


def test_profiling(affine):
    with open_model(affine, profile=True) as model:
        for _ in range(3):
            model.run(ONES)
        profile = model.profile()
    assert (profile.runs, profile.operators_ms.keys()) == (3, {"Mul", "Add"})


def test_several_models_in_separate_threads(affine):
    def work(number):
        with open_model(affine, threads=1) as model:
            return {float(model.run(number * ONES)["y"].numpy().mean()) for _ in range(200)}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{1}, {3}, {5}, {7}]


class Negating(Provider):
    memory, facts = None, {"device": "none"}

    def open(self, model, example, batch, host):
        return self

    def run(self, frames):
        return {"y": Tensor(-frames[0]["x"].numpy())}

    def close(self): ...


def test_a_provider_of_ones_own(affine):
    with open_model(affine, providers=f"{__name__}:Negating") as model:
        assert model.run(ONES)["y"].numpy().tolist() == [[-1] * 4] * 2


def test_openvino_finds_the_cpus_boxes_and_reports_to_nobody(data):
    model, video = data / "models/yolox_nano.onnx", data / "videos/demo_vtest.mp4"
    ours, theirs = (
        values(flowlane.load("detect", model=model, providers=name, end=0.5), video)
        for name in ("openvino", "cpu")
    )
    assert np.vstack([x.box for x in ours]) == pytest.approx(
        np.vstack([x.box for x in theirs]), abs=0.1
    )
    assert "openvino_telemetry" not in sys.modules


def test_auto_measures_once_for_each_machine(affine, tmp_path):
    def ranking(model, threads=1):
        with open_model(model, providers="auto", threads=threads) as opened:
            return opened.provider, [event.fields for event in opened.events]

    provider, (first,) = ranking(affine)
    assert first["measured"]
    assert {"cpu", "openvino"} <= first["ms"].keys()
    assert provider == min(first["ms"], key=first["ms"].get)
    assert ranking(affine) == (provider, [{**first, "measured": False}])
    assert ranking(affine, threads=2)[1][0]["measured"]
    graph = chain(("infer", {"options": {"model": affine, "providers": "auto"}}))
    assert graph.run([ONES], threads=2).wait().providers == {"n0": ranking(affine, 2)[0]}
    (card := tmp_path / "card.yaml").write_text("source: m.onnx\nproviders: [openvino]")
    assert ranking(card) == ("openvino", [])


NET = """
import torch

class Net(torch.nn.Module):
    def forward(self, image):
        return image.mean((2, 3))

def module():
    return Net(), torch.zeros(1, 3, 8, 8)

def program():
    any_batch = [{0: torch.export.Dim("n")}]
    return torch.export.export(Net(), (torch.zeros(2, 3, 8, 8),), dynamic_shapes=any_batch)
"""


@pytest.mark.parametrize("kind", ["net.py:module", "net.py:program", "net.pt2"])
def test_torch_models(kind, tmp_path):
    torch = pytest.importorskip("torch")
    (tmp_path / "net.py").write_text(NET)
    torch.export.save(runpy.run_path(tmp_path / "net.py")["program"](), tmp_path / "net.pt2")
    with open_model(tmp_path / kind) as model:
        assert (model.provider, model.outputs[0].shape) == ("torch", (None, 3))
        assert model.run(torch.full((3, 3, 8, 8), 2.0))["output0"].numpy().tolist() == [[2] * 3] * 3
    (card := tmp_path / "card.yaml").write_text(f"source: {kind}\nlabels: [red, green, blue]")
    (best,) = values(flowlane.load("classify", model=card), [np.full((9, 9, 3), (0, 255, 0), "u1")])
    assert best.label[0] == "green"
    with pytest.raises(ProviderError, match="it takes onnx models, not torch"):
        open_model(card, providers="cpu")


COUNTING = """
from pathlib import Path
import torch

class Counter(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls

def make():
    with Path(__file__).with_name("loads").open("a") as log:
        log.write("x")
    return Counter(), torch.zeros(1, 4)
"""


def test_a_torch_model_is_loaded_once_for_each_use_and_starts_fresh(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "counting.py").write_text(COUNTING)
    for loads in ("x", "xx"):
        with open_model(tmp_path / "counting.py:make", providers=[ON_CPU]) as model:
            assert model.run(0 * ONES)["output0"].numpy().max() == 2  # after one warm-up
        assert (tmp_path / "loads").read_text() == loads
