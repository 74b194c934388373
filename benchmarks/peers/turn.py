"""One contender's turn, in a process of its own: NAME JOB SKIPPED TIMED. It prints JSON."""

import json
import os
import sys
import time

from benchmarks.peers.contenders import CONTENDERS, Job

COMPARED = 60  # frames of the first stream

if __name__ == "__main__":
    name, job, skipped, timed = sys.argv[1], Job(*json.loads(sys.argv[2])), *map(int, sys.argv[3:])
    moments, found = [], {}
    for stream, frame, rows in (results := CONTENDERS[name](job)):
        moments.append(time.time())
        if stream == 0 and frame < COMPARED and rows is not None:
            found[frame] = rows.tolist()
        if len(moments) > skipped + timed:
            break
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
    fps = timed / (moments[-1] - moments[skipped]) if timed else None
    print(
        json.dumps({"fps": fps, "first_at": moments[0], "bytes": peak, "found": found}), flush=True
    )
    os._exit(0)
