"""Decoding with NVDEC, into frames that stay on the GPU."""

from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from flowlane import Context, DeviceError, Frame, Tensor
from flowlane.device import CudaDevice, CudaStream, capture_lock
from flowlane_nodes.gpu.planes import Planes
from flowlane_nodes.video.container import Packet
from flowlane_nodes.video.frame import DecodedFrame, Orientation

_LONGEST_TRIAL = 64  # frames
# FFmpeg's default would fail on the context that CuPy has already made active.
_ON_OUR_CONTEXT: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}


class DevicePicture:
    """What the reader needs of an av.VideoFrame, with the pixels as NV12 in a pooled tensor."""

    def __init__(self, picture: av.VideoFrame, pixels: Tensor, orientation: Orientation) -> None:
        self.pixels, self.orientation = pixels, orientation
        self.width, self.height, self.is_corrupt = picture.width, picture.height, picture.is_corrupt
        self.pts, self.dts = picture.pts, picture.dts
        self.time, self.duration = picture.time, picture.duration
        self.time_base: Fraction | None = picture.time_base
        self.colorspace, self.color_range = picture.colorspace, picture.color_range
        self.color_trc = picture.color_trc


class DeviceFrame(Frame):
    """A frame on the GPU, which is downloaded only when its RGB pixels are asked for."""

    def __init__(self, picture: DevicePicture, pixel_aspect: float) -> None:
        self._picture, self._aspect = picture, pixel_aspect
        square_width = max(1, round(picture.width * pixel_aspect))
        self.width, self.height = picture.orientation.size(square_width, picture.height)
        self._on_host: DecodedFrame | None = None

    def planes(self) -> Planes:
        p = self._picture
        is_full = p.color_range == ColorRange.JPEG
        return Planes("nv12", p.pixels, p.width, p.height, p.colorspace, is_full, p.orientation)

    def rgb(self) -> NDArray[np.uint8]:
        if self._on_host is None:
            copy = av.VideoFrame.from_ndarray(self._picture.pixels.numpy(), "nv12")
            copy.colorspace, copy.color_range = self._picture.colorspace, self._picture.color_range
            self._on_host = DecodedFrame(copy, self._aspect, self._picture.orientation)
        return self._on_host.rgb()


class HardwareDecoder:
    """Decodes a track with NVDEC, or falls back to software.

    Software decodes beside it until it has given a usable frame, so falling back loses none. That
    also tells the orientation, which only the container's own decoder knows.
    """

    def __init__(self, track: av.VideoStream, index: int, ctx: Context) -> None:
        self._track, self._ctx = track, ctx
        self._orientation: Orientation | None = None  # None during the trial
        self._from_software: list[av.VideoFrame] = []
        self._from_hardware: list[av.VideoFrame] = []
        self._codec: Any = None
        self._stream: CudaStream | None = None
        try:
            self._device = CudaDevice(index)
            self._stream = self._device.open_stream()  # which makes its context active
            settings = HWAccel("cuda", str(index), False, _ON_OUR_CONTEXT, is_hw_owned=True)
            name = track.codec_context.codec.canonical_name
            with capture_lock.exclusive():
                self._codec = av.CodecContext.create(name, "r", settings)
            self._codec.extradata, self._codec.thread_count = track.codec_context.extradata, 1
        except (
            DeviceError,
            av.FFmpegError,
            NotImplementedError,
            RuntimeError,
            ValueError,
        ) as error:
            self._fall_back(str(error))

    def decode(self, packet: Packet) -> list[Any]:
        if self._codec is None:
            return self._track.decode(packet)
        if self._orientation is None:
            return self._decode_both(packet)
        try:
            with capture_lock.shared():
                return [self._copy_to_pool(picture) for picture in self._codec.decode(packet)]
        except (av.ExternalError, av.MemoryError) as error:  # which are no damage in the file
            raise DeviceError(f"NVDEC has failed: {error.strerror}") from None

    def _decode_both(self, packet: Packet) -> list[Any]:
        self._from_software += self._track.decode(packet)
        try:
            with capture_lock.shared():
                self._from_hardware += self._codec.decode(packet)
        except av.FFmpegError as error:
            return self._fall_back(f"NVDEC cannot decode this stream: {error.strerror}")
        if not (self._from_software and self._from_hardware):
            is_over = not packet.size or len(self._from_software) > _LONGEST_TRIAL
            return self._fall_back("NVDEC gave no frame") if is_over else []
        if problem := _unusable(self._from_hardware[0]):
            return self._fall_back(problem)
        self._orientation = Orientation.of(self._from_software[0])
        with capture_lock.shared():
            kept = [self._copy_to_pool(picture) for picture in self._from_hardware]
        self._from_software, self._from_hardware = [], []
        return kept

    def _copy_to_pool(self, picture: av.VideoFrame) -> Any:
        """Copy a picture to our pool, since FFmpeg's has few frames and frees them at any time."""
        assert self._stream is not None
        assert self._orientation is not None
        if problem := _unusable(picture):
            raise DeviceError(f"the stream has changed, and now {problem}")
        width, height = picture.width, picture.height
        pixels = self._ctx.empty((height * 3 // 2, width), np.uint8, self._device.memory)
        self._stream.wait_for_default_stream()
        with self._stream.working():
            for plane, top, rows in zip(
                picture.planes, (0, height), (height, height // 2), strict=True
            ):
                target = pixels.address + top * width
                self._stream.copy_rows(target, plane.buffer_ptr, plane.line_size, width, rows)
        return DevicePicture(picture, pixels, self._orientation)

    def _fall_back(self, reason: str) -> list[Any]:
        self._ctx.event("device_fallback", "warning", work="decoding", reason=reason)
        pictures, self._from_software = self._from_software, []
        self.close()
        return pictures

    def close(self) -> None:
        if self._stream is not None:
            with capture_lock.exclusive():
                self._codec, self._from_hardware = None, []
                self._stream.close()
            self._stream = None


def _unusable(picture: av.VideoFrame) -> str | None:
    if picture.format.name != "cuda":
        return "NVDEC does not take this stream"
    if picture.sw_format is None or picture.sw_format.name != "nv12":
        return "its pixels are not 8-bit 4:2:0"
    return "its size is odd" if picture.width % 2 or picture.height % 2 else None
