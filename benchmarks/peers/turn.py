"""One contender, in a process of its own: NAME JOB SKIPPED.

It prints a line once it has given SKIPPED results and one more. When its input is closed, it prints
JSON and ends.
"""

import json
import os
import sys
import threading
import time

from benchmarks.peers.contenders import CONTENDERS, Job

COMPARED = 60  # frames of the first stream


def peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def report_when_asked() -> None:
    sys.stdin.read()
    print(json.dumps({"moments": moments[:], "found": dict(found), **first}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    name, job, skipped = sys.argv[1], Job(*json.loads(sys.argv[2])), int(sys.argv[3])
    moments, found, first = [], {}, {}
    threading.Thread(target=report_when_asked, daemon=True).start()
    for stream, frame, rows in CONTENDERS[name](job):
        moments.append(time.time())
        if stream == 0 and frame < COMPARED and rows is not None:
            found[frame] = rows.tolist()
        if len(moments) == 1:
            first["bytes"] = peak_bytes()
        if len(moments) == skipped + 1:
            print("ready", flush=True)
    sys.exit(f"{name} ran out of video")
