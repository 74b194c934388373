"""A tensor as bytes: a fixed prefix, a JSON description, and the data unless it goes by handle."""

import importlib
import math
import struct
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from flowlane.memory.mapping import Mapping
from flowlane.memory.quantization import Quantization
from flowlane.memory.tensor import Tensor
from flowlane.values.transform import Transform

_MAGIC, _VERSION = b"FLTN", 1
_PREFIX = struct.Struct("<4sHIQ")  # magic, version, and the lengths of description and data


class _Handle(Struct):
    name: str | None  # of shared memory; foreign memory goes with a descriptor
    offset: Annotated[int, Meta(ge=0)]
    strides: list[int]


class _Description(Struct, omit_defaults=True):
    dtype: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]{2,20}$")]
    shape: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=32)]
    axes: str | None = None
    transform: Transform | None = None
    quantization: tuple[Any, Any] | None = None
    handle: _Handle | None = None


def serialize(tensor: Tensor, by_handle: bool) -> bytes:
    if not _is_numeric(tensor.dtype) or not tensor.dtype.isnative:
        raise ValueError(
            f"only numbers in this machine's byte order can be sent, not {tensor.dtype}"
        )
    about = _Description(tensor.dtype.name, list(tensor.shape), tensor.axes, tensor.transform)
    if (steps := tensor.quantization) is not None:
        about.quantization = np.asarray(steps.scale).tolist(), np.asarray(steps.zero_point).tolist()
    if by_handle and (mapping := tensor._mapping) is not None:
        about.handle = _Handle(mapping.name, tensor.address - mapping.address, list(tensor.strides))
    elif by_handle:
        raise ValueError(
            f"only shared and foreign memory has a handle, and this is {tensor.memory}"
        )
    description = msgspec.json.encode(about)
    data = b"" if by_handle else tensor.numpy().tobytes()
    return _PREFIX.pack(_MAGIC, _VERSION, len(description), len(data)) + description + data


def deserialize(blob: bytes, fd: int | None) -> Tensor:
    if len(blob) < _PREFIX.size or blob[:4] != _MAGIC:
        raise ValueError("these bytes are not a serialized tensor")
    _, version, described, size = _PREFIX.unpack_from(blob)
    if version != _VERSION:
        raise ValueError(f"this Flowlane reads tensors of version {_VERSION}, not {version}")
    start = _PREFIX.size + described
    if len(blob) != start + size:
        raise ValueError(f"the tensor should be {start + size} bytes, but is {len(blob)}")
    try:
        about = msgspec.json.decode(blob[_PREFIX.size : start], type=_Description)
        dtype = _dtype(about.dtype)
        np.broadcast_to(np.zeros((), dtype), about.shape)  # even an empty one's sides have a limit
        steps = about.quantization and [np.asarray(part, np.float64) for part in about.quantization]
        for part in steps or ():
            np.broadcast_to(part, about.shape)
    except (msgspec.DecodeError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the tensor's description is damaged: {error}") from None
    if about.handle is not None:
        tensor = _by_handle(about, about.handle, dtype, fd)
    elif size == math.prod(about.shape) * dtype.itemsize:
        tensor = Tensor(np.frombuffer(bytearray(blob[start:]), dtype).reshape(about.shape))
    else:
        raise ValueError(f"{size} bytes of data are not a {dtype}{about.shape}")
    tensor.axes, tensor.transform = about.axes, about.transform
    tensor.quantization = Quantization(*steps) if steps else None
    return tensor


def _by_handle(about: _Description, handle: _Handle, dtype: Any, fd: int | None) -> Tensor:
    if handle.name is not None:
        mapping = Mapping.open_shared(handle.name)
    elif fd is not None:
        mapping = Mapping(fd, writable=False)
    else:
        raise ValueError("this tensor is in foreign memory; pass its descriptor as fd=")
    return Tensor._mapped(mapping, about.shape, dtype, handle.offset, handle.strides)


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.isbuiltin == 2


def _dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        with suppress(ImportError):
            importlib.import_module("ml_dtypes")  # it registers bfloat16 and the like
    if name not in np.sctypeDict or not _is_numeric(np.dtype(name)):
        raise ValueError(f"'{name}' is not a type of number")
    return np.dtype(name)
