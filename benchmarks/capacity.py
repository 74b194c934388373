"""Whether a longer run at `flowlane capacity`'s answer holds the limit."""

import json
import subprocess
import sys
import tempfile

from benchmarks.common import arguments

LIMIT, SECONDS = "150ms", "120"


def printed(*line: str) -> dict:
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "flowlane_cli", *line, "--json"])
    )


if __name__ == "__main__":
    given = arguments(__doc__, detector=True)
    found = printed("capacity", "detect", given.video, "--model", given.model, "--p99", LIMIT)
    for trial in found["trials"]:
        print(trial)
    with tempfile.TemporaryDirectory() as folder:
        flags = "--model", given.model, "--realtime", "--loop", "--duration", SECONDS
        stats = printed("run", "detect", *[given.video] * found["cameras"], *flags, "--out", folder)
    print(f"{found['cameras']} cameras for {SECONDS} s: p99 {stats['latency_ms']['p99']:.0f} ms")
    print(stats["frames"])
