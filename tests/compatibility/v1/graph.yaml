# A graph of format version 1, with every key that it has. Never edit the files in this folder.
version: 1
params: {model: card.yaml, limit: 10kB, gate: [50%, 0, 50%, 100%]}
in_flight: 8
threads: 2
streams:
  left: clip.mp4
  right:
    source: clip.mp4
    params: {every: 3}
    live: false
    realtime: false
    loop: false
    max_latency: 200ms
nodes:
  people:
    graph: track
    inherit_params: true
    with: {classes: [person], max_file_size: $limit}
  people/found/raw: {batch: {size: 2, wait: 1ms}, lanes: 1}
  line: {use: line_count, input: people, with: {line: $gate}}
  crops: {use: crop, input: [frames, people]}
  widths: {use: "builtins:repr", input: crops, each: true, on_error: continue}
  unused: {use: annotate, input: [frames, people], enabled: false}
outputs: [people, line, widths]
