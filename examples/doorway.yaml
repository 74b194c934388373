# Count people through a door, and time those who queue: flowlane run doorway.yaml VIDEO
version: 1
params:
  model: detr-resnet-50
  door: [50%, 100%, 50%, 0]
  queue: [[0, 50%], [50%, 50%], [50%, 100%], [0, 100%]]
nodes:
  people: {graph: track, with: {model: $model, classes: [person]}}
  door: {use: line_count, input: people, with: {line: $door}}
  queue: {use: zone, input: people, with: {polygon: $queue}}
  drawn: {use: annotate, input: [frames, people, door, queue]}
  video: {use: write_video, input: drawn}
outputs: [door, queue]
