"""What every layout provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from flowlane import Transform, box_iou
from flowlane_nodes.models.card import Card
from flowlane_nodes.models.onnx_header import Header

Array = NDArray[Any]
Size = tuple[int, int]
Outputs = Mapping[str, Array]

CELLS = "flowlane:cells"  # beside an output that holds only some cells: their numbers


class Layout(ABC):
    name: str
    reads: str  # the outputs that it expects, for error messages
    labels: Sequence[str] = ()  # assumed for a model with as many classes and no names of its own
    constants: Mapping[str, float] = {}  # inputs beside the image, and what to fill them with

    def for_model(self, header: Header, card: Card) -> Self:
        """Itself, or a copy that knows what it needs of this model."""
        return self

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
    """Boxes as x1, y1, x2, y2 in the input's pixels, with any more columns in the same."""

    box: Array
    score: Array
    class_id: Array
    more: Mapping[str, Array] = {}

    def rows(self, chosen: Array) -> "Candidates":
        more = {name: column[chosen] for name, column in self.more.items()}
        return Candidates(self.box[chosen], self.score[chosen], self.class_id[chosen], more)


class Table(NamedTuple):
    """An output with a line for each cell, which is no candidate unless one of `scores` is high."""

    cell_axis: int
    scores: slice


class DetectionLayout(Layout):
    table: Table | None = None
    score: float = 0.25
    iou: float | None = None  # None for a model that needs no suppression of overlaps

    @abstractmethod
    def candidates(self, outputs: Outputs, size: Size, score: float) -> Candidates:
        """One frame's boxes that reach `score`."""

    def overlaps(self, first: Candidates, second: Candidates) -> Array:
        return box_iou(first.box, second.box)

    def columns(self, kept: Candidates, outputs: Outputs, transform: Transform) -> dict[str, Any]:
        """The further columns of the boxes that were kept, in the frame's pixels."""
        return {
            name: transform.points_to_frame(column) if name in ("keypoints", "corners") else column
            for name, column in kept.more.items()
        }


def corners(centred: Array) -> Array:
    """From centre x, centre y, width and height."""
    half = centred[:, 2:4] / 2
    return np.hstack([centred[:, :2] - half, centred[:, :2] + half])


def softmax(logits: Array, axis: int = -1) -> Array:
    powers = np.exp(logits - logits.max(axis=axis, keepdims=True), dtype=np.float32)
    shares: Array = powers / powers.sum(axis=axis, keepdims=True)
    return shares


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))  # this form cannot overflow
