"""Getting a model's files, from disk or from Hugging Face, and making sure what they are."""

import functools
import hashlib
import re
import shlex
from pathlib import Path

from flowlane import DeviceError, ModelError, ProviderError
from flowlane_nodes.models import artifact, torch_source
from flowlane_nodes.models.onnx_header import Header, read_header
from flowlane_nodes.models.tensorrt_engine import read_engine_header

_COMPILED = {".engine": "tensorrt", ".plan": "tensorrt", ".trt": "tensorrt", ".blob": "openvino"}
_HUB = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file>.+)")


def fetch(source: str, sha256: str | None = None) -> Path:
    """Return the local file for a path or an `hf://org/repo[@revision]/file`."""
    path = _download(source) if "://" in source else Path(source).expanduser()
    if not path.is_file():
        raise ModelError(f"'{source}' {'is a folder' if path.is_dir() else 'does not exist'}")
    if sha256 is not None and (found := digest(path)) != sha256.lower():
        raise ModelError(
            f"'{path.resolve()}' has the SHA-256 {found}, but its card expects {sha256};"
            " delete it and fetch it again, or correct the card"
        )
    return path


@functools.cache
def _download(source: str) -> Path:
    match = _HUB.fullmatch(source)
    if match is None:
        raise ModelError(f"'{source}' is not a path or of the form hf://org/repo/file")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if re.fullmatch("[0-9a-f]{40}", match["revision"] or ""):  # it cannot have changed
        kept = try_to_load_from_cache(match["repo"], match["file"], revision=match["revision"])
        if isinstance(kept, str):
            return Path(kept)
    try:
        return Path(hf_hub_download(match["repo"], match["file"], revision=match["revision"]))
    except Exception as error:  # the hub's errors, and those of whichever HTTP client it uses
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"cannot download '{source}': {reason}") from None


def digest(path: Path) -> str:
    return _digest(path.absolute(), _version(path))


def header_of(path: Path, function: str | None = None) -> Header:
    if path.suffix.lower() in (".pt", ".pth"):
        raise ModelError(
            f"'{path}' is a PyTorch checkpoint, and Flowlane runs ONNX. For an Ultralytics model:\n"
            f"  yolo export model={shlex.quote(str(path))} format=onnx\n"
            "For another, use torch.onnx.export, or torch.export for the torch provider."
        )
    fetch(str(path))
    if not path.stat().st_size:
        raise ModelError(f"'{path}' is empty")
    try:
        if function is not None or path.suffix.lower() == ".pt2":
            return torch_source.read_header(path.absolute(), function, _version(path))
        return _header(path, _version(path))
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from None


def torch_model(path: Path, function: str | None) -> torch_source.Loaded:
    return torch_source.take(path.absolute(), function, _version(fetch(str(path))))


def _version(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


@functools.lru_cache(64)
def _digest(path: Path, version: object) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from None


@functools.lru_cache(64)
def _header(path: Path, version: object) -> Header:
    kind = _COMPILED.get(path.suffix.lower())
    if kind is None:
        return read_header(path)
    metadata, content = artifact.unpack(path)
    if (stored := artifact.stored_header(kind, metadata)) is not None:
        return stored
    if kind != "tensorrt":
        raise ModelError(f"'{path}' was not written by flowlane compile")
    try:
        return read_engine_header(content, metadata)
    except (ProviderError, DeviceError) as error:
        raise ModelError(f"cannot read '{path}': {error}") from None
