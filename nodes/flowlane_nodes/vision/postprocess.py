"""The `postprocess` node."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

import flowlane
from flowlane import (
    Classes,
    Context,
    Detections,
    GraphError,
    Location,
    ModelError,
    Tensor,
    Transform,
)
from flowlane.config import unknown
from flowlane_nodes.layouts import Classification, DetectionLayout
from flowlane_nodes.layouts.base import CELLS, Array
from flowlane_nodes.models.card import Share
from flowlane_nodes.models.model import Model, load_model
from flowlane_nodes.vision.boxes import corners, suppress


def _check(model: str, classes: list[int | str] | None = None, **_: Any) -> None:
    _wanted_ids(load_model(model), classes)


def _wanted_ids(model: Model, classes: list[int | str] | None) -> list[int] | None:
    labels, ids = list(model.labels or []), []
    for wanted in classes or ():
        if found := [index for index, label in enumerate(labels) if label == str(wanted)]:
            ids += found
        elif isinstance(wanted, str):
            raise GraphError(f"option 'classes': {unknown('class', wanted, labels)}")
        elif wanted < 0 or (labels and wanted >= len(labels)):
            raise GraphError(f"option 'classes': the model has no class number {wanted}")
        else:
            ids.append(wanted)
    return None if classes is None else ids


@flowlane.node(check=_check)
class Postprocess:
    """Turn a model's outputs into detections in the frame's pixels, or into its best classes."""

    def __init__(
        self,
        ctx: Context,
        *,
        model: Location,
        score: Share | None = None,
        iou: Share | None = None,
        classes: list[int | str] | None = None,
        top: Annotated[int, Meta(ge=1)] | None = None,
    ) -> None:
        self._model = load_model(model)
        self._layout, card = self._model.layout, self._model.card
        labels = self._model.labels
        self._labels = None if labels is None else np.array(labels)
        self._wanted = _wanted_ids(self._model, classes)
        self._score = card.score if score is None else score
        self._iou = card.iou if iou is None else iou
        self._top = top
        if isinstance(self._layout, DetectionLayout):
            least = self._layout.score if self._score is None else self._score
            ctx.ask(candidates=(model, least))

    def __call__(self, raw: dict[str, Tensor]) -> Detections | Classes:
        outputs = self._checked(raw)
        with np.errstate(all="ignore"):  # NaN and infinity are filtered out below
            if isinstance(self._layout, Classification):
                return self._classes(self._layout.scores(outputs, self._model.card.activation))
            assert isinstance(self._layout, DetectionLayout)
            transform = getattr(next(iter(raw.values())), "transform", None)
            if transform is None:
                raise ModelError(
                    "boxes cannot be mapped back to the frame: the model's input had no transform;"
                    " use preprocess, or make the input with Tensor(array, transform=...)"
                )
            return self._detections(self._layout, outputs, transform)

    def _checked(self, raw: Mapping[str, Tensor]) -> dict[str, Array]:
        outputs = {name: np.asarray(tensor) for name, tensor in raw.items()}
        for spec in () if CELLS in outputs else self._model.outputs:
            found = outputs.get(spec.name)
            if found is None or not spec.allows((spec.dim(0) or 1, *found.shape[1:])):
                got = "; ".join(f"{name}: {list(x.shape)}" for name, x in outputs.items())
                raise ModelError(f"{self._model.name} gives {spec}, but this node got {got}")
        return outputs

    def _classes(self, scores: Array) -> Classes:
        ids = np.arange(len(scores)) if self._wanted is None else np.unique(self._wanted)
        ids = ids[scores[ids] >= (-np.inf if self._score is None else self._score)]
        best = ids[np.argsort(-scores[ids], kind="stable")[: self._top or 5]]
        return Classes(scores[best], best, self._names(best))

    def _detections(
        self, layout: DetectionLayout, outputs: Mapping[str, Array], transform: Transform
    ) -> Detections:
        least = layout.score if self._score is None else self._score
        iou, most = layout.iou if self._iou is None else self._iou, self._top or 300
        centred, score, class_id = layout.candidates(outputs, transform.input_size, least)
        box = corners(centred)
        in_frame = transform.to_frame(box)
        usable = np.isfinite(box).all(axis=1) & (in_frame[:, 2:] > in_frame[:, :2]).all(axis=1)
        if self._wanted is not None:
            usable &= np.isin(class_id, self._wanted)
        rows = np.flatnonzero(usable)
        rows = rows[np.argsort(-score[rows], kind="stable")]
        rows = rows[:most] if iou is None else rows[suppress(box[rows], class_id[rows], iou, most)]
        return Detections(in_frame[rows], score[rows], class_id[rows], self._names(class_id[rows]))

    def _names(self, class_id: Array) -> Array | None:
        if self._labels is None:
            return None
        if class_id.max(initial=0) >= len(self._labels):
            found, count = class_id.max(), len(self._labels)
            raise ModelError(f"{self._model.name} gave class {found}, but has {count} labels")
        names: Array = self._labels[class_id]
        return names
