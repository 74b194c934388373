# Name what each whole frame shows.
version: 1
params:
  model: resnet18
  top: 5
  providers: null
  video: false      # true also writes annotated.mp4
nodes:
  frames: {use: decode}
  tensor: {use: preprocess, input: frames, with: {model: $model}}
  raw: {use: infer, input: tensor, with: {model: $model, providers: $providers}}
  classes: {use: postprocess, input: raw, with: {model: $model, top: $top}}
  annotated: {use: annotate, input: [frames, classes], enabled: $video}
  video: {use: write_video, input: annotated, enabled: $video}
  record: {use: record}
outputs: [classes]
