"""What every layout provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flowlane_nodes.models.onnx_header import Header

Array = NDArray[Any]
Size = tuple[int, int]

CELLS = "flowlane:cells"  # beside an output that holds only some cells: their numbers


class Layout(ABC):
    name: str
    reads: str  # the outputs that it expects, for error messages
    labels: Sequence[str] = ()  # assumed for a model with as many classes and no names of its own
    constants: Mapping[str, float] = {}  # inputs beside the image, and what to fill them with

    @abstractmethod
    def classes(self, header: Header, size: Size | None) -> int | None:
        """The class count; 0 if the model leaves it open, None if its outputs do not fit."""

    @abstractmethod
    def identifies(self, header: Header) -> bool:
        """Whether a model that fits is surely of this family, and not of one that looks alike."""

    @abstractmethod
    def recipe(self, header: Header) -> Mapping[str, Any]:
        """The family's usual input settings."""


class Candidates(NamedTuple):
    """Boxes as centre x, centre y, width, height, in the input's pixels."""

    box: Array
    score: Array
    class_id: Array


class Table(NamedTuple):
    """An output with a line for each cell, which is no candidate unless one of `scores` is high."""

    cell_axis: int
    scores: slice


class DetectionLayout(Layout):
    table: Table | None = None
    score: float
    iou: float | None  # None for a model that needs no suppression of overlaps

    @abstractmethod
    def candidates(self, outputs: Mapping[str, Array], size: Size, score: float) -> Candidates:
        """One frame's boxes that reach `score`."""


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float32)
    shares: Array = powers / powers.sum(axis=-1, keepdims=True)
    return shares
