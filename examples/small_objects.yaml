# Run the detector on tiles: flowlane run small_objects.yaml VIDEO
version: 1
params: {model: detr-resnet-50, size: 640}
nodes:
  frames: {use: decode}
  tiles: {use: tile, input: frames, with: {size: $size}}
  found: {graph: detect, input: tiles, each: true, with: {model: $model}}
  detections: {use: stitch, input: [tiles, found]}
