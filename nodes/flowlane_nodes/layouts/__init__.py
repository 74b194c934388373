"""Output layouts: how each family of models is recognised, fed and decoded."""

from flowlane_nodes.layouts.base import Candidates, DetectionLayout, Layout
from flowlane_nodes.layouts.classification import Classification
from flowlane_nodes.layouts.detr import Detr
from flowlane_nodes.layouts.yolo import YoloV8, YoloX

LAYOUTS: dict[str, Layout] = {
    layout.name: layout for layout in (Detr(), YoloX(), YoloV8(), Classification())
}

__all__ = ["LAYOUTS", "Candidates", "Classification", "DetectionLayout", "Layout"]
