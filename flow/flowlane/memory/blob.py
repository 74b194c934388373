"""A tensor as bytes: a fixed prefix, a JSON description, and the data unless it goes by handle."""

import importlib
import math
import struct
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from flowlane.memory.mapping import Mapping
from flowlane.memory.quantization import Quantization
from flowlane.values.transform import Transform

_MAGIC, _VERSION = b"FLTN", 1
_PREFIX = struct.Struct("<4sHIQ")  # magic, version, and the lengths of description and data


class Handle(Struct):
    """Where a tensor lies in memory that another process can map."""

    name: str | None  # of shared memory; foreign memory goes with a descriptor
    offset: Annotated[int, Meta(ge=0)]
    strides: list[int]

    def open(self, fd: int | None) -> Mapping:
        if self.name is not None:
            return Mapping.open_shared(self.name)
        if fd is None:
            raise ValueError("this tensor is in foreign memory; pass its descriptor as fd=")
        return Mapping(fd, writable=False)


class Description(Struct, omit_defaults=True):
    """Everything about a tensor but its data."""

    dtype: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]{2,20}$")]
    shape: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=32)]
    axes: str | None = None
    transform: Transform | None = None
    quantization: tuple[Any, Any] | None = None
    handle: Handle | None = None


def describe(
    array: NDArray[Any], axes: str | None, transform: Transform | None, steps: Quantization | None
) -> Description:
    if not _is_numeric(array.dtype) or not array.dtype.isnative:
        raise ValueError(
            f"only numbers in this machine's byte order can be sent, not {array.dtype}"
        )
    about = Description(array.dtype.name, list(array.shape), axes, transform)
    if steps is not None:
        about.quantization = np.asarray(steps.scale).tolist(), np.asarray(steps.zero_point).tolist()
    return about


def pack(about: Description, data: bytes) -> bytes:
    description = msgspec.json.encode(about)
    return _PREFIX.pack(_MAGIC, _VERSION, len(description), len(data)) + description + data


def unpack(blob: bytes) -> tuple[Description, np.dtype[Any], Quantization | None, bytes]:
    """Check a blob, and return its parts."""
    if len(blob) < _PREFIX.size or blob[:4] != _MAGIC:
        raise ValueError("these bytes are not a serialized tensor")
    _, version, described, size = _PREFIX.unpack_from(blob)
    if version != _VERSION:
        raise ValueError(f"this Flowlane reads tensors of version {_VERSION}, not {version}")
    start = _PREFIX.size + described
    if len(blob) != start + size:
        raise ValueError(f"the tensor should be {start + size} bytes, but is {len(blob)}")
    try:
        about = msgspec.json.decode(blob[_PREFIX.size : start], type=Description)
        dtype = _dtype(about.dtype)
        np.broadcast_to(np.zeros((), dtype), about.shape)  # even an empty one's sides have a limit
        steps = about.quantization and [np.asarray(part, np.float64) for part in about.quantization]
        for part in steps or ():
            np.broadcast_to(part, about.shape)
    except (msgspec.DecodeError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the tensor's description is damaged: {error}") from None
    if about.handle is None and size != math.prod(about.shape) * dtype.itemsize:
        raise ValueError(f"{size} bytes of data are not a {dtype}{about.shape}")
    return about, dtype, Quantization(*steps) if steps else None, blob[start:]


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.isbuiltin == 2


def _dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        with suppress(ImportError):
            importlib.import_module("ml_dtypes")  # it registers bfloat16 and the like
    if name not in np.sctypeDict or not _is_numeric(np.dtype(name)):
        raise ValueError(f"'{name}' is not a type of number")
    return np.dtype(name)
