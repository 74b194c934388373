import numpy as np
import pytest

import flowlane
from flowlane import ModelError, NodeError, ProviderError
from tests.support import clips, models
from tests.support.runs import chain, events, lines, values, watch

MISSING_GPU = {"use": "cuda", "with": {"device": 99}}


def infer(model, *, wiring=None, **options):
    return chain(("infer", {"options": {"model": model, **options}, **(wiring or {})}))


def rows(count):
    return [np.full((1, 4), n, np.float32) for n in range(count)]


@pytest.mark.parametrize("model_batch", [1, 3, "any"])
@pytest.mark.parametrize("batch", [1, 2, 8])
def test_any_model_batch_works_under_any_batch(model_batch, batch, tmp_path):
    model = models.affine(tmp_path / "m.onnx", (model_batch, 4))
    graph = infer(model, wiring={"batch": {"size": batch, "wait": "2ms"}})
    got = [raw["y"].numpy().tolist() for raw in values(graph, rows(19))]
    assert got == [[[2 * n + 1] * 4] for n in range(19)]


def test_clips_of_7_30_and_101_frames_at_batch_8_give_138_results(tmp_path):
    model = {"model": models.mean_colour(tmp_path / "m.onnx")}
    graph = chain(
        "decode",
        ("preprocess", {"options": {**model, "mean": 0, "std": 1, "divide": 1}}),
        ("infer", {"options": model, "batch": {"size": 8, "wait": "20ms"}}),
        lambda raw: float(raw["scores"].numpy().mean()),
    )
    lengths = {clips.numbered(tmp_path / f"{n}.mp4", n): n for n in (7, 30, 101)}
    with graph.run(*lengths, out=tmp_path / "run") as run:
        results = list(run)
    assert len(results) == len(lines(tmp_path / "run/evidence.jsonl", "frame")) == 138
    for clip, length in lengths.items():
        greys = [result["n3"] for result in results if result.stream == clip]
        assert greys == pytest.approx(range(0, 2 * length, 2), abs=1.5)
    assert run.stats().stages["n2"].mean_batch > 1


def test_a_model_with_data_dependent_shapes(tmp_path):
    items = [np.array([[0, 1, 0, 1]], "f4"), np.zeros((1, 4), "f4")]
    got = values(infer(models.nonzero(tmp_path / "m.onnx"), wiring={"batch": 4}), items)
    assert [raw["y"].numpy().tolist() for raw in got] == [[[0, 0], [1, 3]], [[], []]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((1, 4)), r"takes x: float32\[\?, 4\], but got float64\[1, 4\]"),
        (np.zeros((1, 5), "f4"), r"but got float32\[1, 5\]"),
        ({"z": np.zeros((1, 4), "f4")}, r"takes the inputs \['x'\], but got \['z'\]"),
        ([[0, 0, 0, 0]], "but got a list"),
    ],
)
def test_nothing_is_converted(given, message, tmp_path):
    with pytest.raises(NodeError, match=message):
        values(infer(models.affine(tmp_path / "m.onnx")), [given])


def test_a_required_provider_that_cannot_run_is_an_error(tmp_path):
    graph = infer(models.affine(tmp_path / "m.onnx"), providers=[MISSING_GPU])
    with pytest.raises(ProviderError, match="the provider 'cuda' cannot run"):
        values(graph, rows(1))


def test_a_fallback_is_recorded_with_its_cause(tmp_path):
    graph = infer(models.affine(tmp_path / "m.onnx"), providers=[MISSING_GPU, "cpu"])
    seen = watch(graph)
    assert graph.run(rows(2)).wait().providers == {"n0": "cpu"}
    (event,) = events(seen, "provider_fallback")
    assert (event.fields["provider"], event.fields["next"]) == ("cuda", "cpu")
    assert "CUDA" in event.fields["reason"]


def test_the_cpu_provider_makes_a_single_threaded_lane_per_thread(tmp_path):
    infer(models.affine(tmp_path / "m.onnx")).run(rows(2), threads=3, out=tmp_path / "run").wait()
    (header,) = lines(tmp_path / "run/evidence.jsonl", "run")
    assert (header["stages"]["n0"]["lanes"], header["models"]["n0"]["threads_per_lane"]) == (3, 1)


def test_a_model_cut_off_anywhere_gives_a_model_error(tmp_path):
    models.mean_colour(tmp_path / "whole.onnx")
    whole = (tmp_path / "whole.onnx").read_bytes()
    for length in range(len(whole)):
        (cut := tmp_path / f"{length}.onnx").write_bytes(whole[:length])
        with pytest.raises(ModelError, match=cut.name):
            flowlane.load("classify", model=cut)
