"""`flowlane tune`."""

import math
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flowlane
from flowlane import FlowlaneError, GraphError, Stream
from flowlane.config import find_plugin
from flowlane_cli.arguments import (
    ClipArgument,
    GraphArgument,
    JsonOption,
    ModelOption,
    OverwriteOption,
    SetOption,
    given_params,
)
from flowlane_cli.files import refuse_to_replace, write_file
from flowlane_cli.terminal import (
    Exit,
    console,
    print_json,
    print_table,
    refusing_bad_input,
    visible,
)

if TYPE_CHECKING:
    from flowlane_cli.searching.graph_file import Settings
    from flowlane_cli.searching.settings import Attempt, Search

_TRIALS = 20  # about as many as the budget is shared among
_TRIAL_SECONDS = 0.5, 10.0


def tune(
    graph: GraphArgument,
    source: ClipArgument,
    p99: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Stay within this latency: 100ms.")
    ] = None,
    budget: Annotated[str, typer.Option(metavar="SECONDS", help="How long to search.")] = "2m",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default GRAPH.tuned.yaml.")
    ] = None,
    overwrite: OverwriteOption = False,
    model: ModelOption = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search providers, lanes, batches and threads, and write the graph with the best of them."""
    from flowlane_cli.display import log_warnings_to
    from flowlane_cli.searching.graph_file import GraphFile
    from flowlane_cli.searching.settings import Search
    from flowlane_cli.searching.trial import Trial, check_source, measure, positive_seconds

    def run(changes: "Settings") -> Trial:
        console(stderr=True).print(visible(f"trying {_described(changes)}"))
        write_file(draft, file.text(changes))  # so that what is tried is what will be written
        try:
            try:
                loaded = flowlane.load(draft)
            finally:
                draft.unlink()
            return measure(loaded, [Stream(source, loop=True)], length)
        except FlowlaneError as error:
            if draft.name not in str(error):
                raise
            place = rf"{re.escape(str(draft))}(:[0-9]+)?"  # its lines are not the original's
            raise GraphError(re.sub(place, lambda _: graph, str(error))) from None

    log_warnings_to(console(stderr=True), of_failed_streams=False)
    attempts: list[Attempt] = []
    is_interrupted = False
    with refusing_bad_input():
        limit_ms = None if p99 is None else 1000 * positive_seconds("--p99", p99)
        total, params = positive_seconds("--budget", budget), given_params(model, settings)
        length = min(max(total / _TRIALS, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
        search = Search(run, limit_ms, time.monotonic() + total)
        check_source(source)
        flowlane.load(graph, **params)
        original, path = _paths(graph, out)
        if path.exists() and path.samefile(original):
            raise GraphError(f"--out is {graph} itself, which is never changed; give another name")
        refuse_to_replace(path, overwrite)
        file = GraphFile(original, params, path.absolute().parent)
        draft = path.with_name(f".{os.getpid()}.{path.name}")
        try:
            for attempt in search.attempts():
                attempts.append(attempt)
        except KeyboardInterrupt:
            if not attempts:
                raise typer.Exit(Exit.INTERRUPTED) from None
            is_interrupted = True
        obstacle = _obstacle(search, limit_ms)
        if obstacle is None:
            write_file(path, file.text(search.best))

    best, first = search.figures(search.best), search.figures({})
    if as_json:
        ending = {"out": None if obstacle else path, "interrupted": is_interrupted}
        found = {"settings": _named(search.best), "fps": best.fps, "baseline_fps": first.fps}
        print_json({**ending, **found, "trials": [*map(_figures, attempts)]})
    else:
        print_table(["settings", "fps", "p99 ms", ""], map(_row, attempts))
        if best.fps and best.failed < 1:
            text = f"{_described(search.best)}: {best.fps:.1f} fps, p99 {best.p99_ms:.1f} ms"
            print(visible(f"best is {text}; the graph as given makes {first.fps:.1f} fps"))
            if best.failure:
                print(visible(f"with those settings, {best.failure}"))
        if is_interrupted:
            print("interrupted before the search ended")
        elif not search.is_exhausted:
            print("the budget ran out before the search did")
        print(visible(f"nothing was written, since {obstacle}" if obstacle else f"wrote {path}"))
    if is_interrupted or obstacle:
        raise typer.Exit(Exit.INTERRUPTED if is_interrupted else Exit.FAILED)


def _obstacle(search: "Search", limit_ms: float | None) -> str | None:
    """Return why even the best settings are not worth writing, or None."""
    best = search.figures(search.best)
    if best.failed == 1 or not best.fps:
        return best.failure or "no frame was done within a trial; raise --budget"
    return None if best.p99_ms <= (limit_ms or math.inf) else "no settings met the latency limit"


def _paths(graph: str, out: Path | None) -> tuple[Path, Path]:
    if not os.path.isfile(graph):
        return Path(find_plugin("graph", graph)), out or Path(f"{graph}.tuned.yaml")
    original = Path(graph)
    path = out or original.with_suffix(".tuned.yaml")
    if path.absolute().parent.resolve() != original.absolute().parent.resolve():
        raise GraphError(f"--out must be beside {graph}, since a graph's paths start at its file")
    return original, path


def _named(changes: "Settings") -> dict[str, Any]:
    return {f"{node}.{key}" if node else key: value for (node, key), value in changes.items()}


def _described(changes: "Settings") -> str:
    return " ".join(f"{k}={v}" for k, v in _named(changes).items()) or "the graph as given"


def _figures(attempt: "Attempt") -> dict[str, Any]:
    trial = attempt.trial
    figures = {"fps": trial.fps, "p99_ms": trial.p99_ms} if trial and trial.fps else {}
    problems = {"error": attempt.error, "failure": trial.failure if trial else None}
    return {"settings": _named(attempt.settings), **figures, **problems}


def _row(attempt: "Attempt") -> list[str]:
    trial = attempt.trial
    figures = (f"{trial.fps:.1f}", f"{trial.p99_ms:.1f}") if trial else ("", "")
    problem = trial.failure if trial else attempt.error
    return [_described(attempt.settings), *figures, problem or ""]
