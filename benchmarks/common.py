"""Interleaved rounds, so that a noisy machine weighs on every contender alike."""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path


def arguments(description: str | None, *, detector: bool, rounds: int = 5) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if detector:
        parser.add_argument("model", help="YOLOX-nano as ONNX, 416x416")
        parser.add_argument("video")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            figures[name].append(contenders[name]())
    return figures


def spread(values: list[float], digits: int = 1) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(figures: Mapping[str, list[float]], unit: str, over: str, under: str) -> None:
    """Medians with their range, and the ratio within each round."""
    for name, values in figures.items():
        print(f"{name:<28}{spread(values)} {unit}")
    ratios = [a / b for a, b in zip(figures[over], figures[under], strict=True)]
    print(f"{'ratio':<28}{spread(ratios, 2)}")


def peak_megabytes(*command: object) -> float:
    """The largest resident size of one `flowlane` command."""
    line = [sys.executable, "-m", "flowlane_cli", *map(str, command)]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def resident_megabytes(pid: int) -> float:
    with open(f"/proc/{pid}/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def repeat(video: str, path: Path, times: int) -> None:
    import av  # only here, as the GPU checks run without it

    with av.open(video) as source, av.open(str(path), "w") as target:
        track = source.streams.video[0]
        copy = target.add_stream_from_template(track)
        for number in range(times):
            source.seek(0)
            for packet in source.demux(track):
                if packet.dts is not None:
                    packet.pts += number * track.duration
                    packet.dts += number * track.duration
                    packet.stream = copy
                    target.mux(packet)
