"""`flowlane run`."""

import itertools
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from flowlane import (
    Duration,
    FlowlaneError,
    Graph,
    GraphError,
    OutputError,
    Run,
    Stream,
    StreamError,
    Summary,
)
from flowlane.config import ConfigError, Text, convert, plugin_names
from flowlane_cli.common import (
    Exit,
    GraphArgument,
    JsonOption,
    ModelOption,
    SetOption,
    console,
    load_graph,
    print_error,
    print_json,
    refusing_bad_input,
)
from flowlane_graphs import SAMPLE_CLIP


def run(
    graph: GraphArgument,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]...",
            help="Videos, images, folders, patterns, URLs, webcams, or - for standard input.",
        ),
    ] = None,
    model: ModelOption = None,
    settings: SetOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder; by default runs/<time>.")
    ] = None,
    resume: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Carry on the run in this folder, from the same sources."),
    ] = None,
    realtime: Annotated[bool, typer.Option("--realtime", help="Play files as cameras.")] = False,
    max_latency: Annotated[
        str | None,
        typer.Option(metavar="SECONDS", help="Drop live frames older than this, such as 200ms."),
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Stop reading after this long.")
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The thread budget; by default all cores."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a graph, and write its results, evidence and summary."""
    from flowlane_cli.display import log_warnings_to, print_summary

    with refusing_bad_input():
        seconds = _seconds("--duration", duration)
        if resume and out and resume.resolve() != out.resolve():
            raise GraphError("--resume writes to the folder that it names; leave --out out")
        loaded = load_graph(graph, model, settings)
        streams = list(map(Stream, sources or ())) or _usual_streams(graph, loaded)
        if realtime:
            streams = [replace(stream, realtime=True) for stream in streams]
        if max_latency is not None:
            limit = _seconds("--max-latency", max_latency)
            streams = [replace(stream, max_latency=limit) for stream in streams]
        folder = resume or out or _new_folder()
        try:
            job = loaded.run(*streams, out=folder, resume=bool(resume), threads=threads)
        except FlowlaneError:
            _clear_away(folder, is_ours=not (resume or out), has_files=False)
            raise

    is_alone = len(streams) == 1 and not os.path.isdir(streams[0].source)
    log_warnings_to(console(stderr=True), of_failed_streams=not is_alone)
    error, code = _follow(job, seconds)
    stats = job.stats()
    if stats.frames.read or not code:
        if as_json:
            print_json({**stats.to_dict(), "out": str(folder)})
        else:
            print_summary(stats, folder, console(stderr=False))
    elif resume is None:
        has_files = isinstance(error, StreamError) and bool(stats.streams)
        _clear_away(folder, is_ours=out is None, has_files=has_files)
    if error is not None:
        print_error(error)
    _exit(code)


def _follow(job: Run, seconds: float | None) -> tuple[FlowlaneError | None, int]:
    from flowlane_cli.display import showing_progress

    signal.signal(signal.SIGTERM, lambda *_: job.close())
    timer = threading.Timer(seconds or 0, job.close)
    has_opened = False
    try:
        with showing_progress(job, console(stderr=True)), job:
            has_opened = True
            if seconds is not None:
                timer.start()
            job.wait()
    except KeyboardInterrupt:
        return None, Exit.INTERRUPTED
    except FlowlaneError as error:
        is_bad_input = not has_opened or _nothing_opened(error, job.stats())
        return error, Exit.BAD_INPUT if is_bad_input else Exit.FAILED
    finally:
        timer.cancel()
    return None, 0


def _nothing_opened(error: FlowlaneError, stats: Summary) -> bool:
    return isinstance(error, StreamError) and not stats.frames.read


def _seconds(flag: str, duration: str | None) -> float | None:
    try:
        return None if duration is None else float(convert(Text(duration), Duration))
    except ConfigError as error:
        raise GraphError(f"{flag}: {error}") from None


def _usual_streams(name: str, graph: Graph) -> list[Stream]:
    if graph.streams:
        return graph.streams
    if name in plugin_names("graph") and not os.path.isfile(name):
        return [Stream(SAMPLE_CLIP)]
    raise GraphError(f"{name} lists no streams, so give a source: flowlane run {name} VIDEO")


def _new_folder() -> Path:
    """Made here and now, so that two runs started in one second get one each."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
    try:
        Path("runs").mkdir(exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (folder := Path("runs", next(names))).mkdir()
                return folder
    except OSError as error:
        raise OutputError(f"cannot make a folder in 'runs': {error.strerror}; use --out") from None


def _clear_away(folder: Path, *, is_ours: bool, has_files: bool) -> None:
    """A run that read nothing leaves nothing, so the corrected command can use the same folder."""
    with suppress(OSError):
        for name in ("results.jsonl", "evidence.jsonl", "summary.json") if has_files else ():
            (folder / name).unlink()
        if is_ours:
            folder.rmdir()
            folder.parent.rmdir()


def _exit(code: int) -> None:
    if any(thread.name.startswith("flowlane") for thread in threading.enumerate()):
        # An abandoned thread is still in native code, and could crash the interpreter's teardown.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    raise typer.Exit(code)
