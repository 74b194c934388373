"""Class names: from the card, else the model's metadata, else what its class count implies."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path

from flowlane import ModelError
from flowlane.config import ConfigError, read_text

# fmt: off
COCO = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog",
    "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella",
    "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange",
    "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant",
    "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
)
# fmt: on


def _by_coco_id() -> tuple[str, ...]:
    unused, names = {0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83}, iter(COCO)
    return tuple("N/A" if number in unused else next(names) for number in range(91))


COCO91 = _by_coco_id()


def read_labels(given: str | Sequence[str] | Mapping[int, str]) -> Sequence[str]:
    if isinstance(given, Mapping):
        if sorted(given) != list(range(len(given))):
            raise ModelError(f"the labels must be numbered 0 to {len(given) - 1} with no gap")
        return [str(given[number]) for number in range(len(given))]
    if not isinstance(given, str):
        return given
    if known := {"coco": COCO, "coco91": COCO91}.get(given):
        return known
    try:
        lines = read_text(Path(given)).splitlines()
    except ConfigError as error:
        raise ModelError(f"labels {error.at(given)}") from None
    return [line.strip() for line in lines if line.strip()]


def metadata_labels(metadata: Mapping[str, str]) -> Sequence[str] | None:
    """Return the class names that Ultralytics stores as the text of a Python dict, or None."""
    try:
        names = ast.literal_eval(metadata["names"])
    except (KeyError, ValueError, SyntaxError, TypeError, RecursionError):
        return None
    if isinstance(names, dict) and all(str(key).isdecimal() for key in names):
        return read_labels({int(key): name for key, name in names.items()})
    return [str(name) for name in names] if isinstance(names, list) else None
