"""Eight cameras for twenty minutes, while servers restart, nodes raise and streams come and go.

It exits 1 unless the counts reconcile, and memory, threads and descriptors stay flat. It needs the
ffmpeg, mediamtx and mosquitto programs.
"""

import argparse
import itertools
import logging
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import flowlane
from benchmarks.common import resident_megabytes
from tests.support import clips
from tests.support.servers import PASSWORD, USER, Broker, MediaServer

CAMERAS, FAULT_EVERY = 8, 10.0
MOST_GROWTH = {"MB": 15, "threads": 0, "descriptors": 1}  # from the second fifth to the last


def moody(found: flowlane.Detections, ctx: flowlane.Context) -> int:
    if ctx.frame % 50 == 7:
        raise ValueError("not this one")
    return len(found)


class Site:
    """The servers, and the faults that befall them."""

    def __init__(self, folder: Path, video: str) -> None:
        self.media, self.broker = MediaServer(folder), Broker(folder)
        self._clip, self._dice, self._names = (
            folder / "clip.mp4",
            random.Random(0),
            itertools.count(),
        )
        small = "-vf", "scale=640:360,fps=5", "-g", 5, "-bf", 0, "-pix_fmt", "yuv420p", "-an"
        clips.ffmpeg("-i", video, *small, self._clip)
        self._streams: dict[int, str] = {}
        self.broker.start()
        self._start_cameras()

    def _start_cameras(self) -> None:
        self.media.start()
        self._publishers = [self.media.publish(self._clip, f"cam{n}") for n in range(CAMERAS)]

    def watch(self, run: flowlane.Run, camera: int) -> None:
        stream = flowlane.Stream(self.media.url(f"cam{camera}"), name=f"c{next(self._names)}")
        self._streams[camera] = run.add_stream(stream)

    def restart_the_camera_server(self, run: flowlane.Run) -> None:
        self.media.close()
        time.sleep(1)
        self._start_cameras()

    def restart_the_broker(self, run: flowlane.Run) -> None:
        self.broker.process.kill()
        time.sleep(2)
        self.broker.start()

    def hang_a_camera(self, run: flowlane.Run) -> None:
        camera = self._dice.randrange(CAMERAS)
        self._publishers[camera].freeze()
        time.sleep(6)
        self._publishers[camera].kill()
        self._publishers[camera] = self.media.publish(self._clip, f"cam{camera}")

    def replace_streams(self, run: flowlane.Run) -> None:
        for camera in self._dice.sample(range(CAMERAS), 3):
            run.remove_stream(self._streams[camera])
            self.watch(run, camera)

    def submit_good_and_bad(self, run: flowlane.Run) -> None:
        for data in (clips.encoded(size=(1280, 720), kind="JPEG"), b"junk") * 10:
            with suppress(flowlane.BadInput, flowlane.NodeError):
                run.submit(data)

    def close(self) -> None:
        self.media.close()
        self.broker.process.kill()


def soak(site: Site, model: str, out: Path, seconds: float) -> list[dict[str, float]]:
    graph = flowlane.load("count", model=model, max_file_size="5MB")
    graph.add("moody", moody, "detections", on_error="continue")
    login = {"url": site.broker.url, "user": USER, "password": PASSWORD}
    graph.add("send", "mqtt", "line", options=login)
    faults = [site.restart_the_camera_server, site.replace_streams, site.restart_the_broker]
    faults = itertools.cycle([*faults, site.hang_a_camera, site.submit_good_and_bad])
    samples, end = [], time.monotonic() + seconds
    with graph.run(out=out) as run:
        (reading := threading.Thread(target=run.wait)).start()
        for camera in range(CAMERAS):
            site.watch(run, camera)
        while (start := time.monotonic()) < end:
            next(faults)(run)
            time.sleep(max(0, start + FAULT_EVERY - time.monotonic()))
            threads, files = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
            samples.append(
                {"MB": resident_megabytes(os.getpid()), "threads": threads, "descriptors": files}
            )
            samples[-1]["frames done"] = run.stats().frames.done
        run.close()
        reading.join()
    return samples


def reconciles(out: Path) -> dict[str, bool]:
    stored = flowlane.read(out)
    frames = [(row["stream"], row["frame"], row["outcome"]) for row in stored.evidence()]
    outcomes, counts = Counter(row[2] for row in frames), stored.summary.frames
    results = [(line["stream"], line["frame"], "done") for line in stored.results()]
    events = list(stored.events())
    (sink,) = (event for event in events if event["event"] == "sink_end")
    read = {name: stream.frames.read for name, stream in stored.summary.streams.items()}
    print(counts, dict(Counter(event["event"] for event in events)), sink, sep="\n")
    return {
        "the summary has the evidence's counts": (
            len(frames),
            *map(outcomes.get, ("done", "dropped", "failed")),
        )
        == (counts.read, counts.done, counts.dropped, counts.failed),
        "each frame of each stream has one line": sorted(row[:2] for row in frames)
        == sorted((name, frame) for name, count in read.items() for frame in range(count)),
        "each done frame has one result": sorted(results)
        == sorted(r for r in frames if r[2] == "done"),
        "the sink accounts for each result": counts.done
        == sum(sink[key] for key in ("sent", "overflowed", "rejected", "unsent")),
    }


def stays_flat(samples: list[dict[str, float]]) -> dict[str, bool]:
    size, checks = len(samples) // 5, {}
    for key in samples[0]:
        fifths = [statistics.median(s[key] for s in samples[n * size :][:size]) for n in range(5)]
        print(f"{key} in each fifth:", *(f"{value:.0f}" for value in fifths))
        if key in MOST_GROWTH:
            checks[f"{key} stay flat"] = fifths[-1] - fifths[1] <= MOST_GROWTH[key]
    checks["frames come to the end"] = samples[-1]["frames done"] > samples[-3]["frames done"]
    return checks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("video")
    parser.add_argument("--minutes", type=float, default=20)
    given = parser.parse_args()
    logging.getLogger("flowlane").disabled = True
    with tempfile.TemporaryDirectory() as scratch:
        site = Site(Path(scratch), given.video)
        try:
            taken = soak(site, given.model, Path(scratch, "run"), 60 * given.minutes)
        finally:
            site.close()
        verdicts = stays_flat(taken) | reconciles(Path(scratch, "run"))
    for claim, holds in verdicts.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(verdicts.values()))
