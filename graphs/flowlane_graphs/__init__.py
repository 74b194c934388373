"""Ready graphs, model cards and the sample clip."""

from pathlib import Path

_HERE = Path(__file__).parent

DETECT = _HERE / "detect.yaml"
CLASSIFY = _HERE / "classify.yaml"
DETR_RESNET_50 = _HERE / "models/detr-resnet-50.yaml"
RESNET18 = _HERE / "models/resnet18.yaml"
SAMPLE_CLIP = _HERE / "sample/street.mp4"

__all__ = ["CLASSIFY", "DETECT", "DETR_RESNET_50", "RESNET18", "SAMPLE_CLIP"]
