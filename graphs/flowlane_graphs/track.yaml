# Follow each object, and give it an id.
version: 1
params:
  score: 0.6        # a box that is sure; it takes 0.1 more to begin a track
  weak_score: 0.1   # enough to carry one on
  keep: 2s          # how long a track outlives its last detection
nodes:
  found:
    graph: detect
    inherit_params: true
    with: {score: $weak_score, video: false, audio: false, publish: null}
  detections: {use: track, input: found, with: {score: $score, keep: $keep}}
  annotated: {use: annotate, input: [frames, detections], enabled: [$video, $audio, $publish]}
  video:
    use: write_video
    input: annotated
    with: {audio: $audio, url: $publish}
    enabled: [$video, $audio, $publish]
outputs: [detections]
