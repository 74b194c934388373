"""The subcommands, put together."""

from typing import Annotated

import typer

import flowlane
from flowlane_cli.check import check
from flowlane_cli.compile import compile
from flowlane_cli.doctor import doctor
from flowlane_cli.nodes import nodes
from flowlane_cli.run import run

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (run, check, nodes, doctor, compile):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"flowlane {flowlane.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Run models over video, and account for every frame."""


def main() -> None:
    app(prog_name="flowlane")
