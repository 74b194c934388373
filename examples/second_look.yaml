# Classify each tracked object once: flowlane run second_look.yaml VIDEO
version: 1
params: {model: detr-resnet-50, classifier: resnet18}
nodes:
  tracks: {graph: track, with: {model: $model}}
  crops: {use: crop, input: [frames, tracks], with: {once_per_track: true}}
  kinds: {graph: classify, input: crops, each: true, with: {model: $classifier}}
  kinds/raw: {batch: 8}
  detections: {use: merge, input: [tracks, crops, kinds], with: {name: kind}}
