# Hide whatever the model finds, and write blurred.mp4.
version: 1
params:
  score: 0.25   # lower than for detecting, since a miss costs more than a needless blur
  style: blur
  margin: 0.15
  video: true
nodes:
  detections:
    graph: detect
    inherit_params: true
    with: {video: false, audio: false, publish: null}
  blurred: {use: blur, input: [frames, detections], with: {style: $style, margin: $margin}}
  video:
    use: write_video
    input: blurred
    with: {name: blurred.mp4, audio: $audio, url: $publish}
    enabled: [$video, $audio, $publish]
outputs: [detections]
