"""`flowlane doctor`."""

from typing import Annotated

import typer
from rich.text import Text

from flowlane_cli.arguments import JsonOption
from flowlane_cli.terminal import Exit, console, print_json, refusing_bad_input, visible


def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="By default, a tiny one.")
    ] = None,
    providers: Annotated[
        list[str] | None,
        typer.Option("--provider", metavar="NAME", help="Try only this, and fail if it fails."),
    ] = None,
    device: Annotated[int | None, typer.Option(min=0, metavar="N", help="Which GPU.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Say how far each provider gets on this machine, and how to mend its first failure."""
    from flowlane_nodes import diagnose

    found, out = [], console(stderr=False)
    with refusing_bad_input():
        for one in diagnose(model, providers=providers, device=device):
            found.append(one)
            if as_json:
                continue
            steps = Text(", ".join(one.passed), "green")
            if one.failed:
                steps.append(f"{', ' * bool(one.passed)}FAILED: {one.failed}", "red")
            out.print(Text.assemble((f"{one.provider:<14}", "bold"), steps), soft_wrap=True)
            for line in filter(None, (one.detail, one.remedy and f"to mend it: {one.remedy}")):
                out.print(f"{'':14}{visible(line)}", soft_wrap=True)
    if as_json:
        print_json([one._asdict() for one in found])
    works = ["ran" in one.passed and not one.failed for one in found]
    if any(one.failed for one in found) if providers else not any(works):
        raise typer.Exit(Exit.FAILED)
