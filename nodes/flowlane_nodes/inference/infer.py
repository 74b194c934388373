"""The `infer` node."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

import flowlane
from flowlane import Context, Location, ModelError, Tensor
from flowlane_nodes.gpu.candidate_filter import CandidateFilter, ScoreThreshold
from flowlane_nodes.gpu.lane import CudaLane
from flowlane_nodes.gpu.options import Index
from flowlane_nodes.inference.choosing import (
    Candidate,
    batch_for,
    candidates,
    open_first,
    wants_ranking,
)
from flowlane_nodes.inference.inputs import InputChecker
from flowlane_nodes.inference.ranking import ranked
from flowlane_nodes.models.card import Providers
from flowlane_nodes.models.model import load_model
from flowlane_nodes.models.recipe import Side
from flowlane_nodes.providers.ort import OrtSession
from flowlane_nodes.runtime.session import Inputs, rows_of
from flowlane_nodes.runtime.sharing import asked, shared

Given = Tensor | NDArray[Any] | Mapping[str, Any]


@dataclass
class _ProviderInUse:
    """The provider that the first lane chose, which the other lanes then use."""

    chosen: Candidate | None = None


def _check(
    model: str,
    providers: Providers | None = None,
    device: int | None = None,
    shapes: dict[str, list[int]] | None = None,
) -> None:
    loaded = load_model(model)
    wants_ranking(loaded, providers)
    candidates(loaded, providers, device)
    InputChecker(loaded, shapes or {})


@flowlane.node(batched=True, vectorized=True, check=_check)
class Infer:
    """Run a model on the first of `providers` that can, and give its outputs by name."""

    def __init__(
        self,
        ctx: Context,
        *,
        model: Location,
        providers: Providers | None = None,
        device: Index | None = None,
        shapes: dict[str, list[Side]] | None = None,
    ) -> None:
        self._ctx, self._model = ctx, load_model(model)
        self._wanted, self._device = providers, device
        self._checker = InputChecker(self._model, shapes or {})
        self._batch = batch_for(self._model, self._checker, ctx.batch_size)
        self._filter: CandidateFilter | None = None

    def __enter__(self) -> Self:
        ctx, model, budget = self._ctx, self._model, self._ctx.threads
        in_use = shared(ctx, _ProviderInUse)
        is_first = in_use.chosen is None
        if is_first and wants_ranking(model, self._wanted):
            self._wanted = [*ranked(model, self._checker, self._batch, self._device, ctx)]
        choices = (
            [in_use.chosen] if in_use.chosen else candidates(model, self._wanted, self._device)
        )
        chosen, self._session = open_first(
            choices,
            model,
            self._checker,
            self._batch,
            ctx,
            lambda provider: ctx.prefer_lanes(provider.lanes(budget)),
        )
        self._cores = ctx.cores if chosen.provider.is_on_cpu() else nullcontext
        try:
            self._cooperate()
        except BaseException:
            self._session.close()
            raise
        if is_first:
            in_use.chosen = chosen
            facts = {**model.provenance(), **self._session.facts}
            ctx.report_model(provider=chosen.name, batch=model.batch, **facts)
        return self

    def _cooperate(self) -> None:
        """Have the nodes on either side keep what they can off the bus."""
        ctx, session = self._ctx, self._session
        ctx.prefer_memory(session.memory)
        if isinstance(session, CudaLane) and session.has_fixed_buffers:
            ctx.ask(gpu=session.device.index)
            threshold = asked(ctx, ScoreThreshold)
            if threshold and threshold.model == self._model.name:
                self._filter = CandidateFilter.for_model(
                    self._model, session, self._checker.example, threshold.score, ctx
                )

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def __call__(self, tensors: list[Given]) -> list[dict[str, Tensor] | Exception]:
        results: dict[int, dict[str, Tensor] | Exception] = {}
        alike: dict[object, list[tuple[int, Inputs]]] = {}
        for index, given in enumerate(tensors):
            try:
                inputs = self._checker.check(given)
            except ModelError as error:
                results[index] = ModelError(str(error))  # without the traceback and its buffers
                continue
            shapes = tuple([tensor.shape for tensor in inputs.values()])
            alike.setdefault(shapes if rows_of(inputs) == 1 else index, []).append((index, inputs))
        for group in alike.values():
            indices, frames = zip(*group, strict=True)
            with self._cores():
                split = self._run_all(frames)
            for index, inputs, outputs in zip(indices, frames, split, strict=True):
                results[index] = _labelled(outputs, inputs)
        return [results[index] for index in range(len(tensors))]

    def _run_all(self, frames: Sequence[Inputs]) -> list[dict[str, Tensor]]:
        """Run frames of the same shapes, a batch at a time, and return each one's outputs."""
        if self._batch == 1 and isinstance(self._session, OrtSession):
            return self._session.run_each(frames)
        batches = (frames[n : n + self._batch] for n in range(0, len(frames), self._batch))
        return [outputs for batch in batches for outputs in self._run(batch)]

    def _run(self, frames: Sequence[Inputs]) -> list[dict[str, Tensor]]:
        if self._filter and (split := self._filter.run(frames)) is not None:
            return split
        outputs = dict(self._session.run(frames))
        if self._batch == 1 or rows_of(frames[0]) != 1:
            return [outputs]
        self._check_rows(outputs, len(frames))
        return [{name: t[i : i + 1] for name, t in outputs.items()} for i in range(len(frames))]

    def _check_rows(self, outputs: Mapping[str, Tensor], frames: int) -> None:
        for name, tensor in outputs.items():
            if not (tensor.shape and frames <= len(tensor) <= self._batch):
                raise ModelError(
                    f"{self._model.name} gave '{name}' the shape {list(tensor.shape)} for {frames}"
                    " frames, which is not a row for each; run it without `batch`"
                )


def _labelled(outputs: dict[str, Tensor], inputs: Inputs) -> dict[str, Tensor]:
    """Give a frame's outputs the transform of its input, and make them read-only."""
    transform = None
    for tensor in inputs.values():
        transform = transform or tensor.transform
    for tensor in outputs.values():
        tensor.transform = transform
        tensor.numpy().setflags(write=False)
    return outputs
