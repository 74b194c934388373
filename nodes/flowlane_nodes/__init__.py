"""The built-in nodes, which graphs use by name, and what a provider of your own builds on."""

from flowlane_nodes.inference.provider import Inputs, Provider, Session
from flowlane_nodes.models.model import Model
from flowlane_nodes.models.onnx_header import TensorSpec

__all__ = ["Inputs", "Model", "Provider", "Session", "TensorSpec"]
