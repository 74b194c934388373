# Find objects in every frame.
version: 1
params:
  model: detr-resnet-50
  score: null       # null leaves these to the model's card or layout
  iou: null
  classes: null
  providers: null
  video: false      # true also writes annotated.mp4
nodes:
  frames: {use: decode}
  tensor: {use: preprocess, input: frames, with: {model: $model}}
  raw: {use: infer, input: tensor, with: {model: $model, providers: $providers}}
  detections:
    use: postprocess
    input: raw
    with: {model: $model, score: $score, iou: $iou, classes: $classes}
  annotated: {use: annotate, input: [frames, detections], enabled: $video}
  video: {use: write_video, input: annotated, enabled: $video}
  record: {use: record}
outputs: [detections]
