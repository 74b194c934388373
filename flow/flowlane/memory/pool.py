"""Pools of reusable buffers. They never block, and never reuse what somebody still holds."""

import ctypes
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import DTypeLike

from flowlane.memory.mapping import SharedMemory
from flowlane.memory.tensor import Tensor, at_address

_ALIGNMENT = 64
TRIM_EVERY = 5.0  # seconds between calls of `trim_heap`, at least
_SIZES_KEPT = 32  # so that ever-changing shapes cannot grow a pool without end


class PoolSummary(Struct, frozen=True):
    """One pool's counts and sizes so far."""

    memory: str
    requests: int
    allocations: int
    misses: int
    peak_bytes: int
    used_bytes: int
    unplanned_accesses: int


class Memory(Protocol):
    """A kind of memory that a pool can draw on. A GPU's also has `device`, its number."""

    name: str

    def allocate(self, size: int) -> int:
        """Return the address of `size` new bytes."""

    def free(self, address: int) -> None:
        """Give a block back. It may be called by the garbage collector, so it must not block."""

    def collect(self) -> None:
        """Finish whatever `free` put off."""


class Heap:
    """The process's ordinary memory."""

    name = "heap"

    def __init__(self) -> None:
        self._blocks: dict[int, object] = {}

    def allocate(self, size: int) -> int:
        block = np.empty(size + _ALIGNMENT, np.uint8)
        address: int = block.ctypes.data + -block.ctypes.data % _ALIGNMENT
        self._blocks[address] = block
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def collect(self) -> None:
        pass


def trim_heap() -> None:
    """Have glibc return free memory to the system; it keeps much of what threads have used."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _Shelf:
    """The blocks of one size."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.idle: deque[int] = deque()
        self.blocks = 0
        self.closed = False

    def give_back(self, address: int) -> None:
        self.idle.append(address)
        if self.closed:
            self.close()

    def close(self) -> None:
        self.closed = True
        while True:
            try:
                address = self.idle.pop()
            except IndexError:
                return
            self.memory.free(address)


class _Lease:
    """Held by the base of an array and all its views; NumPy drops it after the last of them."""

    __slots__ = ("_address", "_shelf")

    def __init__(self, shelf: _Shelf, address: int) -> None:
        self._shelf, self._address = shelf, address

    def __del__(self) -> None:
        self._shelf.give_back(self._address)


class Pool:
    """Grows to `capacity()` blocks of each size. A request beyond that is a counted miss."""

    def __init__(self, memory: Memory | None, capacity: Callable[[], int]) -> None:
        self._memory = memory or Heap()
        self._device: int | None = getattr(memory, "device", None)
        self._capacity = capacity
        self._shelves: dict[int, _Shelf] = {}
        self._lock = threading.Lock()
        self._requests = self._allocations = self._misses = self._bytes = self._unplanned = 0

    def empty(
        self, shape: Sequence[int], dtype: DTypeLike, *, cpu_access: bool | None = None
    ) -> Tensor:
        dtype = np.dtype(dtype)
        shape = tuple(map(int, shape))
        if dtype.hasobject or min(shape, default=0) < 0:
            raise ValueError(f"cannot pool a tensor of {dtype}{list(shape)}")
        shelf, address = self._take(max(1, math.prod(shape) * dtype.itemsize))
        tensor = Tensor(at_address(address, shape, dtype, _Lease(shelf, address)))
        tensor.memory, tensor.device = self._memory.name, self._device
        tensor.cpu_access = self._device is None if cpu_access is None else cpu_access
        tensor._count_access = self._count_access
        if isinstance(self._memory, SharedMemory):
            tensor._mapping = self._memory.mappings[address]
        return tensor

    def _count_access(self) -> None:
        with self._lock:
            self._unplanned += 1

    def _take(self, size: int) -> tuple[_Shelf, int]:
        with self._lock:
            self._requests += 1
            shelf = self._shelves.pop(size, None) or _Shelf(self._memory)
            self._shelves[size] = shelf  # the dict is now in order of last use
            if len(self._shelves) > _SIZES_KEPT:
                self._shelves.pop(next(iter(self._shelves))).close()
            capacity = self._capacity()
            while len(shelf.idle) > capacity:  # what misses added is not kept for ever
                self._memory.free(shelf.idle.popleft())
                shelf.blocks -= 1
            if shelf.idle:
                return shelf, shelf.idle.pop()  # the last returned is likeliest to be in cache
            self._misses += shelf.blocks >= capacity
            self._allocations += 1
            shelf.blocks += 1
            self._bytes = max(self._bytes, sum(n * s.blocks for n, s in self._shelves.items()))
        return shelf, self._memory.allocate(size)

    def close(self) -> None:
        """Free the idle blocks now, and the others as they are let go. It can be used again."""
        with self._lock:
            for shelf in self._shelves.values():
                shelf.close()
            self._shelves.clear()
        self._memory.collect()

    def summary(self) -> PoolSummary:
        shelves = self._shelves.copy().items()
        used = sum(size * (shelf.blocks - len(shelf.idle)) for size, shelf in shelves)
        counts = self._requests, self._allocations, self._misses, self._bytes, used
        return PoolSummary(self._memory.name, *counts, self._unplanned)
