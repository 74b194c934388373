# flowlane run busiest.yaml VIDEO [--model M] [--set label=car]
version: 1
params: {model: detr-resnet-50, label: person}
nodes:
  frames: {use: decode}
  tensor: {use: preprocess, input: frames, with: {model: $model}}
  raw: {use: infer, input: tensor, with: {model: $model}}
  detections: {use: postprocess, input: raw, with: {model: $model}}
  busiest: {use: "my_nodes:Busiest", input: detections, with: {label: $label}}
outputs: [detections, busiest]
