"""The interface between a loaded model and the node or program that runs it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from flowlane import Memory, Tensor

Inputs = Mapping[str, Tensor]
"""One frame's inputs by name, already checked against the model."""


class Host(Protocol):
    """The part of a Context that a provider may use, since a model can run without a graph."""

    @property
    def threads(self) -> int: ...
    @property
    def shared(self) -> dict[str, Any]: ...
    def empty(
        self, shape: Sequence[int], dtype: DTypeLike, memory: Memory | None = None
    ) -> Tensor: ...
    def event(self, name: str, /, level: Any = "info", **fields: Any) -> None: ...


class Session(Protocol):
    """A model on one lane. It is made, run and closed on that lane's thread."""

    memory: Memory | None
    """Where it wants its inputs; None for the heap."""

    facts: Mapping[str, Any]
    """What the evidence should say about it."""

    def run(self, frames: Sequence[Inputs]) -> Mapping[str, Tensor]:
        """Return the outputs for these frames, joined along the first axis.

        Extra rows are ignored.
        """

    def close(self) -> None: ...


def joined(frames: Sequence[Inputs], fixed_batch: int | None) -> dict[str, NDArray[Any]]:
    """Join frames into one contiguous array per input, repeating the last to fill a fixed batch."""
    padded = frames
    if fixed_batch:
        padded = [*frames, *[frames[-1]] * (fixed_batch - sum(map(rows_of, frames)))]
    if len(padded) == 1:
        return {name: np.asarray(tensor.numpy(), order="C") for name, tensor in padded[0].items()}
    return {name: np.concatenate([frame[name].numpy() for frame in padded]) for name in frames[0]}


def rows_of(frame: Inputs) -> int:
    shape = next(iter(frame.values())).shape
    return shape[0] if shape else 1
