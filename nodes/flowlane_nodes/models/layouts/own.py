"""`layout: module:function`."""

from collections.abc import Callable, Mapping
from typing import Any

from flowlane import Detections, ModelError
from flowlane_nodes.models.layouts.base import Candidates, DetectionLayout, Outputs, Size
from flowlane_nodes.models.onnx_header import Header


class OwnLayout(DetectionLayout):
    """A layout that a user's function decodes."""

    reads = "any outputs"
    iou = 0.45

    def __init__(self, name: str, decode: Callable[[Outputs, Size], Any]) -> None:
        self.name, self._decode = name, decode

    def classes(self, header: Header, size: Size | None) -> int | None:
        return 0

    def identifies(self, header: Header) -> bool:
        return False

    def recipe(self, header: Header) -> Mapping[str, Any]:
        return {}

    def candidates(self, outputs: Outputs, size: Size, score: float) -> Candidates:
        found = self._decode(outputs, size)
        if not isinstance(found, Detections):
            got = type(found).__name__
            raise ModelError(f"the layout '{self.name}' must return Detections, not {got}")
        if found.mask is not None:
            raise ModelError(f"the layout '{self.name}' cannot give masks; use a node of your own")
        own = ("box", "score", "class_id", "label")
        more = {name: column for name, column in found.columns.items() if name not in own}
        return Candidates(found.box, found.score, found.class_id, more).rows(found.score >= score)
