"""The `infer` node."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from numpy.typing import NDArray

import flowlane
from flowlane import Context, Location, ModelError, ProviderError, Tensor
from flowlane.config import check_options, find_plugin, options_of
from flowlane_nodes.inference.inputs import InputChecker
from flowlane_nodes.inference.provider import Inputs, Provider, Session, rows_of
from flowlane_nodes.inference.runtime import installed_wheels
from flowlane_nodes.models.card import ProviderChoice, Providers
from flowlane_nodes.models.model import Model, load_model
from flowlane_nodes.models.recipe import Side

Given = Tensor | NDArray[Any] | Mapping[str, Any]


def _providers(model: Model, wanted: Providers | None) -> list[tuple[str, Provider]]:
    usual: Providers = ["cuda", "cpu"] if "onnxruntime-gpu" in installed_wheels() else ["cpu"]
    providers = []
    for entry in wanted or model.card.providers or usual:
        choice = ProviderChoice(entry) if isinstance(entry, str) else entry
        kind = find_plugin("provider", choice.use)
        providers.append((choice.use, kind(**check_options(options_of(kind), choice.options))))
    return providers


def _check(
    model: str, providers: Providers | None = None, shapes: dict[str, list[int]] | None = None
) -> None:
    loaded = load_model(model)
    _providers(loaded, providers)
    InputChecker(loaded, shapes or {})


@flowlane.node(batched=True, check=_check)
class Infer:
    """Run a model on the first of `providers` that can, and give its outputs by name."""

    def __init__(
        self,
        ctx: Context,
        *,
        model: Location,
        providers: Providers | None = None,
        shapes: dict[str, list[Side]] | None = None,
    ) -> None:
        self._ctx, self._model = ctx, load_model(model)
        self._providers = _providers(self._model, providers)
        self._checker = InputChecker(self._model, shapes or {})
        self._batch = self._model.batch or ctx.batch_size
        if rows_of(self._checker.example) != 1:
            self._batch = 1

    def __enter__(self) -> Self:
        ctx = self._ctx
        if "provider" in ctx.shared:  # the first lane has chosen for all
            self._session = self._open_first_of([self._providers[ctx.shared["provider"]]])[1]
            return self
        index, self._session = self._open_first_of(self._providers)
        ctx.shared["provider"] = index
        ctx.prefer_memory(self._session.memory)
        facts = {**self._model.provenance(), **self._session.facts}
        ctx.report_model(provider=self._providers[index][0], **facts)
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def _open_first_of(self, providers: Sequence[tuple[str, Provider]]) -> tuple[int, Session]:
        budget, reasons = self._ctx.threads, []
        for index, (name, provider) in enumerate(providers):
            self._ctx.prefer_lanes(provider.lanes(budget))
            try:
                return index, self._open(provider)
            except ModelError:
                raise
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                reason = str(error).strip() or type(error).__name__
            reasons.append(f"the provider '{name}' cannot run {self._model.name}: {reason}")
            if index + 1 < len(providers):
                fields = {"provider": name, "next": providers[index + 1][0], "reason": reason}
                self._ctx.event("provider_fallback", "warning", **fields)
        if guessed := self._checker.guessed:
            reasons.append(
                f"the shape of '{guessed[0]}' was guessed; give infer `shapes` to set it"
            )
        raise ProviderError("\n".join(reasons))

    def _open(self, provider: Provider) -> Session:
        """A provider is ready only once this model has run on it."""
        example = self._checker.example
        session = provider.open(self._model, example, self._batch, self._ctx)
        try:
            self._run(session, [example] * self._batch)
        except BaseException:
            session.close()
            raise
        return session

    def __call__(self, tensors: list[Given]) -> list[dict[str, Tensor] | Exception]:
        results: dict[int, dict[str, Tensor] | Exception] = {}
        alike: dict[object, list[tuple[int, Inputs]]] = {}
        for index, given in enumerate(tensors):
            try:
                inputs = self._checker.check(given)
            except ModelError as error:
                results[index] = ModelError(str(error))  # without the traceback and its buffers
                continue
            shapes = tuple(tensor.shape for tensor in inputs.values())
            alike.setdefault(shapes if rows_of(inputs) == 1 else index, []).append((index, inputs))
        for group in alike.values():
            for start in range(0, len(group), self._batch):
                indices, frames = zip(*group[start : start + self._batch], strict=True)
                results.update(zip(indices, self._run(self._session, frames), strict=True))
        return [results[index] for index in range(len(tensors))]

    def _run(self, session: Session, frames: Sequence[Inputs]) -> list[dict[str, Tensor]]:
        outputs = session.run(frames)
        split = [dict(outputs)]
        if self._batch > 1 and rows_of(frames[0]) == 1:
            self._check_rows(outputs, len(frames))
            split = [{n: t[i : i + 1] for n, t in outputs.items()} for i in range(len(frames))]
        for inputs, tensors in zip(frames, split, strict=True):
            transform = next((t.transform for t in inputs.values() if t.transform), None)
            for tensor in tensors.values():
                tensor.transform = transform
                tensor.numpy().flags.writeable = False
        return split

    def _check_rows(self, outputs: Mapping[str, Tensor], frames: int) -> None:
        for name, tensor in outputs.items():
            if not (tensor.shape and frames <= len(tensor) <= self._batch):
                raise ModelError(
                    f"{self._model.name} gave '{name}' the shape {list(tensor.shape)} for {frames}"
                    " frames, which is not a row for each; run it without `batch`"
                )
