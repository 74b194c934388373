"""Importing ONNX Runtime, and making sessions that stay inside the thread budget."""

import functools
import mmap
import os
from importlib import metadata
from typing import Any

from flowlane import ModelError, ProviderError
from flowlane_nodes.models.model import Model

_WHEELS = ("onnxruntime", "onnxruntime-gpu")
_FATAL_ONLY = 4  # its errors reach us as exceptions, and would otherwise be printed as well
_BAD_MODEL = ("InvalidProtobuf", "InvalidGraph", "NoSuchFile")

INSTALL_CUDA = (
    "pip uninstall -y onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]' cupy-cuda13x"
)


def installed_wheels() -> list[str]:
    return [name for name in _WHEELS if any(True for _ in metadata.distributions(name=name))]


@functools.cache
def onnxruntime() -> Any:
    if len(installed_wheels()) > 1:
        raise ProviderError(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. Run:"
            " pip uninstall -y onnxruntime onnxruntime-gpu, then install the one that you want"
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import
    try:
        import onnxruntime as module
    except ImportError as error:
        raise ProviderError(
            f"ONNX Runtime cannot be imported ({error}). Run: pip install onnxruntime"
            " (or, for an NVIDIA GPU, pip install 'onnxruntime-gpu[cuda,cudnn]' cupy-cuda13x)"
        ) from None
    return module


def create_session(model: Model, provider: str, settings: dict[str, str], threads: int) -> Any:
    """A session that is really on `provider`. ONNX Runtime would fall back without a word."""
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if model.weights is not None:  # it refuses external data outside the model's own folder
        with model.weights.open("rb") as file:
            weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        options.add_external_initializers_from_files_in_memory(
            [model.weights.name], [weights], [len(weights)]
        )
    try:
        session = runtime.InferenceSession(
            str(model.path), options, providers=[(provider, settings)], enable_fallback=False
        )
    except Exception as error:
        if type(error).__name__ in _BAD_MODEL:
            raise ModelError(f"ONNX Runtime cannot load {model.name}: {error}") from None
        raise
    if session.get_providers()[0] != provider:
        raise ProviderError(f"ONNX Runtime could not load {provider}, or the libraries it needs")
    return session
