"""`flowlane check`."""

import json

from flowlane_cli.arguments import GraphArgument, JsonOption, ModelOption, SetOption, load_graph
from flowlane_cli.terminal import print_json, refusing_bad_input, visible


def check(
    graph: GraphArgument,
    model: ModelOption = None,
    settings: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a graph, its options and its models, without running anything."""
    with refusing_bad_input():
        data = load_graph(graph, model, settings).to_dict()
    if as_json:
        print_json(data)
    else:
        params = [
            f"{name}={json.dumps(v, default=str)}" for name, v in data.get("params", {}).items()
        ]
        parts = {"params": params, "nodes": data["nodes"], "outputs": data.get("outputs")}
        listed = (f"{title}: {', '.join(names)}" for title, names in parts.items() if names)
        print(visible("\n".join([f"{graph} is valid", *listed])))
