"""What `infer` asks of a provider."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from flowlane import Context, Memory, Tensor
from flowlane_nodes.models.model import Model

Inputs = Mapping[str, Tensor]
"""One frame's inputs by name, already checked against the model."""


class Session(Protocol):
    """A model on one lane. It is made, run and closed on that lane's thread."""

    memory: Memory | None
    """Where it wants its inputs; None for the heap."""

    facts: Mapping[str, Any]
    """What the evidence should say about it."""

    def run(self, frames: Sequence[Inputs]) -> Mapping[str, Tensor]:
        """The outputs for these frames joined along the first axis. Extra rows are ignored."""

    def close(self) -> None: ...


class Provider(Protocol):
    """A way to run models. Its `__init__` parameters are its options."""

    def lanes(self, threads: int) -> int:
        """How many lanes make the best use of this thread budget."""

    def open(self, model: Model, example: Inputs, batch: int, ctx: Context) -> Session:
        """A session for up to `batch` frames shaped like `example`. Raise if it cannot be had."""


def joined(frames: Sequence[Inputs], model: Model) -> dict[str, NDArray[Any]]:
    """One contiguous array per input. The last frame is repeated to fill a fixed batch."""
    missing = (model.batch or 0) - sum(map(rows_of, frames))
    padded = [*frames, *[frames[-1]] * missing]
    if len(padded) == 1:
        return {name: np.asarray(tensor, order="C") for name, tensor in padded[0].items()}
    return {name: np.concatenate([frame[name].numpy() for frame in padded]) for name in frames[0]}


def rows_of(frame: Inputs) -> int:
    shape = next(iter(frame.values())).shape
    return shape[0] if shape else 1
