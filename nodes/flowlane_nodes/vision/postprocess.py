"""The `postprocess` node."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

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
from flowlane_nodes.gpu.candidate_filter import ScoreThreshold
from flowlane_nodes.models.card import Share
from flowlane_nodes.models.layouts.base import (
    CELLS,
    Array,
    Candidates,
    DetectionLayout,
    Layout,
    Outputs,
    Size,
    TableLayout,
    table_of,
)
from flowlane_nodes.models.layouts.classification import Classification, Embedding
from flowlane_nodes.models.layouts.semantic import Semantic
from flowlane_nodes.models.model import Model, load_model
from flowlane_nodes.models.quantization import quantizations
from flowlane_nodes.runtime.blocks import frames_in_a_block
from flowlane_nodes.runtime.sharing import ask
from flowlane_nodes.vision.boxes import suppress

_BACKGROUND = ("background", "__background__")

Kind = Literal["detections", "classes", "embedding"]


class _Search(NamedTuple):
    """Some frames' outputs, their candidates in one table, and the frame of each candidate."""

    frames: Sequence[Outputs]
    found: Candidates
    frame: Array


def _check(
    model: str, classes: list[int | str] | None = None, expect: list[Kind] | None = None, **_: Any
) -> None:
    _wanted_ids(loaded := load_model(model), classes)
    quantizations(loaded)
    if expect and (kind := _kind_of(loaded.layout)) not in expect:
        raise ModelError(
            f"{loaded.name} gives {kind} (its layout is '{loaded.layout.name}'),"
            f" and this graph expects {' or '.join(expect)}"
        )


def _kind_of(layout: Layout) -> Kind:
    if isinstance(layout, Classification):
        return "classes"
    return "embedding" if isinstance(layout, Embedding) else "detections"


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


