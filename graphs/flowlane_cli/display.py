"""A run on the terminal: its log, its progress and its closing table."""

import logging
import threading
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog
from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flowlane import Run, Summary
from flowlane_cli.common import print_trimmed, visible

_REDRAW_EVERY = 0.25
_LOG_LINE_EVERY = 10.0  # where there is no terminal to redraw
_FILES_SHOWN = 8


def log_warnings_to(console: Console) -> None:
    def show(_: object, level: str, entry: MutableMapping[str, Any]) -> Any:
        name = entry.pop("event")
        if name != "stream_end":  # the closing error says it
            details = visible(" ".join(f"{key}={value}" for key, value in entry.items()))
            console.print(
                Text.assemble((f"{level}: ", "yellow"), f"{name} {details}"), soft_wrap=True
            )
        raise structlog.DropEvent

    wrapper = structlog.make_filtering_bound_logger(logging.WARNING)
    structlog.configure(processors=[show], wrapper_class=wrapper)


@contextmanager
def showing_progress(run: Run, console: Console) -> Iterator[None]:
    """From a thread of its own, so that it moves while models load and when no result comes."""
    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task, over = bar.add_task("loading", total=None), threading.Event()

    def follow() -> None:
        while not over.wait(_REDRAW_EVERY if console.is_terminal else _LOG_LINE_EVERY):
            stats = run.stats()
            settled = stats.frames.done + stats.frames.dropped + stats.frames.failed
            total = _expected_frames(stats)
            text = f"{settled}{f' of {total}' if total else ''} frames, {stats.fps:.1f} fps"
            text = text if stats.seconds else "loading"
            bar.update(task, description=text, completed=settled, total=total, refresh=True)
            if not console.is_terminal:
                console.print(text)

    follower = threading.Thread(target=follow, name="progress", daemon=True)
    with bar:
        follower.start()
        try:
            yield
        finally:
            over.set()
            follower.join()


def _expected_frames(stats: Summary) -> int | None:
    total = 0
    for stream in stats.streams.values():
        has_ended = stream.state in ("finished", "stopped", "failed")
        if not has_ended and stream.expected_frames is None:
            return None
        total += max(stream.frames.read, 0 if has_ended else stream.expected_frames or 0)
    return total or None


def print_summary(stats: Summary, folder: Path, console: Console) -> None:
    frames, latency = stats.frames, stats.latency_ms
    rows = {
        "frames": f"{frames.read} read: {frames.done} done, {frames.dropped} dropped,"
        f" {frames.failed} failed",
        "speed": f"{stats.fps:.1f} fps over {stats.seconds:.1f} s",
    }
    if frames.done:
        figures = (f"{key} {getattr(latency, key):.1f}" for key in ("p50", "p90", "p95", "p99"))
        rows["latency"] = f"{', '.join(figures)} ms"
    if stats.providers:
        rows["provider"] = ", ".join(f"{name} ({node})" for node, name in stats.providers.items())
    if stats.bottleneck is not None:
        stage = stats.stages[stats.bottleneck]
        lanes = f"{stage.lanes} lane{'s' * (stage.lanes > 1)}"
        rows["bottleneck"] = (
            f"{stats.bottleneck}: {stage.busy:.0%} busy on {lanes},"
            f" {stage.work_ms.mean:.1f} ms a call"
        )
    names = sorted(path.name for path in folder.glob("*"))
    more = [f"and {len(names) - _FILES_SHOWN} more"] if names[_FILES_SHOWN:] else []
    rows["files"] = f"{folder}\n{', '.join(names[:_FILES_SHOWN] + more)}"
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for key, text in rows.items():
        table.add_row(key, visible(text))
    print_trimmed(table, console)
