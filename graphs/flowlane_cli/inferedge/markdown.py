"""Markdown reports of InferEdge's results, whoever wrote those."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from flowlane_cli.inferedge.documents import Invalid, Side, Word, checked, read_object


class _Tegrastats(Struct):
    """A result's summary of a tegrastats log."""

    status: str = "not_provided"
    sample_count: int = 0
    ram_used_mb_avg: float = 0
    ram_used_mb_max: float = 0
    max_temp_c: float = 0
    max_temp_name: str = ""
    vdd_in_mw_avg: float = 0
    vdd_in_mw_max: float = 0


class _Jetson(Struct):
    """A result's Jetson evidence."""

    power_mode: str = "unknown"
    jetson_clocks: str = "unknown"
    tegrastats_summary: _Tegrastats = field(default_factory=_Tegrastats)


class _Calls(Struct):
    """A result's counts of warm-up and timed calls."""

    warmup: int | None = None
    runs: int | None = None


class Result(Struct):
    """An InferEdge result. Lab's older ones lack much that Runtime's have."""

    engine_backend: Word
    device_name: Word
    precision: Word
    batch: Side
    height: Side
    width: Side
    mean_ms: float
    p99_ms: float
    timestamp: Word
    compare_key: Word
    p50_ms: float | None = None
    p95_ms: float | None = None
    fps_value: float | None = None
    status: str = "success"
    run_config: _Calls = field(default_factory=_Calls)
    jetson_evidence: _Jetson = field(default_factory=_Jetson)


def read_result(path: Path) -> Result:
    data = read_object(path)
    return checked(data.get("runtime_result", data), Result, path)


def one_result(result: Result) -> str:
    parts = [f"# Benchmark of {_text(result.compare_key)}"]
    parts += ["## Set-up", _table(["Setting", "Value"], _set_up(result).items())]
    parts += ["## Figures", _table(["Figure", "Value"], _figures(result).items())]
    return "\n\n".join([*parts, "The rate is 1000 / mean, whatever the batch.\n"])


def two_power_modes(old: Result, new: Result) -> str:
    for what in ("compare_key", "engine_backend", "device_name"):
        if (first := getattr(old, what)) != (second := getattr(new, what)):
            raise Invalid(f"these results are not alike: {what} is '{first}' and '{second}'")
    modes = [result.jetson_evidence.power_mode for result in (old, new)]
    before, after = _figures(old), _figures(new)
    changes = [
        [name, before.get(name), after.get(name), *_change(before.get(name), after.get(name))]
        for name in {**before, **after}
    ]
    settings = zip(_set_up(old), _set_up(old).values(), _set_up(new).values(), strict=True)
    closing = "The power modes differ, so this describes the machine, and is no regression test."
    if modes[0] == modes[1] or "unknown" in modes:
        closing = "These results do not state two different power modes."
    parts = [f"# {_text(old.compare_key)} at {_text(modes[0])} and {_text(modes[1])}"]
    parts += ["## Set-up", _table(["Setting", "Baseline", "Candidate"], settings)]
    parts += ["## Figures", _table(["Figure", *modes, "Change", "%"], changes)]
    return "\n\n".join([*parts, f"{closing}\n"])


def _set_up(result: Result) -> dict[str, Any]:
    jetson = result.jetson_evidence
    log = jetson.tegrastats_summary
    return {
        "Status": result.status,
        "Backend": f"{result.engine_backend} on {result.device_name}",
        "Precision": result.precision,
        "Input": f"batch {result.batch}, {result.width}x{result.height}",
        "Warm-up calls": result.run_config.warmup,
        "Timed calls": result.run_config.runs,
        "Power mode": jetson.power_mode,
        "jetson_clocks": jetson.jetson_clocks,
        "tegrastats": f"{log.status}, {log.sample_count} samples",
        "Hottest sensor": log.max_temp_name,
        "Time": result.timestamp,
    }


def _figures(result: Result) -> dict[str, float]:
    figures = {f"{key} ms": getattr(result, f"{key}_ms") for key in ("mean", "p50", "p95", "p99")}
    log = result.jetson_evidence.tegrastats_summary
    sampled = {  # a zero stands for a value that the log lacks
        "mean RAM, MB": log.ram_used_mb_avg,
        "peak RAM, MB": log.ram_used_mb_max,
        "peak temperature, °C": log.max_temp_c,
        "mean power, mW": log.vdd_in_mw_avg,
        "peak power, mW": log.vdd_in_mw_max,
    }
    figures |= {"calls a second": result.fps_value} | {k: v for k, v in sampled.items() if v}
    return {name: value for name, value in figures.items() if value is not None}


def _change(old: float | None, new: float | None) -> tuple[str, str]:
    if not old or new is None:
        return "", ""
    return f"{new - old:+.3f}", f"{100 * (new / old - 1):+.2f}"


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [map(_text, head), ["---"] * len(head), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(value: Any) -> str:
    if value is None or isinstance(value, float):
        return "" if value is None else f"{value:.3f}"
    line = "".join(c if c.isprintable() else " " for c in str(value))
    # An underscore inside a word means nothing to Markdown, and keys are full of them.
    return re.sub(r"[\\`*\[\]<>|&~#$]|(?<!\w)_+|_+(?!\w)", lambda m: "\\" + "\\".join(m[0]), line)
