# Name what each whole frame shows.
version: 1
params:
  model: resnet18
  top: 5
  providers: null
  every: 1
  fps: null
  start: 0
  end: null
  strict: false
  timeout: 5s
  transport: tcp
  verify: true
  video: false      # true also writes annotated.mp4
  audio: false
  publish: null     # an rtsp:// URL, to send that video there instead
  rotate: null
  keep: null
nodes:
  frames:
    use: decode
    with: {every: $every, fps: $fps, start: $start, end: $end, strict: $strict,
           timeout: $timeout, transport: $transport, verify: $verify}
  tensor: {use: preprocess, input: frames, with: {model: $model}}
  raw: {use: infer, input: tensor, with: {model: $model, providers: $providers}}
  classes: {use: postprocess, input: raw, with: {model: $model, top: $top}}
  annotated: {use: annotate, input: [frames, classes], enabled: $video}
  video: {use: write_video, input: annotated, with: {audio: $audio, url: $publish}, enabled: $video}
  record: {use: record, with: {rotate: $rotate, keep: $keep}}
outputs: [classes]
