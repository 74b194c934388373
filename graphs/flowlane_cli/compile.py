"""`flowlane compile`."""

from pathlib import Path
from typing import Annotated

import typer

from flowlane_cli.arguments import (
    JsonOption,
    OverwriteOption,
    ShapeOption,
    WithOption,
    input_shapes,
    pairs,
)
from flowlane_cli.terminal import print_json, refusing_bad_input, visible


def compile(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, card or name.")],
    provider: Annotated[str, typer.Option(metavar="NAME", help="What to compile it for.")] = "cpu",
    options: WithOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default MODEL.PROVIDER.*, here.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, max=4096, help="The largest batch to run.")] = 1,
    shapes: ShapeOption = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="How far its outputs may be from the source's.")
    ] = 0.02,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compile a model once, check it against its source, and write a file that stands alone."""
    from flowlane_nodes import compile_model

    with refusing_bad_input():
        choice = {"use": provider, "with": pairs("--with", options)}
        made = compile_model(
            model,
            choice,
            out=out,
            batch=batch,
            shapes=input_shapes(shapes),
            tolerance=tolerance,
            overwrite=overwrite,
        )
    if as_json:
        print_json(made._asdict())
    else:
        print(
            visible(
                f"wrote {made.path}; its outputs are within {made.difference:.2g} of the source's"
            )
        )
