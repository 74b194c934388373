import json
from pathlib import Path

import jsonschema
import pytest
import yaml

import flowlane
from flowlane import GraphError, Stream
from flowlane.config import find_plugin, plugin_names
from tests.support.inline import flowlane_command
from tests.support.runs import values

MATHS = """
import flowlane

def times(x, *, by: int, note: str = ""):
    return x * by if not note else note

@flowlane.node(per_stream=True)
def plus(x, *, n: int):
    return x + n
"""
INNER = """
params: {by: 2, n: 1}
nodes:
  a: {use: "maths:times", with: {by: $by}}
  b: {use: "maths:plus", input: a, with: {n: $n}}
  record: {use: record}
"""


@pytest.fixture
def outer(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/maths.py").write_text(MATHS)
    (tmp_path / "lib/inner.yaml").write_text(INNER)

    def load(text, **params):
        (tmp_path / "outer.yaml").write_text(text)
        return flowlane.load(tmp_path / "outer.yaml", **params)

    return load


def test_a_graph_twice_with_params_of_each_stream(outer, tmp_path):
    graph = outer(
        """
params: {n: 0}
nodes:
  x: {graph: lib/inner.yaml}
  y: {graph: lib/inner.yaml, input: x, with: {by: 10, n: $n}}
  y/a: {lanes: 3}
outputs: [y, x/a]
"""
    )
    with graph.run(
        Stream([3], name="p"), Stream([3], name="q", params={"n": 5}), out=tmp_path / "o"
    ) as run:
        found = {result.stream: result.outputs for result in run}
    assert found == {"p": {"y": 70, "x/a": 6}, "q": {"y": 75, "x/a": 6}}
    assert run.stats().stages["y/a"].lanes == 3


def test_inherited_params_and_enabled(outer):
    text = """
params: {by: 3, again: true}
nodes:
  x: {graph: lib/inner.yaml, inherit_params: true}
  y: {graph: lib/inner.yaml, input: x, enabled: $again}
  z: {use: "builtins:repr", input: y}
"""
    assert outer(text).params == {"by": 3, "n": 1, "again": True}
    assert values(outer(text, n=0), [1]) == ["7"]
    assert values(outer(text, again=False), [1]) == ["4"]


def test_a_dollar_stays_text_through_the_layers(outer):
    graph = outer("nodes: {x: {graph: lib/inner.yaml}, x/a: {with: {note: $$by}}}\noutputs: [x/a]")
    graph.configure("x", enabled=False)
    assert values(graph, [1]) == ["$by"]
    inner = flowlane.Graph(params={"text": "$5"})
    inner.add("say", lambda x, *, text: text, options={"text": "$text"})
    (wrapper := flowlane.Graph()).add("w", inner)
    assert values(wrapper, [1]) == ["$5"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            "{graph: detekt}",
            "outer.yaml:3: node 'x': unknown graph 'detekt'; did you mean 'detect'",
        ),
        ("{graph: outer.yaml}", "embeds itself"),
        ("{graph: lib/inner.yaml, with: {bye: 1}}", "unknown param 'bye'"),
        (
            "{graph: lib/inner.yaml, with: {by: x}}",
            r"outer.yaml:3: node 'x/a' \(from .*inner.yaml:4",
        ),
        ("{graph: lib/inner.yaml}\n  x/c: {lanes: 2}", "outer.yaml:4: .*unknown embedded node"),
        ("{graph: detect}\n  frames: {use: decode}", "give the embedded graph an input"),
    ],
)
def test_errors_name_both_files(outer, node, message):
    with pytest.raises(GraphError, match=message):
        outer(f"\nnodes:\n  x: {node}")


def test_the_schema_takes_our_graphs_and_finds_typos():
    schema = json.loads(flowlane_command("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    examples = (Path(__file__).parents[2] / "examples").glob("*.yaml")
    for file in [*(find_plugin("graph", name) for name in plugin_names("graph")), *examples]:
        jsonschema.validate(yaml.safe_load(file.read_text()), schema)
    for node in (
        {"use": "trak"},
        {"use": "track", "with": {"scor": 1}},
        {"use": "zone", "with": {"anchor": "middle"}},
        {"graph": "detect", "with": {"modle": "m"}},
        {"use": "track", "lanes": 0},
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"nodes": {"a": node}}, schema)
