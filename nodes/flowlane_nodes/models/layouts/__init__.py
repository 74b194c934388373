"""Output layouts: how each family of models is recognised, fed and decoded."""

from flowlane_nodes.models.layouts.base import Layout
from flowlane_nodes.models.layouts.classification import Classification, Embedding
from flowlane_nodes.models.layouts.detr import Detr, RtDetr
from flowlane_nodes.models.layouts.faces import UltraFace, YuNet
from flowlane_nodes.models.layouts.semantic import Semantic
from flowlane_nodes.models.layouts.ultralytics import TASKS, EndToEnd, YoloV8
from flowlane_nodes.models.layouts.yolo import YoloV5, YoloX

LAYOUTS: dict[str, Layout] = {
    layout.name: layout
    for layout in (
        *(Detr(), RtDetr(), YoloX(), YoloV5()),
        *(head(task) for head in (YoloV8, EndToEnd) for task in TASKS),
        *(YuNet(), UltraFace(), Semantic(), Classification(), Embedding()),
    )
}
