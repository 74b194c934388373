"""`flowlane capacity`."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flowlane import Stream
from flowlane_cli.arguments import (
    ClipArgument,
    GraphArgument,
    JsonOption,
    ModelOption,
    SetOption,
    ThreadsOption,
    load_graph,
    seconds,
    share,
)
from flowlane_cli.terminal import Exit, console, print_json, print_table, refusing_bad_input

if TYPE_CHECKING:
    from flowlane_cli.searching.cameras import Attempt


def capacity(
    graph: GraphArgument,
    source: ClipArgument,
    p99: Annotated[str, typer.Option(metavar="SECONDS", help="The latency limit: 100ms.")],
    max_drops: Annotated[
        str, typer.Option(metavar="PERCENT", help="The share of frames that may be lost.")
    ] = "1%",
    duration: Annotated[str, typer.Option(metavar="SECONDS", help="Of each trial.")] = "10s",
    max_cameras: Annotated[int, typer.Option(min=1, metavar="N", help="Try no more.")] = 256,
    model: ModelOption = None,
    settings: SetOption = None,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the most cameras like SOURCE that this machine holds within a latency limit."""
    from flowlane_cli.searching.cameras import search
    from flowlane_cli.searching.trial import Trial, check_source, measure

    def run(cameras: int, length: float) -> Trial:
        console(stderr=True).print(f"trying {cameras} for {length:g} s")
        names = (f"camera-{number}" for number in range(cameras))
        streams = [Stream(source, name=name, realtime=True, loop=True) for name in names]
        return measure(loaded, streams, length)

    with refusing_bad_input():
        limit_ms, loss = 1000 * seconds("--p99", p99), share("--max-drops", max_drops, most=1)
        length = seconds("--duration", duration)
        check_source(source)
        loaded = load_graph(graph, model, settings)
        loaded.threads = threads or loaded.threads
        attempts = list(search(run, length, limit_ms, loss, max_cameras))
    last = attempts[-1]
    answer = last.cameras if last.is_confirming and last.holds else 0
    if as_json:
        limits = {"p99_ms": limit_ms, "max_drops": loss}
        print_json({"cameras": answer, **limits, "trials": list(map(_figures, attempts))})
    else:
        head = ["cameras", "seconds", "fps each", "p99 ms", "lost", "busiest", ""]
        print_table(head, map(_row, attempts))
        found = f"{answer} camera{'s' * (answer != 1)}{' or more' * (answer == max_cameras)}"
        print(f"{found} within a p99 of {limit_ms:g} ms and {100 * loss:g}% of frames lost")
        if not answer:
            print("Take fewer frames with decode's `fps`, or see what `flowlane tune` finds.")
    if not answer:
        raise typer.Exit(Exit.FAILED)


def _figures(attempt: "Attempt") -> dict[str, Any]:
    trial = attempt.trial
    return {
        "cameras": attempt.cameras,
        "seconds": attempt.seconds,
        "confirming": attempt.is_confirming,
        "fps": trial.fps,
        "p99_ms": trial.p99_ms if math.isfinite(trial.p99_ms) else None,
        "lost": trial.lost,
        "bottleneck": trial.bottleneck,
        "holds": attempt.holds,
    }


def _row(attempt: "Attempt") -> list[str]:
    trial = attempt.trial
    words = ("too close", "confirmed") if attempt.is_confirming else ("fails", "holds")
    figures = f"{trial.fps / attempt.cameras:.1f}", f"{trial.p99_ms:.1f}", f"{trial.lost:.1%}"
    outcome = trial.bottleneck or "", words[attempt.holds]
    return [str(attempt.cameras), f"{attempt.seconds:g}", *figures, *outcome]
