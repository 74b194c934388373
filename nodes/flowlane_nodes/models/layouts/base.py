"""What every layout provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from flowlane import ModelError, Transform
from flowlane_nodes.models.card import Card
from flowlane_nodes.models.onnx_header import Header

Array = NDArray[Any]
Size = tuple[int, int]
Outputs = Mapping[str, Array]

CELLS = "flowlane:cells"  # beside an output that holds only some cells: their numbers


class Layout(ABC):
    """How one family of models is recognised, fed and decoded."""

    name: str
    reads: str  # the outputs that it expects, for error messages
    labels: Sequence[str] = ()  # assumed for a model with as many classes and no names of its own
    constants: Mapping[str, float] = {}  # inputs beside the image, and what to fill them with

    def for_model(self, header: Header, card: Card) -> Self:
        """Return itself, or a copy that knows what it needs of this model."""
        return self

    @abstractmethod
    def classes(self, header: Header, size: Size | None) -> int | None:
        """Return the class count: 0 if the model leaves it open, None if it does not fit."""

    @abstractmethod
    def identifies(self, header: Header) -> bool:
        """Tell whether a model that fits is surely of this family, and not of one like it."""

    @abstractmethod
    def recipe(self, header: Header) -> Mapping[str, Any]:
        """Return the family's usual input settings."""


class Candidates(NamedTuple):
    """Boxes as x1, y1, x2, y2 in the input's pixels, with any more columns in the same."""

    box: Array
    score: Array
    class_id: Array
    more: Mapping[str, Array] = {}

    def rows(self, chosen: Array) -> "Candidates":
        more = {name: column[chosen] for name, column in self.more.items()}
        return Candidates(self.box[chosen], self.score[chosen], self.class_id[chosen], more)

    def form(self) -> list[object]:
        """Return what two tables of candidates must have in common to be joined."""
        return [(name, column.dtype, column.shape[1:]) for name, column in self.more.items()]

    @staticmethod
    def joined(parts: Sequence["Candidates"]) -> "Candidates":
        if len(parts) == 1:
            return parts[0]
        box, score, class_id = (np.concatenate([part[n] for part in parts]) for n in range(3))
        more = {name: np.concatenate([part.more[name] for part in parts]) for name in parts[0].more}
        return Candidates(box, score, class_id, more)


Overlaps = Callable[[Candidates, Candidates], Array]
"""Gives the intersection over union of each pair."""


class Table(NamedTuple):
    """An output with a line for each cell, which is no candidate unless one of `scores` is high."""

    cell_axis: int
    scores: slice


class DetectionLayout(Layout):
    """A layout whose outputs hold boxes."""

    table: Table | None = None
    score: float = 0.25
    iou: float | None = None  # None for a model that needs no suppression of overlaps
    overlaps: Overlaps | None = None  # for shapes other than upright boxes
    is_whole = True  # its `columns` need the candidates alone, and no frame's outputs

    @abstractmethod
    def candidates(self, outputs: Outputs, size: Size, score: float) -> Candidates:
        """Return one frame's boxes that reach `score`."""

    def columns(self, kept: Candidates, outputs: Outputs, transform: Transform) -> dict[str, Any]:
        """Return the further columns of the boxes that were kept, in the frame's pixels."""
        return {
            name: transform.points_to_frame(column) if name in ("keypoints", "corners") else column
            for name, column in kept.more.items()
        }


class TableLayout(DetectionLayout):
    """A layout whose boxes are in one table, so that many frames can be searched at once."""

    @abstractmethod
    def search(
        self, tables: Array, cells: Array | None, size: Size, score: float
    ) -> tuple[Candidates, Array]:
        """Return the boxes that reach `score` in a stack of tables, and the table of each.

        `cells` numbers the lines of a table that holds only some.
        """

    def candidates(self, outputs: Outputs, size: Size, score: float) -> Candidates:
        return self.search(table_of(outputs), outputs.get(CELLS), size, score)[0]


def table_of(outputs: Outputs) -> Array:
    """Return one frame's table, as a stack of one."""
    table = next(output for output in outputs.values() if output.ndim == 3)
    if len(table) != 1:
        raise ModelError(f"one frame has one table of boxes, and this has {len(table)}")
    return table


def corners(centred: Array) -> Array:
    """Convert boxes from centre x, centre y, width and height."""
    half = centred[:, 2:4] / 2
    return np.concatenate([centred[:, :2] - half, centred[:, :2] + half], axis=1)


def softmax(logits: Array, axis: int = -1) -> Array:
    powers = np.exp(logits - logits.max(axis=axis, keepdims=True), dtype=np.float32)
    shares: Array = powers / powers.sum(axis=axis, keepdims=True)
    return shares


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))  # this form cannot overflow
