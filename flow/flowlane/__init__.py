"""Run models over video inside a Python program, and account for every frame."""

from flowlane.cluster.settings import Ray
from flowlane.config.conversion import ByteSize, Duration, Location
from flowlane.engine.budget import thread_budget
from flowlane.engine.context import Context
from flowlane.engine.run import AsyncRun, Run
from flowlane.errors import (
    BadInput,
    ClusterError,
    DeviceError,
    FlowlaneError,
    GraphError,
    ModelError,
    NodeError,
    OutputError,
    Overloaded,
    ProviderError,
    StreamError,
    TooLarge,
)
from flowlane.evidence.machine import describe_machine, library_versions
from flowlane.evidence.reports import Event, FrameReport, StageTiming
from flowlane.evidence.summary import Summary
from flowlane.graph.graph import Graph
from flowlane.graph.load import load
from flowlane.graph.node import NodeInfo, node, node_info
from flowlane.graph.stream import Stream
from flowlane.memory.mapping import SharedMemory
from flowlane.memory.pool import Memory, Pool
from flowlane.memory.quantization import Quantization
from flowlane.memory.tensor import Tensor
from flowlane.stored.run import StoredRun, read
from flowlane.values.boxes import box_iou
from flowlane.values.frame import Frame
from flowlane.values.mask import Mask
from flowlane.values.predictions import Classes, Detections
from flowlane.values.result import Result
from flowlane.values.transform import Transform

__version__ = "0.1.0"

__all__ = [
    "AsyncRun",
    "BadInput",
    "ByteSize",
    "Classes",
    "ClusterError",
    "Context",
    "Detections",
    "DeviceError",
    "Duration",
    "Event",
    "FlowlaneError",
    "Frame",
    "FrameReport",
    "Graph",
    "GraphError",
    "Location",
    "Mask",
    "Memory",
    "ModelError",
    "NodeError",
    "NodeInfo",
    "OutputError",
    "Overloaded",
    "Pool",
    "ProviderError",
    "Quantization",
    "Ray",
    "Result",
    "Run",
    "SharedMemory",
    "StageTiming",
    "StoredRun",
    "Stream",
    "StreamError",
    "Summary",
    "Tensor",
    "TooLarge",
    "Transform",
    "box_iou",
    "describe_machine",
    "library_versions",
    "load",
    "node",
    "node_info",
    "read",
    "thread_budget",
]
