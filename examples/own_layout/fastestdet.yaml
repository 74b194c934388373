# A card. Put fastestdet.onnx (from dog-qiuqiu/FastestDet) beside it, and give this as the model.
version: 1
source: fastestdet.onnx
layout: fastestdet:decode
input: {resize: stretch, color: bgr}
labels: coco
score: 0.65
