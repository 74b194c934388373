"""Preprocessing on a GPU, where only a frame's 8-bit planes cross the bus."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from flowlane import DeviceError, Frame, Tensor
from flowlane.device import CudaDevice
from flowlane_nodes.gpu.planes import Planes, planes_of
from flowlane_nodes.gpu.transfer import Transfers
from flowlane_nodes.models.recipe import Recipe
from flowlane_nodes.runtime.session import Host

_SOURCE = Path(__file__).with_name("preprocess.cu")
_GREY = 200
_FROM_RGB = {"rgb": np.eye(3), "bgr": np.eye(3)[::-1], "gray": np.array([[0.299, 0.587, 0.114]])}


def _bytes(empty: Callable[..., Tensor], size: int) -> Tensor:
    """Allocate bytes from blocks of a few sizes, so that pictures of any size can reuse them."""
    return empty((1 << (size - 1).bit_length(),), np.uint8)[:size]


class DevicePreprocessor:
    """Turns frames into a model's input with one kernel, on a stream of its own."""

    def __init__(self, index: int, recipe: Recipe, host: Host) -> None:
        self._recipe, device = recipe, CudaDevice(index)
        self._kernel = device.kernel(_SOURCE.read_text(), "preprocess")
        self._stream = device.open_stream()
        self._transfers = Transfers(device, self._stream, host)
        self._constants: dict[object, Tensor] = {}
        try:
            self._self_test()
        except BaseException:
            self.close()
            raise

    def _self_test(self) -> None:
        """Check the kernel on a grey frame of the input's own shape, which leaves no padding."""
        recipe = self._recipe
        made = self(Frame(np.full((*recipe.size[::-1], 3), _GREY, np.uint8))).to_host().numpy()[0]
        pixels = made.transpose(1, 2, 0) if recipe.axes == "nchw" else made
        gains, biases = (values[: pixels.shape[2]] for values in recipe.normalisation())
        if not np.allclose(pixels, _GREY * gains + biases, 0.01, 0.01):
            raise DeviceError("the preprocessing kernel gave a wrong result")

    def __call__(self, frame: Frame) -> Tensor:
        recipe, planes, transfers = self._recipe, planes_of(frame), self._transfers
        transform, scaled = recipe.placement((frame.width, frame.height))
        key = planes.format == "rgb24", planes.colorspace, planes.is_full_range
        if key not in self._constants:
            self._constants[key] = transfers.to_device(self._channel_recipe(planes))
        staged = self._staged(planes)
        pixels = staged if staged.device is not None else _bytes(transfers.empty, staged.nbytes)
        tensor = transfers.empty(recipe.shape, recipe.dtype)
        tensor.transform, tensor.axes = transform, recipe.axes

        (offsets, strides), area = planes.layout(), recipe.size[0] * recipe.size[1]
        channels = len(_FROM_RGB[recipe.color])
        addresses = *(pixels.address + offset for offset in offsets), tensor.address
        source = *strides, planes.width, planes.height, *planes.orientation
        place = *transform.offset, *scaled, *recipe.size
        steps = (area, 1) if recipe.axes == "nchw" else (1, channels)
        numbers = *source, *place, channels, *steps, tensor.dtype.itemsize
        arguments = *map(np.uint64, addresses), *map(np.int32, numbers)
        with self._stream.working():
            if pixels is not staged:
                transfers.send(staged, pixels.address)
            constants = np.uint64(self._constants[key].address)
            self._stream.launch(self._kernel, area, *arguments, constants)
        return tensor

    def _staged(self, planes: Planes) -> Tensor:
        if isinstance(planes.pixels, Tensor):
            return self._transfers.staged(planes.pixels)
        size, at = sum(plane.size for plane in planes.pixels), 0
        packed = _bytes(self._transfers.pinned, size)
        for plane in planes.pixels:
            packed.numpy()[at : at + plane.size].reshape(plane.shape)[...] = plane
            at += plane.size
        return packed

    def _channel_recipe(self, planes: Planes) -> np.ndarray:
        weights = _FROM_RGB[self._recipe.color] @ planes.to_rgb()
        gains, biases = (values[: len(weights)] for values in self._recipe.normalisation())
        pads = np.full(len(weights), self._recipe.pad)
        return np.column_stack([weights, pads, gains, biases]).astype(np.float32)

    def close(self) -> None:
        self._constants.clear()
        self._stream.close()
