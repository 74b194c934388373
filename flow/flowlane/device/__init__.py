"""The one door to CUDA."""

from flowlane.device.cuda import CudaDevice, CudaStream, DeviceError
from flowlane.device.lock import capture_lock

__all__ = ["CudaDevice", "CudaStream", "DeviceError", "capture_lock"]
