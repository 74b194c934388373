"""One timed run of a graph on copies of a file."""

import math
import os
import tempfile
from array import array
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import flowlane
from flowlane import FrameReport, Graph, GraphError, Stream
from flowlane_cli.closing import closing_after

_WARM_UP_SHARE = 0.1
_LONGEST_WARM_UP = 1.0


class Trial(NamedTuple):
    fps: float
    p99_ms: float  # infinite if no frame was done
    lost: float  # the share that was dropped or failed
    bottleneck: str | None
    header: dict[str, Any]


def check_source(source: str) -> None:
    if not os.path.isfile(source):
        problem = "is not a file" if os.path.exists(source) or "://" in source else "does not exist"
        raise GraphError(f"'{source}' {problem}; give a video, such as a recording of the camera")


def measure(graph: Graph, streams: list[Stream], seconds: float) -> Trial:
    """It is recorded like any other run, and judged by its evidence, less its first moments."""
    with tempfile.TemporaryDirectory() as scratch:
        with graph.run(*streams, out=Path(scratch, "run")) as run, closing_after(seconds, run):
            stats = run.wait()
        warm_up_ms = 1000 * min(_WARM_UP_SHARE * seconds, _LONGEST_WARM_UP)
        stored = flowlane.read(Path(scratch, "run"))
        latencies, lost, begins = array("d"), 0, math.inf
        for report in stored.reports():
            if isinstance(report, FrameReport) and report.reason != "stopped":
                begins = min(begins, report.arrived_ms + warm_up_ms)
                if report.arrived_ms + report.latency_ms < begins:
                    continue
                if report.outcome == "done":
                    latencies.append(report.latency_ms)
                lost += report.outcome != "done"
    if not latencies:
        return Trial(0.0, math.inf, 1.0, stats.bottleneck, stored.provenance)
    p99, share = float(np.percentile(latencies, 99)), lost / (lost + len(latencies))
    return Trial(stats.fps, p99, share, stats.bottleneck, stored.provenance)
