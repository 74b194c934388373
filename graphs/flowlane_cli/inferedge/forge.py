"""Forge's two hand-off files, manifest.json and metadata.json, read into one form."""

from pathlib import Path
from typing import Any, NamedTuple

from flowlane_cli.inferedge.documents import Invalid, Side, checked, read_object
from flowlane_cli.inferedge.options import Precision

_LAB = "lab_compat.runtime"
# Where each value is, in a manifest and in metadata. The first that is there counts.
_PLACES = {
    "model_path": (
        "artifact.model_path artifact.path",
        f"{_LAB}.runtime_artifact_path {_LAB}.engine_path artifacts.0.path",
    ),
    "engine": ("runtime.engine", f"{_LAB}.engine"),
    "device": ("runtime.device", f"{_LAB}.device"),
    "precision": ("artifact.precision runtime.precision", f"{_LAB}.precision"),
    "format": ("artifact.format", "artifacts.0.format"),
    "sha256": ("artifact.sha256", "artifacts.0.sha256"),
    "batch": ("runtime.batch", f"{_LAB}.requested_batch"),
    "height": ("runtime.height", f"{_LAB}.requested_height"),
    "width": ("runtime.width", f"{_LAB}.requested_width"),
    "model_name": ("artifact.model_name", ""),
    "source_path": ("source_model.path",) * 2,
    "source_sha256": ("source_model.sha256",) * 2,
    "preset_name": ("build.preset_name preset_snapshot.name",) * 2,
    "build_id": ("build.build_id",) * 2,
}


class Handoff(NamedTuple):
    """What a Forge manifest or metadata file says about a model."""

    path: Path
    model_path: str
    engine: str
    device: str
    precision: Precision
    format: str
    sha256: str = ""
    batch: Side | None = None
    height: Side | None = None
    width: Side | None = None
    model_name: str = ""
    source_path: str = ""
    source_sha256: str = ""
    preset_name: str = ""
    build_id: str = ""


def is_metadata(data: dict[str, Any]) -> bool:
    return "artifact" not in data and ("lab_compat" in data or "artifacts" in data)


def read_handoff(path: Path) -> Handoff:
    data, values = read_object(path), {}
    for name, both in _PLACES.items():
        places = both[is_metadata(data)].split()
        found = [
            (place, value) for place in places if (value := _at(data, place)) not in (None, "")
        ]
        if found:
            place, value = found[0]
            values[name] = checked(value, Handoff.__annotations__[name], Path(f"{path}: {place}"))
        elif name not in Handoff._field_defaults:
            raise Invalid(f"{path}: {' or '.join(places)} is missing")
    return Handoff(path, **values)


def _at(data: Any, place: str) -> Any:
    for key in place.split("."):
        if isinstance(data, list) and key == "0":
            data = data[0] if data else None
        else:
            data = data.get(key) if isinstance(data, dict) else None
    return data


def locate(name: str, named_in: Path) -> str:
    """Resolve one of InferEdge's paths from the working folder, or else from the file naming it."""
    beside = named_in.parent / name
    return str(beside) if not Path(name).exists() and beside.exists() else name