@flowlane.node(vectorized=True, check=_check)
class Postprocess:
    """Turn a model's outputs into detections in the frame's pixels, classes or an embedding."""

    def __init__(
        self,
        ctx: Context,
        *,
        model: Location,
        score: Share | None = None,
        iou: Share | None = None,
        classes: list[int | str] | None = None,
        top: Annotated[int, Meta(ge=1)] | None = None,
        expect: list[Kind] | None = None,  # for the graph's check
    ) -> None:
        self._model = load_model(model)
        self._layout, card = self._model.layout, self._model.card
        labels = self._model.labels
        self._labels = None if labels is None else np.array(labels)
        self._wanted = _wanted_ids(self._model, classes)
        self._quantizations = quantizations(self._model)
        self._score = card.score if score is None else score
        self._iou = card.iou if iou is None else iou
        self._top = top
        self._shapes: list[tuple[str, tuple[int, ...]]] | None = None  # the last that were checked
        if isinstance(self._layout, DetectionLayout):
            self._least = self._layout.score if self._score is None else self._score
            ask(ctx, ScoreThreshold(model, self._least))

    def __call__(
        self, raws: list[dict[str, Tensor]]
    ) -> list[Detections | Classes | NDArray[np.float32]]:
        layout = self._layout
        with np.errstate(all="ignore"):  # NaN and infinity are filtered out below
            if not isinstance(layout, DetectionLayout):
                return [self._whole_picture(raw) for raw in raws]
            found: list[Detections | Classes | NDArray[np.float32]] = []
            frames = [(self._checked(raw), _transform(raw), self._shapes) for raw in raws]
            for (transform, _), alike in groupby(frames, lambda frame: frame[1:]):
                outputs = [frame[0] for frame in alike]
                for search in _searches(layout, outputs, transform.input_size, self._least):
                    found += self._detections(layout, search, transform)
        return found

    def _whole_picture(self, raw: Mapping[str, Tensor]) -> Detections | Classes | Array:
        outputs, layout = self._checked(raw), self._layout
        self._refuse_nan(outputs, 0)
        if isinstance(layout, Embedding):
            return layout.vector(outputs)
        if isinstance(layout, Classification):
            return self._classes(layout.scores(outputs, self._model.card.activation))
        assert isinstance(layout, Semantic)
        return self._regions(layout, outputs, _transform(raw))

    def _checked(self, raw: Mapping[str, Tensor]) -> dict[str, Array]:
        """Return one frame's outputs as real numbers, if they have the model's shapes."""
        outputs = {n: t.numpy() if type(t) is Tensor else np.asarray(t) for n, t in raw.items()}
        if (shapes := [(name, x.shape) for name, x in outputs.items()]) != self._shapes:
            for spec in () if CELLS in outputs else self._model.outputs:
                found = outputs.get(spec.name)
                if found is None or not spec.allows((spec.dim(0) or 1, *found.shape[1:])):
                    got = "; ".join(f"{name}: {list(shape)}" for name, shape in shapes)
                    raise ModelError(f"{self._model.name} gives {spec}, but this node got {got}")
            self._shapes = shapes
        for name, quantization in self._quantizations.items():
            outputs[name] = quantization.apply(outputs[name])
        return outputs

    def _refuse_nan(self, outputs: Outputs, tolerated: float) -> None:
        for name, values in outputs.items():
            if not values.size or values.max() < np.inf:  # which NaN is not
                continue
            # Minus infinity is how some models rule a class out.
            if np.count_nonzero(np.isnan(values) | (values == np.inf)) > tolerated * values.size:
                raise self._broken(f"in '{name}'")

    def _broken(self, where: str) -> ModelError:
        return ModelError(
            f"{self._model.name} gave NaN or infinity {where}; if it runs in half precision,"
            " set the provider's `fp16` to false"
        )

    def _classes(self, scores: Array) -> Classes:
        ids = np.arange(len(scores)) if self._wanted is None else np.unique(self._wanted)
        ids = ids[scores[ids] >= (-np.inf if self._score is None else self._score)]
        best = ids[np.argsort(-scores[ids], kind="stable")[: self._top or 5]]
        return Classes(scores[best], best, self._names(best))

    def _regions(self, layout: Semantic, outputs: Outputs, transform: Transform) -> Detections:
        found = layout.regions(outputs, transform, self._model.card.activation)
        found = found.replace(label=self._names(found.class_id))
        if self._wanted is None:
            usable = ~np.isin(np.char.lower(found.label), _BACKGROUND)
        else:
            usable = np.isin(found.class_id, self._wanted)
        found = found[usable & (found.score >= (self._score or 0))]
        return found[np.argsort(-found.score, kind="stable")[: self._top]]

    def _detections(
        self, layout: DetectionLayout, search: _Search, transform: Transform
    ) -> list[Detections]:
        """Return the detections of frames that are alike, each as a view of one table."""
        frames, found, frame = search
        iou, most = layout.iou if self._iou is None else self._iou, self._top or 300
        in_frame = transform.to_frame(found.box)
        rows = np.flatnonzero(self._usable(found, frame, in_frame))
        rows = rows[np.lexsort((-found.score[rows], frame[rows]))]
        if iou is not None:
            rows = rows[suppress(found.rows(rows), frame[rows], layout.overlaps, iou, most)]
        if len(rows) > most:
            rows = rows[np.arange(len(rows)) - frame[rows].searchsorted(frame[rows]) < most]
        kept = found.rows(rows)
        ids, more = kept.class_id.astype(np.int64), layout.columns(kept, frames[0], transform)
        table = Detections(in_frame[rows], kept.score, ids, self._names(ids), **more)
        spans = list(pairwise(frame[rows].searchsorted(np.arange(len(frames) + 1)).tolist()))
        for outputs, (start, stop) in zip(frames, spans, strict=True):
            if start == stop:  # or a broken model would pass for an empty scene
                self._refuse_nan(outputs, 0.5)
        return [table[start:stop] for start, stop in spans]

    def _usable(self, found: Candidates, frame: Array, in_frame: Array) -> Array:
        """Return which candidates are numbers, lie in the frame, and are of a wanted class."""
        usable: Array = np.isfinite(found.score + found.class_id)
        if not (usable.all() and np.isfinite(found.box).all()):
            usable &= np.isfinite(found.box).all(axis=1)
            if np.setdiff1d(frame, frame[usable]).size:  # it saw something, so no scene is empty
                raise self._broken("for each thing that it found")
        usable &= (in_frame[:, 2] > in_frame[:, 0]) & (in_frame[:, 3] > in_frame[:, 1])
        usable &= found.class_id >= 0
        if self._wanted is not None:
            usable &= np.isin(found.class_id, self._wanted)
        return usable

    def _names(self, class_id: Array) -> Array | None:
        if self._labels is None:
            return None
        if class_id.max(initial=0) >= len(self._labels):
            found, count = class_id.max(), len(self._labels)
            raise ModelError(f"{self._model.name} gave class {found}, but has {count} labels")
        names: Array = self._labels[class_id]
        return names


def _searches(
    layout: DetectionLayout, frames: Sequence[Outputs], size: Size, score: float
) -> Iterator[_Search]:
    """Find the frames' candidates, and join those of as many frames as can be joined."""
    if isinstance(layout, TableLayout) and layout.is_whole and CELLS not in frames[0]:
        yield _Search(frames, *_search_tables(layout, list(map(table_of, frames)), size, score))
        return
    each = [(outputs, layout.candidates(outputs, size, score)) for outputs in frames]
    for _, alike in groupby(each, lambda pair: pair[1].form() if layout.is_whole else object()):
        together, parts = zip(*alike, strict=True)
        frame = np.arange(len(parts)).repeat([len(part.box) for part in parts])
        yield _Search(together, Candidates.joined(parts), frame)


def _search_tables(
    layout: TableLayout, tables: list[Array], size: Size, score: float
) -> tuple[Candidates, Array]:
    """Return the tables' candidates, and the table of each. Stacks are kept to a cache's size."""
    step, parts, frames = frames_in_a_block(tables[0].nbytes), [], []
    for start in range(0, len(tables), step):
        some = tables[start : start + step]
        stack = np.concatenate(some) if len(some) > 1 else some[0]
        part, frame = layout.search(stack, None, size, score)
        parts.append(part)
        frames.append(frame + start)
    return Candidates.joined(parts), np.concatenate(frames)


def _transform(raw: Mapping[str, Tensor]) -> Transform:
    transform: Transform | None = getattr(next(iter(raw.values())), "transform", None)
    if transform is None:
        raise ModelError(
            "boxes cannot be mapped back to the frame: the model's input had no transform;"
            " use preprocess, or make the input with Tensor(array, transform=...)"
        )
    return transform
