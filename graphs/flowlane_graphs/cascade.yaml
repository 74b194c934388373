# Find objects, and run a second model on each of them.
version: 1
params:
  second_model: resnet18
  column: kind            # the name of those that it adds
  margin: 0
  second_batch: 8
  once_per_track: false   # true tracks the objects, and runs it once for each
  track_score: 0.6        # the tracker's `score`
nodes:
  found:
    graph: detect
    inherit_params: true
    with: {video: false, audio: false, publish: null}
  tracks: {use: track, input: found, with: {score: $track_score}, enabled: $once_per_track}
  crops:
    use: crop
    input: [frames, tracks]
    with: {margin: $margin, once_per_track: $once_per_track}
  second:
    graph: classify
    input: crops
    each: true
    with: {model: $second_model, top: 1, expect: null, providers: $providers, device: $device}
  second/raw: {batch: $second_batch}
  detections: {use: merge, input: [tracks, crops, second], with: {name: $column}}
  annotated: {use: annotate, input: [frames, detections], enabled: [$video, $audio, $publish]}
  video:
    use: write_video
    input: annotated
    with: {audio: $audio, url: $publish}
    enabled: [$video, $audio, $publish]
outputs: [detections]
