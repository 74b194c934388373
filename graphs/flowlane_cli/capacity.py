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
    share,
)
from flowlane_cli.terminal import (
    Exit,
    console,
    print_json,
    print_table,
    refusing_bad_input,
    visible,
)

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
    from flowlane_cli.display import log_warnings_to
    from flowlane_cli.searching.cameras import search
    from flowlane_cli.searching.trial import Trial, check_source, measure, positive_seconds

    def run(cameras: int, length: float) -> Trial:
        console(stderr=True).print(f"trying {cameras} for {length:g} s")
        names = (f"camera-{number}" for number in range(cameras))
        streams = [Stream(source, name=name, realtime=True, loop=True) for name in names]
        return measure(loaded, streams, length)

    log_warnings_to(console(stderr=True), of_failed_streams=False)
    attempts: list[Attempt] = []
    is_interrupted = False
    with refusing_bad_input():
        limit_ms = 1000 * positive_seconds("--p99", p99)
        loss = share("--max-drops", max_drops, most=1)
        length = positive_seconds("--duration", duration)
        check_source(source)
        loaded = load_graph(graph, model, settings)
        loaded.threads = threads or loaded.threads
        try:
            for attempt in search(run, length, limit_ms, loss, max_cameras):
                attempts.append(attempt)
        except KeyboardInterrupt:
            is_interrupted = True
    answer = next((a.cameras for a in attempts if a.is_confirming and a.holds), 0)
    if as_json:
        found = {"cameras": None if is_interrupted else answer, "interrupted": is_interrupted}
        limits = {"p99_ms": limit_ms, "max_drops": loss}
        print_json({**found, **limits, "trials": list(map(_figures, attempts))})
    elif attempts:
        head = ["cameras", "seconds", "fps each", "p99 ms", "lost", "busiest", ""]
        print_table(head, map(_row, attempts))
        for attempt in (attempt for attempt in attempts if attempt.trial.failure):
            print(visible(f"with {_cameras(attempt.cameras)}, {attempt.trial.failure}"))
        if is_interrupted:
            print("interrupted, so no count is confirmed")
        else:
            count = f"{_cameras(answer)}{' or more' * (answer == max_cameras)}"
            print(f"{count} within a p99 of {limit_ms:g} ms and {100 * loss:g}% of frames lost")
            if not answer:
                print(_advice(attempts[-1], loss))
    if is_interrupted or not answer:
        raise typer.Exit(Exit.INTERRUPTED if is_interrupted else Exit.FAILED)


def _cameras(count: int) -> str:
    return f"{count} camera{'s' * (count != 1)}"


def _advice(last: "Attempt", loss: float) -> str:
    if last.trial.failed > loss / 2:  # more than a confirming trial may lose
        return "Mend that failure first: it alone is enough to rule out one camera."
    return "Take fewer frames with decode's `fps`, or see what `flowlane tune` finds."


def _figures(attempt: "Attempt") -> dict[str, Any]:
    trial = attempt.trial
    return {
        "cameras": attempt.cameras,
        "seconds": attempt.seconds,
        "confirming": attempt.is_confirming,
        "fps": trial.fps,
        "p99_ms": trial.p99_ms if math.isfinite(trial.p99_ms) else None,
        "lost": trial.lost,
        "failure": trial.failure,
        "bottleneck": trial.bottleneck,
        "holds": attempt.holds,
    }


def _row(attempt: "Attempt") -> list[str]:
    trial = attempt.trial
    words = ("too close", "confirmed") if attempt.is_confirming else ("fails", "holds")
    figures = f"{trial.fps / attempt.cameras:.1f}", f"{trial.p99_ms:.1f}", f"{trial.lost:.1%}"
    outcome = trial.bottleneck or "", words[attempt.holds]
    return [str(attempt.cameras), f"{attempt.seconds:g}", *figures, *outcome]
