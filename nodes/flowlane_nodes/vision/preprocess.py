"""The `preprocess` node."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

import flowlane
from flowlane import Context, Frame, Location, Tensor, Transform
from flowlane_nodes.models import recipe as settings
from flowlane_nodes.models.card import Input
from flowlane_nodes.models.model import load_model
from flowlane_nodes.models.recipe import Recipe, make_recipe
from flowlane_nodes.video.frame import Scaler

_THREADS_PER_LANE = 4  # scaling costs about a quarter of a small detector, or less


def _recipe(model: str | None = None, **options: Any) -> Recipe:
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
    ) -> None:
        given = Input(
            size, resize, align, pad, crop_fraction, color, divide, mean, std, axes, dtype
        )
        self._recipe = recipe = _recipe(model, **given.given())
        self._ctx = ctx
        self._scaler = Scaler()
        self._gains = np.broadcast_to(1 / (recipe.divide * np.array(recipe.std)), 3).astype("f4")
        self._biases = np.broadcast_to(-np.array(recipe.mean) / recipe.std, 3).astype("f4")
        levels = np.arange(256, dtype="f4") * self._gains[:, None] + self._biases[:, None]
        self._levels = levels.astype(recipe.dtype)  # what each channel makes of each pixel value
        ctx.prefer_lanes(ctx.threads // _THREADS_PER_LANE)

    def __call__(self, frame: Frame | NDArray[np.uint8]) -> Tensor:
        frame, recipe = frame if isinstance(frame, Frame) else Frame(frame), self._recipe
        transform, (width, height) = _placement(recipe, (frame.width, frame.height))
        planes = self._scaler.planes(frame, width, height, recipe.color)
        tensor = self._ctx.empty(recipe.shape, recipe.dtype)
        tensor.transform = transform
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


@functools.lru_cache(256)
def _placement(recipe: Recipe, frame_size: tuple[int, int]) -> tuple[Transform, tuple[int, int]]:
    """Where the frame lands in the input, and the whole-pixel size that it is scaled to."""
    (width, height), (frame_width, frame_height) = recipe.size, frame_size
    scaled = recipe.size
    if recipe.resize != "stretch":
        ratios = width / frame_width, height / frame_height
        ratio = min(ratios) if recipe.resize == "letterbox" else max(ratios) / recipe.crop_fraction
        scaled = max(1, round(frame_width * ratio)), max(1, round(frame_height * ratio))
    offset = (0, 0)
    if recipe.align == "center":
        offset = int((width - scaled[0]) / 2), int((height - scaled[1]) / 2)
    scale = scaled[0] / frame_width, scaled[1] / frame_height
    return Transform(frame_size, recipe.size, scale, offset), scaled


def _overlap(offset: int, scaled: int, room: int) -> tuple[slice, slice]:
    """Along one axis, the part of the input that the picture covers, and that part of it."""
    start, stop = max(offset, 0), min(offset + scaled, room)
    return slice(start, stop), slice(start - offset, stop - offset)
