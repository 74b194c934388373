"""The `preprocess` node."""

from dataclasses import dataclass
from itertools import groupby
from math import prod
from operator import attrgetter
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

import flowlane
from flowlane import Context, Frame, Location, Tensor, Transform
from flowlane_nodes.gpu.options import Index
from flowlane_nodes.gpu.preprocess import DevicePreprocessor
from flowlane_nodes.models import recipe as settings
from flowlane_nodes.models.card import Input
from flowlane_nodes.models.model import load_model
from flowlane_nodes.models.recipe import Recipe, make_recipe
from flowlane_nodes.runtime.blocks import empty_block, frames_in_a_block
from flowlane_nodes.runtime.sharing import shared

_THREADS_PER_LANE = 4  # scaling costs about a quarter of a small detector, or less


@dataclass
class _GpuFallback:
    """Whether a lane has fallen back to the CPU, so that the others do not try the GPU again."""

    has_happened: bool = False


def _recipe(model: str | None = None, device: object = None, **options: Any) -> Recipe:
    given = Input(**options).given()
    return make_recipe({}, given, None) if model is None else load_model(model).recipe(given)


@flowlane.node(vectorized=True, check=_recipe)
class Preprocess:
    """Scale a frame into a model's input tensor. Options override the model's own recipe."""

    def __init__(
        self,
        ctx: Context,
        *,
        model: Location | None = None,
        size: settings.Size | None = None,
        resize: settings.Resize | None = None,
        align: settings.Align | None = None,
        pad: settings.Pad | None = None,
        crop_fraction: settings.Fraction | None = None,
        color: settings.Color | None = None,
        divide: settings.Positive | None = None,
        mean: settings.Mean | None = None,
        std: settings.Std | None = None,
        axes: settings.Axes | None = None,
        dtype: settings.DType | None = None,
        device: Index | Literal["auto", "cpu"] = "auto",
    ) -> None:
        given = Input(
            size, resize, align, pad, crop_fraction, color, divide, mean, std, axes, dtype
        )
        self._recipe = recipe = _recipe(model, **given.given())
        self._ctx = ctx
        self._device = device
        self._most_rows = frames_in_a_block(prod(recipe.shape) * np.dtype(recipe.dtype).itemsize)
        self._on_gpu: DevicePreprocessor | None = None
        channels = 1 if recipe.color == "gray" else 3
        gains, biases = (values[:channels, None, None] for values in recipe.normalisation())
        self._gains = gains if (gains != 1).any() else None
        self._biases = biases if biases.any() else None
        levels = np.arange(256, dtype="f4") * gains[:, 0] + biases[:, 0]
        self._levels = levels.astype(recipe.dtype)  # what each channel makes of each pixel value

    def __enter__(self) -> Self:
        ctx = self._ctx
        index = ctx.asked("gpu") if self._device == "auto" else self._device
        fallback = shared(ctx, _GpuFallback)
        if isinstance(index, int) and not fallback.has_happened:
            try:
                self._on_gpu = DevicePreprocessor(index, self._recipe, ctx)
            except Exception as error:  # NVRTC's and CuPy's errors share no narrower base
                if self._device != "auto":
                    raise
                fallback.has_happened = True
                ctx.event("device_fallback", "warning", work="preprocessing", reason=str(error))
        if self._on_gpu is None:
            from flowlane_nodes.video.frame import Scaler  # only here, as a GPU needs no PyAV

            self._scaler = Scaler()
        # On a GPU, one lane packs and uploads planes while the other's kernel runs.
        ctx.prefer_lanes(max(ctx.threads // _THREADS_PER_LANE, 2 if self._on_gpu else 1))
        return self

    def __exit__(self, *exception: object) -> None:
        if self._on_gpu is not None:
            self._on_gpu.close()

    def __call__(self, frames: list[Frame | NDArray[np.uint8]]) -> list[Tensor]:
        pictures, recipe = list(map(Frame.of, frames)), self._recipe
        if self._on_gpu is not None:
            return list(map(self._on_gpu, pictures))
        tensors: list[Tensor] = []
        for frame_size, alike in groupby(pictures, attrgetter("width", "height")):
            transform, size = recipe.placement(frame_size)
            for pixels in self._scaler.stacks(alike, *size, recipe.color):
                for start in range(0, len(pixels), self._most_rows):
                    tensors += self._tensors(pixels[start : start + self._most_rows], transform)
        return tensors

    def _tensors(self, pixels: NDArray[np.uint8], transform: Transform) -> list[Tensor]:
        """Normalise and pad scaled pictures, given as [frames, channels, height, width]."""
        recipe, (count, _, height, width) = self._recipe, pixels.shape
        block = empty_block(self._ctx, count, recipe.shape, recipe.dtype)
        block.transform, block.axes = transform, recipe.axes
        images = block.numpy()[:count]
        images = images if recipe.axes == "nchw" else images.transpose(0, 3, 1, 2)

        columns, from_columns = _overlap(int(transform.offset[0]), width, recipe.size[0])
        rows, from_rows = _overlap(int(transform.offset[1]), height, recipe.size[1])
        self._normalise(pixels[:, :, from_rows, from_columns], images[:, :, rows, columns])
        padding = self._levels[:, recipe.pad, None, None]
        for border in (
            images[:, :, : rows.start],
            images[:, :, rows.stop :],
            images[:, :, rows, : columns.start],
            images[:, :, rows, columns.stop :],
        ):
            if border.size:
                border[...] = padding
        return [block[row : row + 1] for row in range(count)]

    def _normalise(self, pixels: NDArray[np.uint8], out: NDArray[Any]) -> None:
        if out.dtype == np.float16:  # NumPy's half-precision arithmetic is slower than a look-up
            for channel, levels in enumerate(self._levels):
                np.take(levels, pixels[:, channel], out=out[:, channel], mode="clip")
            return
        np.copyto(out, pixels)  # first, since arithmetic that converts as it goes is slower
        if self._gains is not None:
            out *= self._gains
        if self._biases is not None:
            out += self._biases


def _overlap(offset: int, scaled: int, room: int) -> tuple[slice, slice]:
    """Return, along one axis, the part of the input that the picture covers, and its own part."""
    start, stop = max(offset, 0), min(offset + scaled, room)
    return slice(start, stop), slice(start - offset, stop - offset)
