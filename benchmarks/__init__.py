"""Speed and memory, as ratios within one interleaved run. See docs/benchmarks.md."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
