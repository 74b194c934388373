# DETR with a ResNet-50 backbone, trained on COCO by Facebook AI Research. Apache-2.0.
version: 1
source: detr-resnet-50.onnx
weights:
  source: hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b/model.safetensors
  sha256: 830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81
layout: detr
labels: coco91
input: {size: [640, 480]}
