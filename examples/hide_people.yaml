# Pixelate people, and keep the sound: flowlane run hide_people.yaml VIDEO
version: 1
params: {model: detr-resnet-50}
nodes:
  people: {graph: detect, with: {model: $model, classes: [person], score: 0.25}}
  hidden: {use: blur, input: [frames, people], with: {style: pixelate}}
  video: {use: write_video, input: hidden, with: {name: blurred.mp4, audio: true}}
outputs: [people]
