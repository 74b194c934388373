"""`flowlane compile`."""

from pathlib import Path
from typing import Annotated

import typer

from flowlane import GraphError
from flowlane.config import ConfigError, convert
from flowlane_cli.common import JsonOption, pairs, print_json, refusing_bad_input, visible


def compile(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, card or name.")],
    provider: Annotated[str, typer.Option(metavar="NAME", help="What to compile it for.")] = "cpu",
    options: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="OPTION=VALUE", help="An option of the provider."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default MODEL.PROVIDER.*, here.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, max=4096, help="The largest batch to run.")] = 1,
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="INPUT=1,3,H,W", help="For an input with open sizes."),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="How far its outputs may be from the source's.")
    ] = 0.02,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Compile a model once, check it against its source, and write a file that stands alone."""
    from flowlane_nodes import compile_model

    with refusing_bad_input():
        try:
            sizes = convert(pairs("--shape", shapes), dict[str, list[int]])
        except ConfigError as error:
            raise GraphError(f"--shape: {error}") from None
        choice = {"use": provider, "with": pairs("--with", options)}
        made = compile_model(
            model,
            choice,
            out=out,
            batch=batch,
            shapes=sizes,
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
