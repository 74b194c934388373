"""`flowlane nodes`."""

import inspect
from typing import Any

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

import flowlane
from flowlane.config import plugin_names, type_name
from flowlane_cli.arguments import JsonOption
from flowlane_cli.terminal import console, print_json, print_trimmed

_TRAITS = ("source", "per_stream", "batched", "observer")


def nodes(as_json: JsonOption = False) -> None:
    """List the installed nodes, with their inputs and options."""
    described = {name: _describe(name) for name in plugin_names("node")}
    if as_json:
        print_json(described)
        return
    out = console(stderr=False)
    for name, node in described.items():
        if "error" in node:
            out.print(Text.assemble((name, "bold"), f" cannot be loaded: {node['error']}\n"))
            continue
        inputs = ", ".join(f"{key}: {kind}" for key, kind in node["inputs"].items())
        traits = "".join(f"  [{trait}]" for trait in node["traits"])
        out.print(Text.assemble((name, "bold"), f"({inputs}) -> {node['output']}", (traits, "dim")))
        print_trimmed(Padding(node["summary"], (0, 2)), out)
        options = Table.grid(padding=(0, 2))
        for key, option in node["options"].items():
            default = option.get("default", "required")
            options.add_row(
                Text(key, "cyan"), option["type"], "" if default is None else str(default)
            )
        print_trimmed(Padding(options, (0, 0, 1, 4)), out)


def _describe(name: str) -> dict[str, Any]:
    try:
        info = flowlane.node_info(name)
    except flowlane.FlowlaneError as error:  # one broken plugin should not hide the rest
        return {"error": str(error)}
    return {
        "summary": (inspect.getdoc(info.target) or "").partition("\n")[0],
        "traits": [trait for trait in _TRAITS if getattr(info, trait)],
        "inputs": {key: type_name(kind) for key, kind in info.inputs.items()},
        "output": type_name(info.output).removesuffix(" | Exception"),
        "options": {
            key: {"type": type_name(option.annotation).removesuffix(" | None")}
            | ({} if option.required else {"default": option.default})
            for key, option in info.options.items()
        },
    }
