"""Compiled models, which carry their own card.

An ONNX file holds it in its metadata. Any other is a 4-byte little-endian length, that much JSON,
and then the provider's own bytes, which is also how Ultralytics writes its engines.
"""

import hashlib
import json
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from flowlane import ModelError
from flowlane_nodes.models.onnx_header import Header, TensorSpec, metadata_entry

SUFFIXES = {"onnx": ".onnx", "tensorrt": ".engine", "openvino": ".blob"}
KEY = "flowlane"

_VERSION = 1
_LENGTH = struct.Struct("<I")


def pack(
    kind: str, content: bytes, source: Header, card: Mapping[str, Any], built_for: Mapping[str, str]
) -> bytes:
    about = {"version": _VERSION, "card": card, "built_for": built_for}
    if kind == "onnx":
        return content + metadata_entry(KEY, json.dumps(about))
    about |= {
        "inputs": [{**asdict(spec), "dtype": spec.dtype.name} for spec in source.inputs],
        "outputs": [{**asdict(spec), "dtype": spec.dtype.name} for spec in source.outputs],
        "operators": dict(source.operators),
        "sha256": hashlib.sha256(content).hexdigest(),
    }
    prefix = json.dumps({**source.metadata, KEY: json.dumps(about)}).encode()
    return _LENGTH.pack(len(prefix)) + prefix + content


def unpack(path: Path) -> tuple[dict[str, str], bytes]:
    """Return the metadata, if the length fits and the JSON parses, and the provider's bytes."""
    whole = path.read_bytes()
    end = _LENGTH.size + int.from_bytes(whole[: _LENGTH.size], "little")
    try:
        stated = json.loads(whole[_LENGTH.size : end]) if end <= len(whole) else None
    except ValueError:
        stated = None
    if not isinstance(stated, dict):
        if whole[_LENGTH.size :].startswith(b'{"'):
            raise ModelError(f"'{path}' is cut off or damaged; compile it again")
        return {}, whole
    metadata, content = {key: str(value) for key, value in stated.items()}, whole[end:]
    if description(metadata).get("sha256") not in (None, hashlib.sha256(content).hexdigest()):
        raise ModelError(f"'{path}' is cut off or damaged; compile it again")
    return metadata, content


def description(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return what `pack` stored in the metadata, or an empty dict."""
    try:
        found = dict(json.loads(metadata.get(KEY, "{}")))
    except (ValueError, TypeError):
        raise ModelError("the description in this compiled model is damaged") from None
    if found and found.get("version") != _VERSION:
        raise ModelError(f"this Flowlane reads compiled models of version {_VERSION} only")
    return found


def stored_header(kind: str, metadata: Mapping[str, str]) -> Header | None:
    if not (stored := description(metadata)):
        return None

    def spec(name: str, dtype: str, shape: Any, dims: Any) -> TensorSpec:
        return TensorSpec(name, np.dtype(dtype), shape and tuple(shape), tuple(dims))

    inputs, outputs = (tuple(spec(**s) for s in stored[side]) for side in ("inputs", "outputs"))
    return Header(inputs, outputs, metadata, Counter(stored["operators"]), kind)


def mismatch(metadata: Mapping[str, str], here: Mapping[str, str]) -> str | None:
    """Return how this machine differs from the one that it was built for, or None."""
    built = description(metadata).get("built_for", {})
    changed = [
        f"{key} {built[key]}, and this is {here[key]}"
        for key in here
        if built.get(key, here[key]) != here[key]
    ]
    return f"it was built for {'; for '.join(changed)}" if changed else None
