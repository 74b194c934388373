"""Whole pipelines. Unlike the other GPU tests, these need PyAV and an installed Flowlane."""

import itertools

import numpy as np
import pytest

pytest.importorskip("av")

import flowlane
from benchmarks.agreement import iou
from flowlane_graphs import SAMPLE_CLIP
from tests.gpu import simulated_nvdec
from tests.support import clips, models
from tests.support.decoding import decoded
from tests.support.runs import chain, events, values, watch


@pytest.fixture
def nvdec(cupy, request, monkeypatch):
    if not hasattr(cupy, "__version__"):
        simulated_nvdec.install(request.getfixturevalue("device"), monkeypatch)


def test_the_gpu_path_finds_the_cpu_paths_boxes(onnx_gpu, data):
    found = []
    for providers in ("cpu", [onnx_gpu.provider]):
        graph = flowlane.load(
            "detect", model=data / "models/yolox_nano.onnx", providers=providers, end=0.8
        )
        seen = watch(graph)
        with graph.run(data / "videos/demo_vtest.mp4") as run:
            found.append([result["detections"] for result in run])
    overlaps = [
        iou(box, ours.box).max()
        for theirs, ours in zip(*found, strict=True)
        for box in theirs[theirs.score > 0.5].box
    ]
    assert (len(overlaps) > 50, min(overlaps) > 0.5, np.median(overlaps) > 0.95) == (True,) * 3
    assert events(seen, "device_fallback") == events(seen, "eager") == []
    assert {(pool.misses, pool.unplanned_accesses) for pool in run.stats().pools.values()} == {
        (0, 0)
    }
    if onnx_gpu.device:
        assert min(onnx_gpu.device.kernels[k] for k in ("candidate_filter", "preprocess")) > 8


def test_only_planes_go_up_and_only_candidates_come_back(device, tmp_path):
    table = np.zeros((1, 84, 8400), "f4")
    model = models.constant(tmp_path / "m.onnx", {"output0": table}, (640, 640))
    with flowlane.load("detect", model=model, providers="cuda").run() as run:
        device.traffic.clear()
        run.add_stream(SAMPLE_CLIP)
        assert len(list(itertools.islice(run, 30))) == 30
    assert device.traffic["up"] / 30 == pytest.approx(768 * 576 * 1.5, rel=0.001)
    assert device.traffic["down"] / 30 < table.nbytes / 30


def test_without_a_compiler_the_cpu_does_that_work(device, tmp_path):
    device.has_compiler = False
    graph = flowlane.load("detect", model=models.one_box(tmp_path / "m.onnx"), providers="cuda")
    seen = watch(graph)
    assert len(values(graph, [np.zeros((64, 64, 3), np.uint8)])[0]) == 1
    assert {e.fields["work"] for e in events(seen, "device_fallback")} == {
        "preprocessing",
        "score filtering",
    }


@pytest.mark.parametrize("hardware", [False, True])
@pytest.mark.parametrize("name", ["bt709_tv", "bt709_pc", "rot90", "anamorphic"])
def test_real_files_look_the_same_on_the_device(name, hardware, nvdec, data):
    def tensors(device, **decoding):
        options = {"size": 96, "divide": 1, "device": device}
        graph = chain(
            ("decode", {"options": decoding}), ("preprocess", {"options": options}), np.copy
        )
        seen = watch(graph)
        made = values(graph, data / f"awkward/{name}.mp4")
        assert events(seen, "device_fallback") == []
        return np.concatenate(made)

    ours = tensors(0, hardware=hardware)
    assert clips.difference(ours, tensors("cpu")) < 3
    assert "709" not in name or ours[0, :, 48, 48] == pytest.approx([32, 192, 64], abs=3)


def test_hardware_frames_stay_on_the_gpu_until_pixels_are_asked_for(nvdec, tmp_path):
    clip = clips.pattern(tmp_path / "a.mp4", "-pix_fmt", "yuv420p", size="320x180")
    decode = "decode", {"options": {"hardware": True}}
    on_gpu = "preprocess", {"options": {"size": 32, "device": 0}}
    for last, copies in ((on_gpu, 0), (lambda frame: frame.rgb(), 10)):
        with chain(decode, last).run(clip) as run:
            results = list(run)
        pool = run.stats().pools["n0"]
        assert (pool.memory, pool.requests, pool.unplanned_accesses) == ("cuda", 10, copies)
    assert clips.difference([result["n1"] for result in results], clips.shown(clip, 320, 180)) < 3
    assert [result.time for result in results] == pytest.approx(np.arange(10) / 30, abs=1e-5)


def test_a_format_that_cannot_stay_on_the_gpu_loses_no_frame(nvdec, tmp_path):
    clip = clips.pattern(tmp_path / "a.mp4", "-pix_fmt", "yuv420p10le", size="320x180")
    results, seen = decoded(clip, hardware=True)
    assert (len(results), seen) == (10, ["device_fallback"])


def test_without_that_gpu_decoding_falls_back_with_an_event():
    results, seen = decoded(SAMPLE_CLIP, hardware=True, device=99)
    assert (len(results), seen) == (30, ["device_fallback"])
