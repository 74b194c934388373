"""The options that `bench` and `run` have for InferEdge's sake."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Precision(StrEnum):
    """A precision, as InferEdge names it."""

    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"
    unknown = "unknown"


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="InferEdge and Jetson")


ManifestOption = Annotated[
    Path | None, _option("Forge's manifest.json or metadata.json, for defaults.", "FILE")
]
PrecisionOption = Annotated[Precision | None, _option("What the model computes in.")]
PowerModeOption = Annotated[str | None, _option("Record the power mode, such as 15W.", "MODE")]
ClocksOption = Annotated[str | None, _option("Record jetson_clocks: on or off.", "STATE")]
TegrastatsOption = Annotated[Path | None, _option("Summarise this tegrastats log.", "FILE")]
