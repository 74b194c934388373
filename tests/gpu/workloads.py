"""The same models for ONNX's providers and for torch."""

import numpy as np

from flowlane_nodes.inference.infer import Infer
from tests.support import models

CPU = "flowlane_nodes.providers.ort:CpuProvider"
PROVIDERS = {
    "cuda": "flowlane_nodes.providers.ort_cuda:CudaProvider",
    "ort-tensorrt": "flowlane_nodes.providers.ort_cuda:OrtTensorRtProvider",
    "tensorrt": "flowlane_nodes.providers.tensorrt:TensorRtProvider",
    "torch": "flowlane_nodes.providers.torch:TorchProvider",
}
YOLOX, VIDEO = "models/yolox_nano.onnx", "videos/demo_vtest.mp4"


def infer(model, providers, **wiring):
    return Infer, {"options": {"model": model, "providers": providers}, **wiring}


def _torch_model(folder, forward, shape, constant="0"):
    (file := folder / f"net_{folder.name}.py").write_text(f"""
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.tensor({constant}))
    def forward(self, x):
        return {forward}
def make():
    return Net(), torch.zeros({shape})
""")
    return f"{file}:make"


def affine(gpu, folder, batch, width):
    """y = 2x + 1."""
    if gpu.name == "torch":
        return _torch_model(folder, "{'y': 2 * x + 1}", (1, width))
    return models.affine(folder / "m.onnx", (batch, width))


def constant_detector(gpu, folder, table, size, layout):
    """A card for a model that gives `table`, whatever it sees."""
    if gpu.name == "torch":
        source = _torch_model(
            folder, "self.constant + 0 * x.mean()", (1, 3, size, size), table.tolist()
        )
    else:
        source = models.constant(folder / "m.onnx", {"output": table}, (size, size))
    (card := folder / "card.yaml").write_text(f"source: '{source}'\nlayout: {layout}")
    return str(card)


def yolox(provider, folder, data):
    """YOLOX-nano from the test data, in a form that the provider of this name takes."""
    if provider != "torch":
        return str(data / YOLOX)
    (file := folder / f"yolox_{folder.name}.py").write_text(f"""
from tests.gpu.onnx_in_torch import load
def make():
    return load({str(data.resolve() / YOLOX)!r})
""")
    return f"{file}:make"


def pictures(count, size=(48, 80)):
    return list(np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8))
