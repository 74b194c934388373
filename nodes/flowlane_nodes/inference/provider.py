"""What `infer` and `open_model` ask of a provider."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from flowlane import Memory, ProviderError, Tensor
from flowlane_nodes.models.model import Model

Inputs = Mapping[str, Tensor]
"""One frame's inputs by name, already checked against the model."""

Step = Literal["installed", "libraries load", "device present"]


class NotReady(ProviderError):
    """A provider cannot run any model on this machine. `remedy` is a command, or advice."""

    def __init__(self, reason: str, step: Step = "installed", remedy: str = "") -> None:
        super().__init__(f"{reason}. To mend it: {remedy}" if remedy else reason)
        self.reason, self.step, self.remedy = reason, step, remedy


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
        """The outputs for these frames joined along the first axis. Extra rows are ignored."""

    def close(self) -> None: ...


class Provider:
    """A way to run models. Subclass it; the parameters of `__init__` are its options."""

    formats: Sequence[str] = ("onnx",)
    remedy = "use another provider for this model"  # for when it is ready, and a model fails on it

    def probe(self) -> None:
        """Raise NotReady if it could not run any model here."""

    def is_on_cpu(self) -> bool:
        """If so, it takes turns at the cores with the process's other runs."""
        return True

    def lanes(self, threads: int) -> int:
        """How many lanes make the best use of this thread budget."""
        return threads  # on a CPU, N single-threaded lanes beat one N-threaded session

    def open(self, model: Model, example: Inputs, batch: int, host: Host) -> Session:
        """A session for up to `batch` frames shaped like `example`. Raise if it cannot be had."""
        raise NotImplementedError

    def compile(self, model: Model, example: Inputs, batch: int, host: Host) -> "Compiled":
        raise ProviderError("this provider has nothing to compile")


class Compiled(NamedTuple):
    """A model as a provider loads it fastest, and what must be the same wherever it is loaded."""

    format: Literal["onnx", "tensorrt", "openvino"]
    content: bytes
    built_for: Mapping[str, str] = {}


def library(name: str, install: str) -> Any:
    """Import a provider's library, or say how far that got."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise NotReady(f"{name} is not installed", "installed", install) from None
        raise NotReady(f"{name} cannot be imported ({error})", "libraries load", install) from None


def joined(frames: Sequence[Inputs], fixed_batch: int | None) -> dict[str, NDArray[Any]]:
    """One contiguous array per input. The last frame is repeated to fill a fixed batch."""
    missing = (fixed_batch or 0) - sum(map(rows_of, frames))
    padded = [*frames, *[frames[-1]] * missing]
    if len(padded) == 1:
        return {name: np.asarray(tensor.numpy(), order="C") for name, tensor in padded[0].items()}
    return {name: np.concatenate([frame[name].numpy() for frame in padded]) for name in frames[0]}


def rows_of(frame: Inputs) -> int:
    shape = next(iter(frame.values())).shape
    return shape[0] if shape else 1
