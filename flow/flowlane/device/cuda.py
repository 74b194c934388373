"""Every CUDA call that Flowlane makes.

It uses CuPy's runtime bindings and not its objects: those free themselves whenever they are
collected, which may be in the middle of another thread's capture.
"""

from collections import deque
from typing import Any

from flowlane.device.lock import capture_lock
from flowlane.errors import FlowlaneError, describe

_PORTABLE = 1  # cudaHostAllocPortable: pinned for every device

_unwanted_pinned: deque[int] = deque()


class DeviceError(FlowlaneError):
    """There is no usable CUDA device."""


def _runtime() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(f"CuPy cannot be imported ({error}); pip install cupy-cuda13x") from None
    return cupy.cuda.runtime


class PinnedMemory:
    """Page-locked host memory, for pools."""

    name = "pinned"

    def __init__(self, runtime: Any, device: int) -> None:
        self._runtime, self._device = runtime, device

    def allocate(self, size: int) -> int:
        with capture_lock.shared():
            self._runtime.setDevice(self._device)  # or this thread starts a context on GPU 0
            return int(self._runtime.hostAlloc(size, _PORTABLE))

    def free(self, address: int) -> None:
        _unwanted_pinned.append(address)

    def collect(self) -> None:
        with capture_lock.exclusive():
            self._runtime.setDevice(self._device)
            while _unwanted_pinned:
                self._runtime.freeHost(_unwanted_pinned.pop())


class CudaDevice:
    """One GPU, made current on the calling thread."""

    def __init__(self, index: int = 0) -> None:
        self._runtime = _runtime()
        self.index = index
        with capture_lock.shared():
            try:
                count = self._runtime.getDeviceCount()
            except RuntimeError as error:
                raise DeviceError(f"no CUDA device can be used ({describe(error)})") from None
            if not 0 <= index < count:
                raise DeviceError(f"there is no CUDA device {index}; this machine has {count}")
            self._runtime.setDevice(index)
            self.name: str = self._runtime.getDeviceProperties(index)["name"].decode()
        self.pinned = PinnedMemory(self._runtime, index)

    def allocate(self, size: int) -> int:
        """The address of new device memory, aligned to 256 bytes."""
        with capture_lock.shared():
            return int(self._runtime.malloc(max(size, 1)))

    def free(self, address: int) -> None:
        with capture_lock.exclusive():
            self._runtime.free(address)

    def open_stream(self) -> "CudaStream":
        with capture_lock.shared():
            return CudaStream(self._runtime)


class CudaStream:
    """A non-blocking stream. Hold `capture_lock.shared()` from a first copy until `wait()`."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self.handle: int = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        # Waiting on a blocking event sleeps, where waiting on the stream would spin.
        flags = runtime.eventBlockingSync | runtime.eventDisableTiming
        self._finished = runtime.eventCreateWithFlags(flags)

    def upload(self, device_address: int, host_address: int, size: int) -> None:
        """Queue a copy from pinned memory, which must stay untouched until `wait()` returns."""
        kind = self._runtime.memcpyHostToDevice
        self._runtime.memcpyAsync(device_address, host_address, size, kind, self.handle)

    def download(self, host_address: int, device_address: int, size: int) -> None:
        """Queue a copy to pinned memory, which is not ready until `wait()` returns."""
        kind = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(host_address, device_address, size, kind, self.handle)

    def wait(self) -> None:
        """Sleep until all that was queued has finished, and raise if any of it failed."""
        self._runtime.eventRecord(self._finished, self.handle)
        self._runtime.eventSynchronize(self._finished)

    def close(self) -> None:
        with capture_lock.exclusive():
            self._runtime.eventDestroy(self._finished)
            self._runtime.streamDestroy(self.handle)
