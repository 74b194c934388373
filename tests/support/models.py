"""Small real ONNX models, whose outputs can be worked out by hand."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def save(path, nodes, inputs, outputs, constants=None, metadata=None, opset=17):
    """`inputs` and `outputs` map names to (dtype, shape)."""

    def described(specs):
        return [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(t)), shape)
            for n, (t, shape) in specs.items()
        ]

    weights = [numpy_helper.from_array(np.asarray(v), n) for n, v in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", described(inputs), described(outputs), weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return str(path)


def affine(path, shape=("batch", 4)):
    """y = 2x + 1."""
    nodes = [helper.make_node("Mul", ["x", "a"], ["t"]), helper.make_node("Add", ["t", "b"], ["y"])]
    constants = {"a": np.float32(2), "b": np.float32(1)}
    return save(path, nodes, {"x": ("f4", shape)}, {"y": ("f4", shape)}, constants)


def nonzero(path):
    """Its output's shape depends on the data, so no CUDA graph can hold it."""
    nodes = [helper.make_node("NonZero", ["x"], ["y"])]
    return save(path, nodes, {"x": ("f4", [1, 4])}, {"y": ("i8", [2, "found"])})


def mean_colour(path, batch="batch", side=32):
    """A classifier whose classes 0, 1 and 2 are the picture's mean red, green and blue."""
    nodes = [helper.make_node("ReduceMean", ["image"], ["scores"], axes=[2, 3], keepdims=0)]
    inputs = {"image": ("f4", [batch, 3, side, side])}
    return save(path, nodes, inputs, {"scores": ("f4", [batch, 3])})


def constant(path, outputs, size=(64, 64), metadata=None):
    """An image model that gives these arrays whatever it sees."""
    nodes = [helper.make_node("Identity", [f"{name}_value"], [name]) for name in outputs]
    return save(
        path,
        nodes,
        {"images": ("f4", [1, 3, size[1], size[0]])},
        {name: (array.dtype, array.shape) for name, array in outputs.items()},
        {f"{name}_value": array for name, array in outputs.items()},
        metadata,
    )


def one_box(path):
    """A YOLOv8 detector that always finds a person in the middle of its input."""
    table = np.zeros((1, 6, 84), "f4")
    table[0, :, 0] = 32, 32, 20, 10, 0.9, 0
    metadata = {"task": "detect", "names": "{0: 'person', 1: 'car'}"}
    return constant(path, {"output0": table}, metadata=metadata)


def eight_objects(path):
    """A YOLOv8 detector of 80 classes that always finds 8 objects, each as 5 candidates."""
    table = np.zeros((1, 84, 189), "f4")
    for cell in range(40):
        thing, copy = divmod(cell, 5)
        table[0, :4, 4 * cell] = 12 + 24 * (thing % 4) + copy / 5, 35 + 26 * (thing // 4), 16, 20
        table[0, 4 + thing % 3, 4 * cell] = 0.9 - thing / 50 - copy / 10
    return constant(path, {"output0": table}, (96, 96), {"task": "detect"})
