"""`flowlane check`."""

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
        print(visible(f"{graph} is valid: {', '.join(data['nodes'])}"))
