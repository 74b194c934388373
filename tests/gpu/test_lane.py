import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

from flowlane import Context, ProviderError, Tensor
from flowlane.device import CudaStream
from flowlane_nodes.inference.cuda_lane import CudaLane
from flowlane_nodes.inference.infer import Infer
from tests.support import models
from tests.support.runs import chain, events, values, watch

WIDTH = 1 << 18  # a megabyte a frame, so that a real copy takes a while
CPU = "flowlane_nodes.inference.cpu:CpuProvider"


def filled(item: int, ctx: Context) -> Tensor:
    tensor = ctx.empty((1, WIDTH), "float32")
    tensor[...] = item
    return tensor


def distinct(raw):
    return np.unique(raw["y"].numpy()).tolist()


def infer(model, providers, **wiring):
    return Infer, {"options": {"model": model, "providers": providers}, **wiring}


def affine_graph(gpu, folder, model_batch="any", **wiring):
    model = models.affine(folder / "m.onnx", (model_batch, WIDTH))
    return chain(filled, infer(model, [gpu.provider], **wiring), distinct)


def expected(count):
    return [[2 * n + 1] for n in range(count)]


def after(plant):
    """Twenty items, with a fault planted once the lanes are open."""
    plant()
    yield from range(20)


@pytest.mark.parametrize(("model_batch", "batch"), [("any", 1), ("any", 6), (1, 4), (4, 3)])
def test_each_frame_gets_its_own_result(gpu, model_batch, batch, tmp_path):
    graph = affine_graph(gpu, tmp_path, model_batch, batch=batch)
    seen = watch(graph)
    with graph.run(range(40)) as run:
        assert [result["n2"] for result in run] == expected(40)
    assert run.stats().pools["n0"].memory == "pinned"
    assert events(seen, "eager") == []


def test_runs_open_and_close_beside_each_other(gpu, tmp_path):
    graph = affine_graph(gpu, tmp_path, batch=2)
    with ThreadPoolExecutor(3) as threads:
        lengths = [30, 2, 5, 2, 9, 3]
        got = threads.map(lambda count: values(graph, range(count)), lengths)
        assert list(got) == list(map(expected, lengths))


def test_a_missing_sync_is_caught(gpu, tmp_path, monkeypatch):
    graph = affine_graph(gpu, tmp_path, lanes=1)
    with graph.run(after(lambda: monkeypatch.setattr(CudaStream, "wait", lambda _: None))) as run:
        assert [result["n2"] for result in run] != expected(20)
    gpu.faults.clear()


def test_an_early_buffer_reuse_is_caught(gpu, tmp_path, monkeypatch):
    upload = CudaLane._upload

    def upload_then_reuse(lane, frames, bucket):
        upload(lane, frames, bucket)
        array = frames[-1]["x"]
        ctypes.memset(array.ctypes.data + array.nbytes - 64, 0x42, 64)

    graph = affine_graph(gpu, tmp_path)
    with graph.run(
        after(lambda: monkeypatch.setattr(CudaLane, "_upload", upload_then_reuse))
    ) as run:
        assert [result["n2"] for result in run] != expected(20)
    if hasattr(gpu, "device"):
        assert set(gpu.faults) == {"pinned memory was reused before its copy had finished"}
    gpu.faults.clear()


def test_a_convolution_agrees_with_the_cpu(ort_gpu, tmp_path):
    dice = np.random.default_rng(0)
    nodes = [helper.make_node("Conv", ["x", "w"], ["t"]), helper.make_node("Relu", ["t"], ["y"])]
    shapes = {"x": ("f4", ["n", 3, 16, 16])}, {"y": ("f4", ["n", 8, 14, 14])}
    model = models.save(tmp_path / "m.onnx", nodes, *shapes, {"w": dice.random((8, 3, 3, 3), "f4")})
    items = list(dice.random((9, 1, 3, 16, 16), "f4") - 0.5)
    ours, theirs = (
        np.stack([raw["y"] for raw in values(chain(infer(model, [name], batch=4)), items)])
        for name in (ort_gpu.provider, CPU)
    )
    np.testing.assert_allclose(ours, theirs, atol=0.01)


def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_so(ort_gpu, tmp_path):
    graph = chain(infer(models.nonzero(tmp_path / "m.onnx"), [ort_gpu.provider]))
    seen = watch(graph)
    (raw,) = values(graph, [np.array([[0, 5, 0, 5]], "f4")])
    assert raw["y"].numpy().tolist() == [[0, 0], [1, 3]]
    assert len(events(seen, "eager")) == 1


def test_another_shape_is_never_replayed(ort_gpu, tmp_path):
    graph = chain(infer(models.affine(tmp_path / "m.onnx", (1, "width")), [ort_gpu.provider]))
    got = values(graph, [np.ones((1, width), "f4") for width in (64, 3, 64)])
    assert [raw["y"].numpy().tolist() for raw in got] == [[[3] * 64], [[3] * 3], [[3] * 64]]


def test_frames_are_replayed_and_not_run_eagerly(simulated, tmp_path):
    device, counts = simulated.device, []
    graph = affine_graph(simulated, tmp_path)
    values(graph, after(lambda: counts.extend([device.replays, device.eager_runs])))
    assert [device.replays - 20, device.eager_runs] == counts


def test_a_failed_capture_falls_back_to_eager_runs(simulated, tmp_path):
    simulated.device.can_capture = False
    graph = affine_graph(simulated, tmp_path)
    seen = watch(graph)
    assert values(graph, range(5)) == expected(5)
    assert "CUDA failure 900" in events(seen, "eager")[0].fields["reason"]


def test_missing_libraries_never_give_a_quiet_cpu_run(simulated, tmp_path):
    simulated.device.has_libraries = False
    with pytest.raises(ProviderError, match="could not load CUDAExecutionProvider"):
        values(affine_graph(simulated, tmp_path), range(5))


def test_a_call_during_another_threads_capture_is_caught(simulated):
    with simulated.device.capture(), ThreadPoolExecutor(1) as other:
        other.submit(simulated.device.setDevice, 0).result()
    assert simulated.faults.pop() == "setDevice during another thread's capture"
