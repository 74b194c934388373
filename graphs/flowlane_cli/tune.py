"""`flowlane tune`."""

import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flowlane
from flowlane import GraphError, Stream
from flowlane.config import find_plugin
from flowlane_cli.arguments import (
    ClipArgument,
    GraphArgument,
    JsonOption,
    ModelOption,
    OverwriteOption,
    SetOption,
    given_params,
    seconds,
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
    from flowlane_cli.searching.settings import Attempt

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
    from flowlane_cli.searching.graph_file import GraphFile
    from flowlane_cli.searching.settings import Search
    from flowlane_cli.searching.trial import Trial, check_source, measure

    def run(changes: "Settings") -> Trial:
        console(stderr=True).print(visible(f"trying {_described(changes)}"))
        write_file(draft, file.text(changes))  # so that what is tried is what will be written
        try:
            loaded = flowlane.load(draft)
        finally:
            draft.unlink()
        return measure(loaded, [Stream(source, loop=True)], length)

    with refusing_bad_input():
        limit_ms = None if p99 is None else 1000 * seconds("--p99", p99)
        total, params = seconds("--budget", budget), given_params(model, settings)
        length = min(max(total / _TRIALS, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
        search = Search(run, limit_ms, time.monotonic() + total)
        check_source(source)
        flowlane.load(graph, **params)
        original, path = _paths(graph, out)
        refuse_to_replace(path, overwrite)
        file = GraphFile(original, params, path.absolute().parent)
        draft = path.with_name(f".{os.getpid()}.{path.name}")
        attempts = list(search.attempts())
        (fps, worst), (first_fps, _) = search.figures(search.best), search.figures({})
        holds = bool(fps) and worst <= (limit_ms or math.inf)
        if holds:
            write_file(path, file.text(search.best))

    if as_json:
        best = {"settings": _named(search.best), "fps": fps, "baseline_fps": first_fps}
        print_json({"out": path if holds else None, **best, "trials": [*map(_figures, attempts)]})
    else:
        print_table(["settings", "fps", "p99 ms", ""], map(_row, attempts))
        best_text = f"{_described(search.best)}: {fps:.1f} fps, p99 {worst:.1f} ms"
        print(visible(f"best is {best_text}; the graph as given makes {first_fps:.1f} fps"))
        if not search.is_exhausted:
            print("the budget ran out before the search did")
        print(
            visible(f"wrote {path}") if holds else "nothing met the limit, so nothing was written"
        )
    if not holds:
        raise typer.Exit(Exit.FAILED)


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
    return {"settings": _named(attempt.settings), **figures, "error": attempt.error}


def _row(attempt: "Attempt") -> list[str]:
    trial = attempt.trial
    figures = (f"{trial.fps:.1f}", f"{trial.p99_ms:.1f}") if trial else ("", "")
    return [_described(attempt.settings), *figures, attempt.error or ""]
