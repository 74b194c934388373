"""A model: its file, its card, and what follows from the two."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import json, structs, to_builtins

from flowlane import ModelError
from flowlane.config import ConfigError, convert, find_plugin, plugin_names, unknown
from flowlane_nodes.models import artifact
from flowlane_nodes.models.card import Card, ProviderChoice, Scale, read_card
from flowlane_nodes.models.files import digest, fetch, header_of, torch_model
from flowlane_nodes.models.labels import metadata_labels, read_labels
from flowlane_nodes.models.layouts import LAYOUTS
from flowlane_nodes.models.layouts.base import Layout
from flowlane_nodes.models.layouts.own import OwnLayout
from flowlane_nodes.models.onnx_header import Header, TensorSpec
from flowlane_nodes.models.recipe import Recipe, as_pair, fixed_size, image_axes, make_recipe

# The shapes that these give, or the work that they do, depend on the input's values.
_DATA_DEPENDENT = {"NonZero", "NonMaxSuppression", "Unique", "Compress", "If", "Loop", "Scan"}


@dataclass(frozen=True)
class Model:
    """A model's file and card, and what follows from them: its inputs, layout and labels."""

    name: str
    path: Path
    header: Header
    card: Card
    function: str | None = None  # in the Python file at `path`, that returns a torch model
    folder: Path | None = None  # of its card
    dims: Mapping[str, int] = field(default_factory=dict)  # open dimensions that were fixed

    @cached_property
    def inputs(self) -> Sequence[TensorSpec]:
        return tuple(map(self._sized, self.header.inputs))

    @cached_property
    def outputs(self) -> Sequence[TensorSpec]:
        return tuple(map(self._sized, self.header.outputs))

    def _sized(self, spec: TensorSpec) -> TensorSpec:
        if not (self.dims and spec.shape and spec.dims):
            return spec
        sizes = zip(spec.dims, spec.shape, strict=True)
        return replace(spec, shape=tuple(self.dims.get(name, size) for name, size in sizes))

    def with_dims(self, dims: Mapping[str, int]) -> "Model":
        known = {name for spec in self.header.inputs for name in spec.dims if name}
        for name, size in dims.items():
            if name not in known:
                raise ModelError(f"{self.name}: {unknown('dimension', name, known)}")
            if not isinstance(size, int) or size < 1:
                raise ModelError(f"the dimension '{name}' must be a whole number above 0")
        return replace(self, dims=dict(dims))

    @property
    def is_compiled(self) -> bool:
        return artifact.KEY in self.header.metadata

    @cached_property
    def weights(self) -> Path | None:
        """The card's external weights, downloaded and verified on first use."""
        weights = self.card.weights
        return None if weights is None else fetch(weights.source, weights.sha256)

    @cached_property
    def torch_source(self) -> tuple[Any, Any]:
        return torch_model(self.path, self.function)

    @property
    def is_data_dependent(self) -> bool:
        return bool(self.header.operators.keys() & _DATA_DEPENDENT)

    @cached_property
    def batch(self) -> int | None:
        """The frames that one run takes: None for any number, 1 if it has no row per frame."""
        sizes = {spec.dim(0) if spec.rank > 0 else 1 for spec in self.inputs}
        size = sizes.pop() if len(sizes) == 1 else 1
        if any(spec.rank < 1 or spec.dim(0) not in (size, None) for spec in self.outputs):
            return 1
        return 1 if size is None and self.is_data_dependent else size

    @cached_property
    def image_input(self) -> TensorSpec | None:
        return next((spec for spec in self.inputs if image_axes(spec)), None)

    @cached_property
    def scales(self) -> dict[str, Scale]:
        stated = {name: Scale(**values) for name, values in self.header.scales.items()}
        return stated | (self.card.quantization or {})

    @cached_property
    def _fitting(self) -> list[Layout]:
        layouts = (layout.for_model(self.header, self.card) for layout in LAYOUTS.values())
        return [x for x in layouts if x.classes(self.header, self._size()) is not None]

    @cached_property
    def known_layout(self) -> Layout | None:
        name = self.card.layout
        if name is None:
            found = [layout for layout in self._fitting if layout.identifies(self.header)]
            if not found and (self.card.labels or self.card.activation):  # so not an embedding
                found = [layout for layout in self._fitting if layout.name == "classification"]
            return found[0] if len(found) == 1 and self.image_input else None
        if ":" in name:
            try:
                return OwnLayout(name, find_plugin("layout", name, self.folder))
            except ConfigError as error:
                raise ModelError(f"{self.name}: layout: {error}") from error.__cause__
        if name not in LAYOUTS:
            raise ModelError(f"{self.name}: {unknown('layout', name, LAYOUTS)}")
        if (layout := next((x for x in self._fitting if x.name == name), None)) is None:
            raise ModelError(
                f"{self.name}: the layout '{name}' reads {LAYOUTS[name].reads},"
                f" but the model {self._shapes()}"
            )
        return layout

    @property
    def layout(self) -> Layout:
        if self.known_layout is None:
            raise self._unrecognised()
        return self.known_layout

    @cached_property
    def labels(self) -> Sequence[str] | None:
        count = self.layout.classes(self.header, self._size())
        if self.card.labels is not None:
            labels = read_labels(self.card.labels)
        else:
            labels = metadata_labels(self.header.metadata) or []
        if self.card.labels is None and not labels:
            usual = self.layout.labels
            return usual if usual and len(usual) == count else None
        if count and len(labels) != count:
            raise ModelError(f"{self.name} has {count} classes, but {len(labels)} labels")
        return labels

    def recipe(self, given: Mapping[str, Any] | None = None) -> Recipe:
        """Return the input recipe, with `given` over the card's settings."""
        if self.image_input is None:
            raise ModelError(f"{self.name} takes no image: it {self._shapes()}")
        settings = {**self.card.input.given(), **(given or {})}
        # With settings of their own, users may run a model whose layout is not known.
        layout = self.known_layout if settings else self.layout
        usual = dict(layout.recipe(self.header)) if layout else {}
        usual |= {"size": size} if (size := self._size()) else {}
        try:
            return make_recipe(usual, settings, self.image_input)
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from None

    def standalone_card(
        self, provider: str | ProviderChoice, example: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the card for a compiled copy, whose operators no longer tell its layout."""
        card = structs.replace(self.card, weights=None, sha256=None, providers=[provider])
        card = structs.replace(card, quantization=self.scales or None)
        if self.known_layout is not None:
            card = structs.replace(
                card, layout=self.known_layout.name, labels=self.labels and [*self.labels]
            )
        elif card.labels is not None:
            card = structs.replace(card, labels=[*read_labels(card.labels)])
        with suppress(ModelError):  # the size that it was built for
            if self.image_input is not None and (axes := image_axes(self.image_input)):
                shape = example[self.image_input.name].shape
                size = shape[3:1:-1] if axes == "nchw" else shape[2:0:-1]
                recipe = asdict(self.recipe({"size": size})) if self.known_layout else {}
                card = structs.replace(card, input=structs.replace(card.input, **recipe))
        return {key: value for key, value in to_builtins(card).items() if key != "source"}

    def hashes(self) -> dict[str, str]:
        weights = {"weights_sha256": digest(self.weights)} if self.weights else {}
        return {"sha256": digest(self.path), **weights}

    def provenance(self) -> dict[str, Any]:
        facts = {"name": self.name, **self.hashes()}
        if self.card != Card(self.name):
            labels = read_labels(self.card.labels) if self.card.labels is not None else []
            settings = structs.replace(self.card, source="", weights=None, labels=list(labels))
            facts["card_sha256"] = hashlib.sha256(json.encode(settings)).hexdigest()
        return facts | ({"layout": self.known_layout.name} if self.known_layout else {})

    def _size(self) -> tuple[int, int] | None:
        if self.image_input and (size := fixed_size(self.image_input)):
            return size
        if (given := self.card.input.size) is not None:
            return as_pair(given)
        sides = re.findall(r"[1-9][0-9]{0,3}", self.header.metadata.get("imgsz", ""))
        return (int(sides[-1]), int(sides[0])) if sides else None

    def _shapes(self) -> str:
        inputs, outputs = ("; ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"takes {inputs} and gives {outputs}"

    def _unrecognised(self) -> ModelError:
        layouts = "".join(f"  {name:<15} {layout.reads}\n" for name, layout in LAYOUTS.items())
        width, height = self._size() or (640, 640)
        source = self.path.name.replace("'", "''")
        return ModelError(
            f"cannot tell the layout of '{self.name}', which {self._shapes()}.\n"
            f"The layouts are:\n{layouts}"
            "Save this card beside it, with the one that it is, and give the card as the model:\n"
            f"  source: '{source}'\n"
            f"  layout: {' | '.join(x.name for x in self._fitting) or 'module:function'}\n"
            f"  input: {{size: [{width}, {height}]}}\n"
            "  labels: [first, second]\n"
            "If it is none of them, decode its outputs yourself, with `layout: module:function`."
        )


def load_model(location: str) -> Model:
    """Load a bundled name, a model's file or a card, from disk or `hf://org/repo/file`."""
    source, function = _split(location)
    path = Path(source).expanduser()
    if location in plugin_names("model") and not path.is_file():
        path = Path(find_plugin("model", location))
    elif "://" in location:
        path = fetch(location)
    elif not (path.suffix or path.exists() or len(path.parts) > 1):
        raise ModelError(unknown("model", location, plugin_names("model")))
    if path.suffix.lower() not in (".yaml", ".yml"):
        header = header_of(path, function)
        try:
            carried = artifact.description(header.metadata).get("card", {})
            card = convert({**carried, "source": location}, Card)
            return Model(location, path, header, card, function, path.absolute().parent)
        except ConfigError as error:
            raise ModelError(f"the card inside '{path}' is damaged: {error}") from None
    card = read_card(path)
    source, function = _split(card.source)
    try:
        file = fetch(source, card.sha256)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    return Model(location, file, header_of(file, function), card, function, path.absolute().parent)


def _split(location: str) -> tuple[str, str | None]:
    found = re.fullmatch(r"(.+\.py):(\w+)", location)
    return (found[1], found[2]) if found else (location, None)
