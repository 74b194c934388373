"""`flowlane export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import flowlane
from flowlane_cli.arguments import JsonOption, OverwriteOption, RunArgument
from flowlane_cli.files import refuse_to_replace
from flowlane_cli.terminal import print_json, refusing_bad_input, visible


class Table(StrEnum):
    results = "results"
    evidence = "evidence"
    events = "events"


def export(
    folder: RunArgument,
    table: Annotated[Table, typer.Option(help="Which rows.")] = Table.results,
    output: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this output of the results.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default TABLE.csv in the run's folder.")
    ] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a run's results, evidence or events as CSV."""
    path = out or folder / f"{table}.csv"
    with refusing_bad_input():
        run = flowlane.read(folder)
        refuse_to_replace(path, overwrite)
        rows = run.to_csv(path, table.value, output=output)
    if as_json:
        print_json({"files": [path], "rows": rows})
    else:
        print(visible(f"wrote {rows} rows to {path}"))
