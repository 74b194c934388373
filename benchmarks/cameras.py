"""Real RTSP cameras on loopback. Needs the mediamtx and ffmpeg programs."""

import gc
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import flowlane
from flowlane import Stream
from tests.support import clips
from tests.support.runs import chain, command_line, eventually
from tests.support.servers import MediaServer, free_port

SECONDS = 10
CYCLES, WARM_UP, AT_ONCE = 200, 40, 10


def clip(folder: Path, rate: int) -> str:
    settings = "-pix_fmt", "yuv420p", "-g", 5, "-bf", 0
    return clips.pattern(folder / f"{rate}.mp4", *settings, frames=300, size="640x360", rate=rate)


def graph() -> flowlane.Graph:
    return chain("decode", ("preprocess", {"options": {"size": 416}}), repr)


def rates(run: flowlane.Run) -> str:
    before = run.stats()
    time.sleep(SECONDS)
    after = run.stats()
    gained = {n: after.streams[n].frames.done - before.streams[n].frames.done for n in ("30", "5")}
    return ", ".join(f"{done / (after.seconds - before.seconds):.1f}" for done in gained.values())


def isolation(server: MediaServer, folder: Path) -> None:
    """The rates of a 30 and a 5 fps camera, alone and beside one that refuses and one that dies."""
    publishers = [server.publish(clip(folder, rate), f"cam{rate}") for rate in (30, 5, 25)]
    with graph().run(*(Stream(server.url(f"cam{rate}"), name=rate) for rate in ("30", "5"))) as run:
        eventually(lambda: all(s.frames.done > 10 for s in run.stats().streams.values()))
        print(f"alone: {rates(run)} fps")
        run.add_stream(f"rtsp://127.0.0.1:{free_port()}/refusing")
        dying = run.add_stream(server.url("cam25"))
        threading.Timer(SECONDS / 2, publishers[2].kill).start()
        print(f"beside the other two: {rates(run)} fps")
        assert run.stats().streams[dying].frames.done
        assert [s.state for s in run.stats().streams.values()][2:] == ["reconnecting"] * 2
    for publisher in publishers:
        publisher.kill()


def resources() -> str:
    time.sleep(0.5)
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads, files = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
    return (
        f"{threads} threads, {files} descriptors, {pages * os.sysconf('SC_PAGESIZE') / 1e6:.1f} MB"
    )


def churn(server: MediaServer, folder: Path) -> None:
    """Add, lose, regain and remove cameras, ten at a time, each under a new name."""
    video = clip(folder, 15)

    def all_are(names: list[str], wanted) -> None:
        eventually(lambda: all(wanted(run.stats().streams[name]) for name in names))

    with graph().run() as run:
        threading.Thread(target=run.wait).start()
        print(f"before any camera: {resources()}")
        publisher = server.publish(video)
        for cycle in range(0, WARM_UP + CYCLES, AT_ONCE):
            if cycle == WARM_UP:
                print(f"after {WARM_UP} cycles to warm up: {resources()}")
            names = [run.add_stream(server.url()) for _ in range(AT_ONCE)]
            all_are(names, lambda stream: stream.frames.done)
            publisher.kill()
            all_are(names, lambda stream: stream.state == "reconnecting")
            publisher = server.publish(video)
            all_are(names, lambda stream: stream.state == "running")
            for name in names:
                run.remove_stream(name)
        print(f"after {CYCLES} more: {resources()}")


def interrupt(server: MediaServer, folder: Path) -> None:
    """From Ctrl-C to the command's exit, with a hung camera and a stuck node."""
    (folder / "stuck.py").write_text("import time\ndef node(frame): time.sleep(60)")
    (file := folder / "g.yaml").write_text("nodes: {a: {use: decode}, b: {use: 'stuck:node'}}")
    line = command_line("run", file, server.url(), "--out", folder / "run")
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        evidence = folder / "run/evidence.jsonl"
        eventually(lambda: evidence.exists() and "superseded" in evidence.read_text())
        server.process.freeze()
        time.sleep(0.5)
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
        print(f"exit {process.wait()}, {time.perf_counter() - start:.2f} s after Ctrl-C")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job passes on "ignore"
    logging.getLogger("flowlane").disabled = True
    with tempfile.TemporaryDirectory() as scratch:
        media = MediaServer(Path(scratch))
        try:
            media.start()
            for part in (isolation, churn, interrupt):
                part(media, Path(scratch))
        finally:
            media.close()
