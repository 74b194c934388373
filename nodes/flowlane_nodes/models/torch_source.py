"""PyTorch models: an exported program's file, or a function that returns a module."""

import copy
import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flowlane import ModelError
from flowlane.config import ConfigError, find_plugin
from flowlane_nodes.models.onnx_header import Header, TensorSpec
from flowlane_nodes.runtime.libraries import library

_TRIED_BATCH = 2
_MOST_PRELOADED = 2  # a cascade's; a model that is checked and never run must not stay for ever

Loaded = tuple[Any, tuple[Any, ...] | None]
"""An exported program, or a module with its example inputs."""

# Reading a header takes loading the model, which is then kept for whoever runs it first.
_preloaded: dict[tuple[Path, str | None, object], Loaded] = {}


def import_torch() -> Any:
    return library("torch", "pip install torch")


def outputs_by_name(outputs: Any) -> dict[str, Any]:
    """Return a module's result as a dict: by a mapping's keys, or else output0, output1, …"""
    if isinstance(outputs, Mapping):
        return {str(name): value for name, value in outputs.items()}
    values = outputs if isinstance(outputs, tuple | list) else [outputs]
    return {f"output{index}": value for index, value in enumerate(values)}


def take(path: Path, function: str | None, version: object) -> Loaded:
    """Return the model that reading its header left loaded, or else load it."""
    return _preloaded.pop((path, function, version), None) or _load(path, function)


def _load(path: Path, function: str | None) -> Loaded:
    torch = import_torch()
    try:
        if function is None:
            return torch.export.load(path), None
        made = find_plugin("model", f"{path.name}:{function}", path.absolute().parent)()
    except ConfigError as error:
        raise ModelError(str(error)) from error.__cause__
    except Exception as error:
        raise ModelError(f"cannot load '{path}': {type(error).__name__}: {error}") from error
    if isinstance(made, torch.export.ExportedProgram):
        return made, None
    if isinstance(made, tuple) and len(made) > 1 and isinstance(made[0], torch.nn.Module):
        return made[0].eval(), made[1:]
    raise ModelError(
        f"'{function}' must return (module, example input, ...) or an exported program"
    )


@functools.lru_cache(8)
def read_header(path: Path, function: str | None, version: object) -> Header:
    loaded = _load(path, function)
    header = _examine(*loaded)
    _preloaded[path, function, version] = loaded
    for key in list(_preloaded)[:-_MOST_PRELOADED]:
        _preloaded.pop(key, None)
    return header


def _examine(model: Any, example: tuple[Any, ...] | None) -> Header:
    torch = import_torch()
    if example is None:
        signature, nodes = model.graph_signature, {node.name: node for node in model.graph.nodes}
        inputs = {name: nodes[name].meta["val"] for name in signature.user_inputs}
        flat = [nodes[name].meta["val"] for name in signature.user_outputs]
        outputs = outputs_by_name(
            torch.utils._pytree.tree_unflatten(flat, model.call_spec.out_spec)
        )
        return _header(inputs, outputs, is_batched=False)
    inputs = {f"input{index}": tensor for index, tensor in enumerate(example)}
    with torch.inference_mode():
        try:
            model = copy.deepcopy(model)  # a module with state should not remember these calls
            outputs = outputs_by_name(model(*example))
        except Exception as error:
            raise ModelError(f"the module cannot run its own example: {error}") from error
        try:
            doubled = outputs_by_name(model(*(torch.cat([x[:1]] * _TRIED_BATCH) for x in example)))
            is_batched = all(len(value) == _TRIED_BATCH for value in doubled.values())
        except Exception:  # it takes only the batch that it was given
            is_batched = False
    return _header(inputs, outputs, is_batched=is_batched)


def _header(inputs: Mapping[str, Any], outputs: Mapping[str, Any], *, is_batched: bool) -> Header:
    def spec(name: str, tensor: Any) -> TensorSpec:
        try:
            dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        except (AttributeError, TypeError):
            raise ModelError(f"the model's '{name}' is not a tensor of a NumPy type") from None
        shape = [size if isinstance(size, int) else None for size in tensor.shape]
        return TensorSpec(name, dtype, (None, *shape[1:]) if is_batched else tuple(shape))

    specs = [tuple(spec(*item) for item in side.items()) for side in (inputs, outputs)]
    return Header(specs[0], specs[1], {}, Counter(), "torch")
