"""The real detector that the `torch` provider is tested with, against ONNX Runtime on the CPU."""

import numpy as np
import onnxruntime
import pytest

pytest.importorskip("av")
pytest.importorskip("torch")

import av
import torch

from tests.gpu import onnx_in_torch, workloads


def test_it_gives_onnx_runtimes_output(data):
    with av.open(data / workloads.VIDEO) as video:
        picture = next(video.decode(video=0)).to_ndarray(format="bgr24", width=416, height=416)
    image = picture.transpose(2, 0, 1)[None].astype("f4")
    session = onnxruntime.InferenceSession(data / workloads.YOLOX, None, ["CPUExecutionProvider"])
    (theirs,) = session.run(None, {"images": image})
    module, _ = onnx_in_torch.load(data / workloads.YOLOX)
    with torch.inference_mode():
        np.testing.assert_allclose(module(torch.tensor(image)), theirs, atol=1e-3)
    assert theirs[0, :, 4].max() > 0.5  # so more than the background was compared
