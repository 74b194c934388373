# ResNet-18, trained on ImageNet-1k by the authors of timm. Apache-2.0.
version: 1
source: resnet18.onnx
weights:
  source: hf://timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf/model.safetensors
  sha256: 80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612
layout: classification
labels: imagenet.txt
input: {size: [224, 224], crop_fraction: 0.95}
