"""Three 30 fps streams into one lane that takes 100 ms a frame."""

import tempfile
import time
from collections import Counter
from pathlib import Path

import flowlane
from tests.support.runs import lines

SECONDS = 10


def slow(item: int) -> int:
    time.sleep(0.1)
    return item


if __name__ == "__main__":
    graph = flowlane.Graph()
    graph.add("slow", slow)
    streams = [flowlane.Stream(range(30 * SECONDS), name=name, realtime=True) for name in "abc"]
    with tempfile.TemporaryDirectory() as folder:
        stats = graph.run(*streams, out=folder).wait()
        frames = lines(Path(folder, "evidence.jsonl"), "frame")
    print(f"latency p50 {stats.latency_ms.p50:.0f} ms, p99 {stats.latency_ms.p99:.0f} ms")
    print(f"stage busy {stats.stages['slow'].busy:.1%}")
    print("done", {name: stream.frames.done for name, stream in stats.streams.items()})
    reasons = Counter(line.get("reason") for line in frames if line["outcome"] == "dropped")
    print(f"{stats.frames.read} read, {len(frames)} evidence lines, dropped {dict(reasons)}")
