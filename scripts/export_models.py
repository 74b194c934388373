"""Export the bundled models' graphs, without their weights.

Each weight in the graph points at its byte range in the publisher's model.safetensors, so users
download that file as it is published and need no torch. Constant folding is off, because it
would change the weights' bytes; ONNX Runtime folds them when it loads the model.

    pip install torch transformers timm onnx
    python scripts/export_models.py

The revisions come from the cards. The script also writes tests/data/publisher_outputs.json: what
the publishers' own code finds in the sample clip's first frame, which the tests compare with.
"""

import hashlib
import io
import json
import struct
from pathlib import Path

import av
import onnx
import timm
import torch
import transformers
import yaml
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT / "graphs/flowlane_graphs/models"
WEIGHTS = "model.safetensors"


def publisher(card: str) -> tuple[str, str]:
    source = yaml.safe_load((MODELS / f"{card}.yaml").read_text())["weights"]["source"]
    repo, revision = source.removeprefix("hf://").removesuffix(f"/{WEIGHTS}").split("@")
    return repo, revision


def byte_ranges(path: str) -> dict[bytes, tuple[int, int]]:
    """Offset and length by the hash of the content, since exporters rename weights."""
    data = Path(path).read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:start])
    spans = [entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"]
    return {
        hashlib.sha256(data[start + a : start + b]).digest(): (start + a, b - a) for a, b in spans
    }


def export(card: str, module: torch.nn.Module, size: int, outputs: dict[str, list[int]]) -> None:
    buffer = io.BytesIO()
    torch.onnx.export(
        module.eval(),
        (torch.rand(2, 3, size, size + 32),),
        buffer,
        input_names=["pixel_values"],
        output_names=list(outputs),
        dynamic_axes={"pixel_values": {0: "batch", 2: "height", 3: "width"}},
        do_constant_folding=False,
        opset_version=17,
        dynamo=False,
    )
    model = onnx.load_from_string(buffer.getvalue())
    repo, revision = publisher(card)
    ranges = byte_ranges(hf_hub_download(repo, WEIGHTS, revision=revision))
    for weight in model.graph.initializer:
        offset, length = ranges[hashlib.sha256(weight.raw_data).digest()]
        onnx.external_data_helper.set_external_data(weight, WEIGHTS, offset, length)
        weight.ClearField("raw_data")
    del model.graph.output[:]
    for name, shape in outputs.items():
        info = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])
        model.graph.output.append(info)
    for node in model.graph.node:
        node.ClearField("doc_string")  # the exporting machine's stack traces
    (MODELS / f"{card}.onnx").write_bytes(model.SerializeToString())
    print(f"{card}: {len(model.graph.initializer)} weights matched, {model.ByteSize():,} bytes")


class Detr(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.model(pixel_values=pixel_values)
        return found.logits, found.pred_boxes


@torch.no_grad()
def main() -> None:
    with av.open(str(MODELS.parent / "sample/street.mp4")) as clip:
        image = next(clip.decode(video=0)).to_image()

    repo, revision = publisher("detr-resnet-50")
    detr = transformers.DetrForObjectDetection.from_pretrained(
        repo, revision=revision, attn_implementation="eager"
    )
    export("detr-resnet-50", Detr(detr), 256, {"logits": [100, 92], "pred_boxes": [100, 4]})
    processor = transformers.AutoImageProcessor.from_pretrained(repo, revision=revision)
    outputs = detr(**processor(images=image, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, 0.9, [image.size[::-1]])
    detections = [
        {"label": detr.config.id2label[int(label)], "box": [round(x, 1) for x in box.tolist()]}
        for label, box in zip(found["labels"], found["boxes"], strict=True)
    ]

    repo, revision = publisher("resnet18")
    resnet = timm.create_model(f"hf-hub:{repo}@{revision}", pretrained=True)
    export("resnet18", resnet, 224, {"logits": [1000]})
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=resnet))
    best = resnet(transform(image)[None]).softmax(1)[0].topk(5)
    classes = {int(i): round(float(p), 4) for p, i in zip(best.values, best.indices, strict=True)}
    names = timm.data.ImageNetInfo()
    labels = [names.index_to_description(index).split(",")[0] for index in range(1000)]
    (MODELS / "imagenet.txt").write_text("\n".join(labels) + "\n")

    expected = {"detr-resnet-50": detections, "resnet18": classes}
    (ROOT / "tests/data/publisher_outputs.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
