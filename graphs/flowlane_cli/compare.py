"""`flowlane compare`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from flowlane_cli.arguments import JsonOption, share
from flowlane_cli.terminal import Exit, print_json, print_table, refusing_bad_input, visible

if TYPE_CHECKING:
    from flowlane_cli.comparing.checks import Check

_RUNS = "a run's folder, a folder of repeated runs, or a quoted pattern."


class Topic(StrEnum):
    """A check that --skip can leave out."""

    throughput = "throughput"
    latency = "latency"
    agreement = "agreement"


def compare(
    baseline: Annotated[str, typer.Argument(metavar="A", help=f"The baseline: {_RUNS}")],
    candidate: Annotated[str, typer.Argument(metavar="B", help=f"The candidate: {_RUNS}")],
    max_slowdown: Annotated[
        str, typer.Option(metavar="PERCENT", help="How far the frame rate may fall.")
    ] = "10%",
    max_latency_rise: Annotated[
        str, typer.Option(metavar="PERCENT", help="How far p50 and p99 may rise.")
    ] = "25%",
    min_agreement: Annotated[
        str, typer.Option(metavar="PERCENT", help="The share of detections that must match.")
    ] = "95%",
    iou: Annotated[
        float, typer.Option(min=0.01, max=1, help="The overlap at which two boxes match.")
    ] = 0.5,
    skip: Annotated[list[Topic] | None, typer.Option(help="Leave a check out.")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 when it is inconclusive, too.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Say whether B is slower than A, or finds other things. It exits 1 on a regression."""
    from flowlane_cli.comparing import checks, sides

    with refusing_bad_input():
        slowdown = share("--max-slowdown", max_slowdown, most=1)
        rise = share("--max-latency-rise", max_latency_rise)
        least = share("--min-agreement", min_agreement, most=1)
        old, new = sides.runs_at(baseline), sides.runs_at(candidate)
        for run in (*old[1:], *new):
            sides.pair_streams(old[0], run)
        found = list(checks.ending(old, new))
        if Topic.throughput not in (skip or ()):
            found.append(checks.throughput(old, new, slowdown))
        if Topic.latency not in (skip or ()):
            found += checks.latency(old, new, rise)
        if Topic.agreement not in (skip or ()):
            found.append(checks.detections(old, new, least, iou))
        notes = [*sides.differences(old[0], new[0]), *sides.resumptions([*old, *new])]
    verdicts = {check.verdict for check in found}
    verdict = next((word for word in ("regression", "inconclusive") if word in verdicts), "pass")
    if len(old) == len(new) == 1:
        notes.append("with one run a side, their noise is not known")
    if any(check.verdict == "inconclusive" and check.noise for check in found):
        notes.append("the noise could hide a regression; add runs, or --skip that check")
    if as_json:
        runs = {"baseline": [run.path for run in old], "candidate": [run.path for run in new]}
        listed = [check._asdict() for check in found]
        print_json({"verdict": verdict, **runs, "checks": listed, "notes": notes})
    else:
        head = ["check", f"A ({len(old)})", f"B ({len(new)})", "change", "limit", "noise", "", ""]
        print_table(head, map(_row, found))
        print(visible("\n".join([*(f"note: {note}" for note in notes), verdict])))
    if verdict == "regression" or (strict and verdict == "inconclusive"):
        raise typer.Exit(Exit.FAILED)


def _row(check: "Check") -> list[str]:
    old, new, figures = check.baseline, check.candidate, ["", "", ""]
    if old is not None and new is not None:
        figures = [f"{old:.1f}", f"{new:.1f}", f"{new / old - 1:+.1%}"]
    elif new is not None:
        figures[1] = f"{new:.1%}"
    shares = ["" if value is None else f"{value:.1%}" for value in (check.limit, check.noise)]
    return [check.name, *figures, *shares, check.verdict, check.detail]
