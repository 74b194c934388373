version: 1
source: model.onnx
layout: yolov8
labels: [person, car]
activation: none
score: 0.3
iou: 0.6
providers: [{use: cpu, with: {}}]
input:
  size: [64, 64]
  resize: letterbox
  align: center
  pad: 114
  color: rgb
  divide: 255
  mean: [0, 0, 0]
  std: 1
  axes: nchw
  dtype: float32
quantization: {output0: {scale: 1, zero_point: 0, axis: 1}}
