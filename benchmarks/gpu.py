"""A detection pipeline against its bare engine, replay against eager, and 1 to 4 lanes.

It tries each GPU provider that is installed. It runs YOLOX-nano on a real picture if
FLOWLANE_TEST_DATA is set, as the kit does, and otherwise needs neither PyAV nor entry points.
"""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import helper

import flowlane
from benchmarks.common import interleave, spread
from flowlane.device import CudaDevice
from flowlane_nodes import NotReady
from flowlane_nodes.gpu.planes import Planes
from flowlane_nodes.inference.choosing import candidate
from flowlane_nodes.inference.inputs import InputChecker
from flowlane_nodes.inference.standalone import session_of
from flowlane_nodes.models.model import load_model
from flowlane_nodes.vision.postprocess import Postprocess
from flowlane_nodes.vision.preprocess import Preprocess
from tests.gpu.workloads import PROVIDERS, VIDEO, infer, yolox
from tests.support import models
from tests.support.runs import chain

# Output channels, kernel side and stride: a stack about as deep as a small detector's.
LAYERS = [(16, 3, 2), (32, 3, 2), (64, 3, 2), *[(64, 3, 1)] * 30, (84, 1, 1)]
TORCH = """
import torch
class Net(torch.nn.Sequential):
    def forward(self, x):
        table = torch.sigmoid(super().forward(x) - 4).flatten(2)
        return torch.cat([table, table], 2)
def make():
    layers, channels = [], 3
    for wanted, side, stride in {layers}:
        layers += [torch.nn.Conv2d(channels, wanted, side, stride, side // 2), torch.nn.ReLU()]
        channels = wanted
    return Net(*layers), torch.zeros(1, 3, {side}, {side})
"""


class Decoded(flowlane.Frame):
    """A 1080p frame in host memory, as a software decoder gives it."""

    width, height = 1920, 1080

    def __init__(self, video: Path | None = None) -> None:
        """It is the video's first picture, or else grey."""
        pixels = np.full((self.height * 3 // 2, self.width), 128, np.uint8)
        if video:
            import av

            with av.open(video) as container:
                first = next(container.decode(video=0))
                pixels[:] = first.reformat(self.width, self.height, "nv12").to_ndarray()
        self._rows = [pixels[: self.height], pixels[self.height :]]

    def planes(self) -> Planes:
        return Planes("nv12", self._rows, self.width, self.height)


def detector(folder: Path, side: int = 640, for_torch: bool = False) -> str:
    """For when no real model is at hand. It finds nothing, which spares postprocessing."""
    nodes, weights, channels, dice = [], {"four": np.float32(4)}, 3, np.random.default_rng(0)
    for index, (wanted, size, stride) in enumerate(LAYERS):
        weights[f"w{index}"] = dice.normal(0, 0.03, (wanted, channels, size, size)).astype("f4")
        settings = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        nodes.append(
            helper.make_node("Conv", [f"x{index}", f"w{index}"], [f"c{index}"], **settings)
        )
        nodes.append(helper.make_node("Relu", [f"c{index}"], [f"x{index + 1}"]))
        channels = wanted
    weights["flat"] = np.array([1, 84, -1])
    nodes += [
        helper.make_node("Sub", [f"x{len(LAYERS)}", "four"], ["low"]),
        helper.make_node("Sigmoid", ["low"], ["scores"]),
        helper.make_node("Reshape", ["scores", "flat"], ["table"]),
        helper.make_node("Concat", ["table", "table"], ["output0"], axis=2),
    ]
    shapes = {"x0": ("f4", [1, 3, side, side])}, {"output0": ("f4", [1, 84, 2 * (side // 8) ** 2])}
    (folder / "stack.py").write_text(TORCH.format(layers=LAYERS, side=side))
    if for_torch:
        return f"{folder}/stack.py:make"
    return models.save(folder / "stack.onnx", nodes, *shapes, weights)


def bare(provider: str, model: str, frames: int) -> float:
    """Replays queued back to back, with no copy and one wait."""
    loaded = load_model(model)
    with session_of(
        candidate(provider, 0), loaded, InputChecker(loaded, {}), loaded.batch or 1
    ) as lane:
        start = time.perf_counter()
        with lane.stream.working():
            for _ in range(frames):
                lane._buckets[0].launch()
        return frames / (time.perf_counter() - start)


def pipeline(
    provider: str, model: str, frame: Decoded, frames: int, lanes: int, graphs: bool
) -> float:
    choice, own = (
        {"use": provider, "with": {"device": 0, "graphs": graphs}},
        {"options": {"model": model}},
    )
    graph = chain((Preprocess, own), infer(model, [choice], lanes=lanes), (Postprocess, own))
    stats = graph.run(itertools.repeat(frame, frames)).wait()
    assert not any(pool.misses or pool.unplanned_accesses for pool in stats.pools.values())
    return stats.fps


def workload(name: str, folder: Path, data: Path | None) -> tuple[str, Decoded]:
    """The model for the provider of this name, and the frame that it is shown."""
    if data is None:
        return detector(folder, for_torch=name == "torch"), Decoded()
    return yolox(name, folder, data), Decoded(data / VIDEO)


def measure(provider: str, model: str, frame: Decoded, frames: int) -> dict:
    run = functools.partial(pipeline, provider, model, frame, frames)
    return {
        "bare engine": functools.partial(bare, provider, model, frames),
        "eager, 2 lanes": functools.partial(run, 2, False),
        **{f"replay, {n} lanes": functools.partial(run, n, True) for n in range(1, 5)},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", help="a detector; by default YOLOX-nano or an untrained stack"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=1000)
    given = parser.parse_args()
    data = Path(folder) if (folder := os.environ.get("FLOWLANE_TEST_DATA")) else None
    shown = given.model or ("YOLOX-nano" if data else "an untrained stack")
    try:
        CudaDevice()
    except flowlane.DeviceError as error:
        raise SystemExit(f"nothing ran on a GPU: {error}") from None
    for name, use in PROVIDERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                (found := candidate(use, 0).provider).probe()
            except NotReady as error:
                print(f"{name}: not run, since {error.reason}")
                continue
            usual, frame = workload(name, Path(scratch), data)
            path = given.model or usual
            if load_model(path).header.format not in found.formats:
                print(f"{name}: not run, since it does not take this kind of model")
                continue
            figures = interleave(measure(use, path, frame, given.frames), given.rounds)
        print(f"{name} on {found.gpu().name}, with {shown}")
        for label, rates in figures.items():
            shares = [a / b for a, b in zip(rates, figures["bare engine"], strict=True)]
            print(f"  {label:<18}{spread(rates, 0)} fps, {statistics.median(shares):.0%} of bare")
