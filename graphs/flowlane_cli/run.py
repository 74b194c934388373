"""`flowlane run`."""

import itertools
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from flowlane import (
    FlowlaneError,
    Graph,
    GraphError,
    OutputError,
    Run,
    Stream,
    StreamError,
    Summary,
)
from flowlane.config import plugin_names
from flowlane_cli.arguments import (
    GraphArgument,
    JsonOption,
    ModelOption,
    SetOption,
    ThreadsOption,
    load_graph,
    seconds,
)
from flowlane_cli.closing import closing_after
from flowlane_cli.inferedge.jetson import Jetson
from flowlane_cli.inferedge.options import ClocksOption, PowerModeOption, TegrastatsOption
from flowlane_cli.metrics import serving_metrics
from flowlane_cli.terminal import Exit, console, print_error, print_json, refusing_bad_input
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
    loop: Annotated[bool, typer.Option("--loop", help="Start files again at their end.")] = False,
    max_latency: Annotated[
        str | None,
        typer.Option(metavar="SECONDS", help="Drop live frames older than this, such as 200ms."),
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Stop reading after this long.")
    ] = None,
    threads: ThreadsOption = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="PORT", help="Serve Prometheus metrics.")
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to serve them on.")
    ] = "127.0.0.1",
    power_mode: PowerModeOption = None,
    jetson_clocks: ClocksOption = None,
    tegrastats: TegrastatsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a graph, and write its results, evidence and summary."""
    from flowlane_cli.display import log_warnings_to, print_summary

    resources, jetson = ExitStack(), Jetson(power_mode, jetson_clocks, tegrastats)
    with refusing_bad_input():
        length = None if duration is None else seconds("--duration", duration)
        if resume and out and resume.resolve() != out.resolve():
            raise GraphError("--resume writes to the folder that it names; leave --out out")
        loaded = load_graph(graph, model, settings)
        streams = list(map(Stream, sources or ())) or _usual_streams(graph, loaded)
        if realtime:
            streams = [replace(stream, realtime=True) for stream in streams]
        if loop:
            streams = [replace(stream, loop=True) for stream in streams]
        if max_latency is not None:
            limit = seconds("--max-latency", max_latency)
            streams = [replace(stream, max_latency=limit) for stream in streams]
        folder = resume or out or _new_folder()
        try:
            job = loaded.run(*streams, out=folder, resume=bool(resume), threads=threads)
            if metrics_port is not None:
                port = resources.enter_context(serving_metrics(job, metrics_host, metrics_port))
                console(stderr=True).print(f"metrics at http://{metrics_host}:{port}/metrics")
        except FlowlaneError:
            _clear_away(folder, is_ours=not (resume or out), has_files=False)
            raise

    is_alone = len(streams) == 1 and not os.path.isdir(streams[0].source)
    log_warnings_to(console(stderr=True), of_failed_streams=not is_alone)
    with resources:
        error, code = _follow(job, length)
    stats = job.stats()
    if stats.frames.read or not code:
        with refusing_bad_input():
            jetson.record_in(folder)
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


def _follow(job: Run, length: float | None) -> tuple[FlowlaneError | None, int]:
    from flowlane_cli.display import showing_progress

    signal.signal(signal.SIGTERM, lambda *_: job.close())
    has_opened = False
    try:
        with showing_progress(job, console(stderr=True)), job:
            has_opened = True
            with closing_after(length, job):
                job.wait()
    except KeyboardInterrupt:
        return None, Exit.INTERRUPTED
    except FlowlaneError as error:
        is_bad_input = not has_opened or _nothing_opened(error, job.stats())
        return error, Exit.BAD_INPUT if is_bad_input else Exit.FAILED
    return None, 0


def _nothing_opened(error: FlowlaneError, stats: Summary) -> bool:
    return isinstance(error, StreamError) and not stats.frames.read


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
