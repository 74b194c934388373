"""YOLOX's ONNX operators in torch, so that the `torch` provider can run a real detector."""

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def _slice(x, starts, ends, axes, steps):
    parts = dict(zip(axes, map(slice, starts, ends, steps), strict=True))
    return x[tuple(parts.get(axis, slice(None)) for axis in range(x.ndim))]


# Only as YOLOX uses them: padding is even, and resizing takes the nearest pixel.
OPERATORS = {
    "Add": torch.add,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Conv": lambda x, weight, bias, *, strides, pads, dilations, group, **_: functional.conv2d(
        x, weight, bias, strides, pads[:2], dilations, group
    ),
    "MaxPool": lambda x, *, kernel_shape, strides, pads, **_: functional.max_pool2d(
        x, kernel_shape, strides, pads[:2]
    ),
    "Mul": torch.mul,
    "Reshape": torch.reshape,
    "Resize": lambda x, _roi, scales, **_: functional.interpolate(x, scale_factor=scales[2:]),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Transpose": lambda x, *, perm: x.permute(perm),
}


class Interpreter(torch.nn.Module):
    """A module that runs an ONNX graph of one input and one output, node by node."""

    def __init__(self, graph):
        super().__init__()
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.weights = [n for node in graph.node if node.op_type == "Conv" for n in node.input[1:]]
        self.tensors = torch.nn.ParameterList(torch.tensor(constants.pop(n)) for n in self.weights)
        # Shapes stay on the host, since reading them from a GPU would break a capture.
        self.lists = {name: array.tolist() for name, array in constants.items()}
        self.input, self.output, self.steps = graph.input[0].name, graph.output[0].name, []
        for node in graph.node:
            settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            self.steps.append((OPERATORS[node.op_type], list(node.input), settings, node.output[0]))

    def forward(self, x):
        known = {**self.lists, **dict(zip(self.weights, self.tensors, strict=True)), self.input: x}
        for operator, inputs, settings, output in self.steps:
            known[output] = operator(*(known[name] for name in inputs), **settings)
        return known[self.output]


def load(path):
    """The module and its example input, as the `torch` provider takes them."""
    graph = onnx.load(path).graph
    shape = [dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim]
    return Interpreter(graph), torch.zeros(shape)
