"""An ONNX model in one piece, for runtimes that take it as bytes."""

import warnings
from typing import Any

from flowlane_nodes.models.model import Model
from flowlane_nodes.runtime.libraries import library, onnxruntime


def inlined(model: Model, *, half: bool = False) -> bytes:
    """Return the model with its weights inside and, if `half`, its arithmetic in float16."""
    onnx = library("onnx", "pip install onnx")
    proto = onnx.load(str(model.path), "protobuf", load_external_data=model.weights is None)
    if model.weights is not None:  # onnx would refuse it: it is a link, in another folder
        with model.weights.open("rb") as file:
            for tensor in proto.graph.initializer:
                if where := {entry.key: entry.value for entry in tensor.external_data}:
                    file.seek(int(where["offset"]))
                    tensor.raw_data = file.read(int(where["length"]))
                    tensor.ClearField("external_data")
                    tensor.ClearField("data_location")
    return bytes((_to_float16(proto) if half else proto).SerializeToString())


def _to_float16(proto: Any) -> Any:
    onnxruntime()
    with warnings.catch_warnings(action="ignore"):
        converter = library("onnxruntime.transformers.float16", "pip install onnxruntime")
        proto = converter.convert_float_to_float16(proto, keep_io_types=True)
        sorter = library("onnxruntime.transformers.onnx_model", "pip install onnxruntime")
    sorter.OnnxModel.graph_topological_sort(proto.graph)  # the converter puts its casts last
    return proto
