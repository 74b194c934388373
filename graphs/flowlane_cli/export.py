"""`flowlane export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import flowlane
from flowlane import OutputError
from flowlane_cli.arguments import JsonOption, OverwriteOption, RunArgument
from flowlane_cli.files import refuse_to_replace
from flowlane_cli.terminal import print_json, refusing_bad_input, visible, warn


class Table(StrEnum):
    """The rows that a CSV export holds."""

    results = "results"
    evidence = "evidence"
    events = "events"


class Format(StrEnum):
    """The format that `export` writes."""

    csv = "csv"
    coco = "coco"
    mot = "mot"


def export(
    folder: RunArgument,
    format: Annotated[Format, typer.Option(help="mot writes a folder of files.")] = Format.csv,
    table: Annotated[Table, typer.Option(help="Which rows, for CSV.")] = Table.results,
    only: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this output of the results.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, in the run's folder.")
    ] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a run's results, evidence or events as CSV, or its detections for COCO or MOT."""
    usual = {Format.csv: f"{table}.csv", Format.coco: "coco.json", Format.mot: "mot"}
    path = out or folder / usual[format]
    with refusing_bad_input():
        if format is not Format.csv and table is not Table.results:
            raise OutputError(f"--table {table} is for CSV; {format} holds only detections")
        run = flowlane.read(folder)
        if not run.is_whole:
            warn(f"some files of '{folder}' were deleted, so this covers only what is left")
        if format is Format.mot:
            for file in path.glob("*.txt"):
                refuse_to_replace(file, overwrite)
            rows = run.to_mot(path, output=only)
        else:
            refuse_to_replace(path, overwrite)
            if format is Format.coco:
                rows = run.to_coco(path, output=only)
            else:
                rows = run.to_csv(path, table.value, output=only)
    if as_json:
        print_json({"path": path, "rows": rows})
    else:
        print(visible(f"wrote {rows} rows to {path}"))
