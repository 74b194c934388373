"""Memory that other processes can map too: POSIX shared memory, and any mappable descriptor."""

import mmap
import os
import re
import secrets
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

_SHARED = Path("/dev/shm")  # what shm_open opens, on Linux
_NAME = re.compile(r"flowlane-[0-9a-f]{32}")


class Mapping:
    """The base of its arrays, so it, and its `owner`, last as long as any view of them."""

    def __init__(
        self, fd: int, *, writable: bool = True, owner: object = None, name: str | None = None
    ) -> None:
        self.name, self.owner = name, owner
        self.size = os.fstat(fd).st_size or os.lseek(fd, 0, os.SEEK_END)  # a DMA-BUF tells only so
        self._map = mmap.mmap(
            fd, self.size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        )
        self.address: int = np.frombuffer(self._map, np.uint8).ctypes.data
        self.__array_interface__ = {
            "version": 3,
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.address, not writable),
        }

    @classmethod
    def create_shared(cls, size: int) -> "Mapping":
        path = _SHARED / f"flowlane-{secrets.token_hex(16)}"
        fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        try:
            os.posix_fallocate(fd, 0, max(size, 1))  # a full /dev/shm is then an error, not SIGBUS
            mapping = cls(fd, name=path.name)
        except BaseException:
            path.unlink()
            raise
        finally:
            os.close(fd)
        weakref.finalize(mapping, _unlink, path, os.getpid())
        return mapping

    @classmethod
    def open_shared(cls, name: str) -> "Mapping":
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a shared tensor")
        try:
            with (_SHARED / name).open("r+b") as file:
                return cls(file.fileno(), name=name)
        except FileNotFoundError:
            raise ValueError(
                "its shared memory is gone; the sender has to keep the tensor"
            ) from None


def _unlink(path: Path, maker: int) -> None:
    if os.getpid() == maker:  # and not a fork of it
        with suppress(FileNotFoundError):
            path.unlink()


class SharedMemory:
    """Shared memory for pools. A handle to a tensor holds only while its sender keeps it."""

    name = "shared"

    def __init__(self) -> None:
        self.mappings: dict[int, Mapping] = {}

    def allocate(self, size: int) -> int:
        mapping = Mapping.create_shared(size)
        self.mappings[mapping.address] = mapping
        return mapping.address

    def free(self, address: int) -> None:
        del self.mappings[address]

    def collect(self) -> None:
        pass
