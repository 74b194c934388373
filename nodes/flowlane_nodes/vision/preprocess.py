"""The `preprocess` node."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

import flowlane
from flowlane import Context, Frame, Location, Tensor
from flowlane_nodes.gpu.options import Index
from flowlane_nodes.gpu.preprocess import DevicePreprocessor
from flowlane_nodes.models import recipe as settings
from flowlane_nodes.models.card import Input
from flowlane_nodes.models.model import load_model
from flowlane_nodes.models.recipe import Recipe, make_recipe
from flowlane_nodes.runtime.sharing import shared

_THREADS_PER_LANE = 4  # scaling costs about a quarter of a small detector, or less


@dataclass
class _GpuFallback:
    """Whether a lane has fallen back to the CPU, so that the others do not try the GPU again."""

    has_happened: bool = False


def _recipe(model: str | None = None, device: object = None, **options: Any) -> Recipe:
    given = Input(**options).given()
    return make_recipe({}, given, None) if model is None else load_model(model).recipe(given)


@flowlane.node(check=_recipe)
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
        self._on_gpu: DevicePreprocessor | None = None
        self._gains, self._biases = recipe.normalisation()
        levels = np.arange(256, dtype="f4") * self._gains[:, None] + self._biases[:, None]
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

    def __call__(self, frame: Frame | NDArray[np.uint8]) -> Tensor:
        frame, recipe = Frame.of(frame), self._recipe
        if self._on_gpu is not None:
            return self._on_gpu(frame)
        transform, (width, height) = recipe.placement((frame.width, frame.height))
        planes = self._scaler.planes(frame, width, height, recipe.color)
        tensor = self._ctx.empty(recipe.shape, recipe.dtype)
        tensor.transform, tensor.axes = transform, recipe.axes
        image = tensor.numpy()[0]
        channels = image if recipe.axes == "nchw" else image.transpose(2, 0, 1)

        columns, from_columns = _overlap(int(transform.offset[0]), width, recipe.size[0])
        rows, from_rows = _overlap(int(transform.offset[1]), height, recipe.size[1])
        for index, plane in enumerate(planes):
            self._convert(plane[from_rows, from_columns], channels[index, rows, columns], index)
        padding = self._levels[: len(planes), recipe.pad, None, None]
        for border in (
            channels[:, : rows.start],
            channels[:, rows.stop :],
            channels[:, rows, : columns.start],
            channels[:, rows, columns.stop :],
        ):
            if border.size:
                border[...] = padding
        return tensor

    def _convert(self, pixels: NDArray[np.uint8], out: NDArray[Any], channel: int) -> None:
        gain, bias = self._gains[channel], self._biases[channel]
        if out.dtype == np.float16:  # NumPy's half-precision arithmetic is slower than a look-up
            np.take(self._levels[channel], pixels, out=out, mode="clip")
        elif gain == 1 and bias == 0:
            np.copyto(out, pixels)
        else:
            np.multiply(pixels, gain, out=out)
            if bias:
                out += bias


def _overlap(offset: int, scaled: int, room: int) -> tuple[slice, slice]:
    """Along one axis, the part of the input that the picture covers, and that part of it."""
    start, stop = max(offset, 0), min(offset + scaled, room)
    return slice(start, stop), slice(start - offset, stop - offset)
