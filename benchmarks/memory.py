"""Peak resident memory of `flowlane run detect`, on a video and on ten of it end to end."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import av

from benchmarks.common import arguments, interleave, report

REPEATS = 10


def repeat(video: str, path: Path) -> None:
    with av.open(video) as source, av.open(str(path), "w") as target:
        track = source.streams.video[0]
        copy = target.add_stream_from_template(track)
        for number in range(REPEATS):
            source.seek(0)
            for packet in source.demux(track):
                if packet.dts is not None:
                    packet.pts += number * track.duration
                    packet.dts += number * track.duration
                    packet.stream = copy
                    target.mux(packet)


def peak_megabytes(model: str, video: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "flowlane_cli", "run", "detect", video, "--model", model]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([*command, "--out", f"{folder}/run"], **quiet)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


if __name__ == "__main__":
    given = arguments(__doc__, detector=True, rounds=1)
    with tempfile.TemporaryDirectory() as scratch:
        repeat(given.video, long := Path(scratch, "long.mp4"))
        contenders = {
            "once": lambda: peak_megabytes(given.model, given.video),
            "ten times as long": lambda: peak_megabytes(given.model, str(long)),
        }
        report(interleave(contenders, given.rounds), "MB", over="ten times as long", under="once")
