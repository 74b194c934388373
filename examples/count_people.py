"""Count the people in each frame: python count_people.py [VIDEO [MODEL]]"""

import sys

import flowlane
from flowlane_graphs import SAMPLE_CLIP

video = sys.argv[1] if len(sys.argv) > 1 else SAMPLE_CLIP
model = sys.argv[2] if len(sys.argv) > 2 else "detr-resnet-50"

with flowlane.load("detect", model=model).run(video) as run:
    for result in run:
        found = result["detections"]
        print(f"{result.time:6.2f} s: {len(found[found.label == 'person'])} people")

stats = run.stats()
print(f"{stats.frames.done} frames at {stats.fps:.1f} fps; the bottleneck is {stats.bottleneck}")
