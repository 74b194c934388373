"""The models and videos that the contenders get."""

import shutil
from pathlib import Path

import av
import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.common import repeat
from benchmarks.peers.contenders import Job
from benchmarks.peers.recipes import Yolox
from tests.support import clips, models

OWN_LAYOUT = Path(__file__).parents[2] / "examples/own_layout"


def jobs(yolox: str, fastestdet: str, video: str, folder: Path) -> dict[str, Job]:
    repeat(video, long := folder / "long.mp4", 12)
    with av.open(video) as container:
        wide = str(long), container.streams.video[0].width, container.streams.video[0].height
    short = clips.pattern(folder / "short.mp4", "-pix_fmt", "yuv420p", frames=25_000)
    repeat(short, folder / "small.mp4", 8)
    small = str(folder / "small.mp4"), 160, 90
    shutil.copy(fastestdet, shutil.copytree(OWN_LAYOUT, folder / "own") / "fastestdet.onnx")
    card, as_v8 = str(folder / "own/fastestdet.yaml"), as_yolov8(yolox, folder / "v8.onnx")
    free = models.eight_objects(folder / "free.onnx")
    return {
        "YOLOX-nano": Job("yolox", yolox, yolox, *wide, 1, ""),
        "YOLOX-nano, 16 streams": Job("yolox", yolox, yolox, *wide, 16, ""),
        "FastestDet": Job("fastestdet", fastestdet, card, *wide, 1, ""),
        "FastestDet, 16 streams": Job("fastestdet", fastestdet, card, *wide, 16, ""),
        "YOLOX-nano as YOLOv8": Job("yolov8", as_v8, as_v8, *wide, 1, ""),
        "Free model": Job("free", free, free, *small, 1, ""),
        "Free model, 16 streams": Job("free", free, free, *small, 16, ""),
    }


def as_yolov8(yolox: str, path: Path) -> str:
    """The same trained network, with the input and output that Ultralytics expects."""
    model = onnx.load(yolox)
    graph, cells = model.graph, Yolox.CELLS.T[None]
    image, table = graph.input[0].name, graph.output[0].name
    constants = {
        "full": np.float32(255),
        "bgr": np.array([2, 1, 0]),
        "parts": np.array([2, 2, 1, 80]),
    }
    constants |= {"grid": cells[:, :2], "stride": cells[:, 2:]}
    graph.initializer.extend(numpy_helper.from_array(v, f"v8_{k}") for k, v in constants.items())

    def step(kind: str, inputs: str, outputs: str, **attributes: object) -> onnx.NodeProto:
        known = {"image": image, "table": table}
        sides = ([known.get(n, f"v8_{n}") for n in side.split()] for side in (inputs, outputs))
        return helper.make_node(kind, *sides, **attributes)

    is_old = model.opset_import[0].version < 13
    before = [step("Gather", "rgb bgr", "turned", axis=1), step("Mul", "turned full", "image")]
    after = [
        step("Transpose", "table", "columns", perm=[0, 2, 1]),
        step("Split", "columns", "xy wh sure kinds", axis=1, split=[2, 2, 1, 80])
        if is_old
        else step("Split", "columns parts", "xy wh sure kinds", axis=1),
        step("Add", "xy grid", "cell"),
        step("Exp", "wh", "cells"),
        step("Mul", "cell stride", "centre"),
        step("Mul", "cells stride", "size"),
        step("Mul", "kinds sure", "scores"),
        step("Concat", "centre size scores", "found", axis=1),
    ]
    nodes = [*before, *graph.node, *after]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.input[0].name = "v8_rgb"
    graph.output[0].CopyFrom(helper.make_tensor_value_info("v8_found", 1, [1, 84, cells.shape[2]]))
    if is_old:
        graph.initializer.remove(next(i for i in graph.initializer if i.name == "v8_parts"))
    about = {"task": "detect", "imgsz": "[416, 416]", "stride": "32", "batch": "1"}
    helper.set_model_props(model, about | {"names": str({n: f"class {n}" for n in range(80)})})
    onnx.save(model, path)
    return str(path)
