"""From a YAML file to a Graph."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from flowlane.config.conversion import Location, convert
from flowlane.config.document import read_yaml
from flowlane.config.plugins import find_plugin, plugin_names
from flowlane.config.text import ConfigError, Section, Text, plain, refuse_unknown, unknown
from flowlane.errors import GraphError
from flowlane.graph.definition import FORMAT_VERSION, GraphDefinition
from flowlane.graph.spec import NodeSpec, Place, fill, references
from flowlane.graph.step import Wiring
from flowlane.graph.stream import SETTINGS, Stream

_GRAPH_KEYS = ("version", "params", "streams", "nodes", "outputs", "in_flight", "threads")
_STREAM_KEYS = ("source", "params", *SETTINGS)
_MOST_NESTED = 16

G = TypeVar("G", bound=GraphDefinition)


def read_graph(kind: type[G], graph: str | os.PathLike[str], params: Mapping[str, Any]) -> G:
    """Read a graph file or a bundled graph, with `params` over its own."""
    return _read(kind, _find(os.fspath(graph)), params, ())


def _read(kind: type[G], file: Path, params: Mapping[str, Any], within: tuple[Path, ...]) -> G:
    with Place(file=file).blamed():
        document = _section(read_yaml(file), "a graph file")
        _check_version(document)
        refuse_unknown("key", document, _GRAPH_KEYS)
        defaults = _section(document.get("params"), "'params'", document.lines.get("params"))
        nodes = _section(document.get("nodes"), "'nodes'", document.lines.get("nodes"))
        if not nodes:
            raise ConfigError("the graph has no 'nodes'", document.lines.get("nodes"))
        streams = _section(document.get("streams"), "'streams'", document.lines.get("streams"))

    limits: dict[str, Any] = {key: document.get(key) for key in ("in_flight", "threads")}
    loaded = kind(params=defaults, **limits)
    loaded._places[""] = Place(file=file)
    loaded._places["outputs"] = Place("outputs", file, document.lines.get("outputs"))
    with loaded._places["outputs"].blamed():
        loaded.outputs = convert(document.get("outputs"), list[str] | None)
    # Changes to embedded nodes come last, wherever they were written.
    for name in sorted(nodes, key=lambda name: _is_a_change(name, nodes[name])):
        place = Place(f"node '{name}'", file, nodes.lines[name])
        with place.blamed():
            _add_node(loaded, name, nodes[name], place, (*within, file.resolve()))
    with Place(file=file).blamed():
        refuse_unknown("param", params, loaded._params)
    loaded._params |= params
    if not within:
        _refuse_unused(params, loaded, streams, file)
    for name, entry in () if within else streams.items():
        place = Place(f"stream '{name}'", file, streams.lines[name])
        loaded._places[place.what] = place
        with place.blamed():
            for key in ("user", "password") if isinstance(entry, Mapping) else ():
                fill(entry.get(key), loaded._params, loaded._secret_params)
            loaded.streams.append(_stream(name, fill(entry, loaded._params, set()), loaded._params))
    return loaded


def _refuse_unused(
    params: Mapping[str, Any], graph: GraphDefinition, streams: Section, file: Path
) -> None:
    """Refuse a param that nothing reads, since setting it would seem to work."""
    written = [[s.options, s.wiring, list(s.conditions)] for s in graph._nodes.values()]
    used = references([written, streams, graph.in_flight, graph.threads])
    for name in params.keys() - used:
        problem = f"setting '{name}' changes nothing: no node reads it, or a `with` fixes it"
        raise GraphError(Place(file=file).message(problem))


def _find(name: str) -> Path:
    if os.path.isfile(name):
        return Path(name)
    if name in plugin_names("graph"):
        return Path(find_plugin("graph", name))
    if os.path.exists(name) or os.path.dirname(name) or os.path.splitext(name)[1]:
        return Path(name)  # reading it will say what is wrong
    raise GraphError(unknown("graph", name, plugin_names("graph")))


def _section(value: Any, what: str, line: int | None = None) -> Section:
    if isinstance(value, Section):
        return value
    if plain(value) is None:
        return Section()
    raise ConfigError(f"{what} must be a mapping of 'key: value' lines", line)


def _check_version(document: Section) -> None:
    version = plain(document.get("version", FORMAT_VERSION))
    if str(version).removesuffix(".0") != str(FORMAT_VERSION):
        raise ConfigError(
            f"this Flowlane reads graphs of version {FORMAT_VERSION}, not {version!r}",
            document.lines["version"],
        )


def _is_a_change(name: str, entry: Any) -> bool:
    return "/" in name and isinstance(entry, Section) and not entry.keys() & {"use", "graph"}


def _add_node(
    graph: GraphDefinition, name: str, entry: Any, place: Place, within: tuple[Path, ...]
) -> None:
    entry = _section(entry, "a node, such as {use: decode},")
    options = _section(entry.get("with"), "'with'", entry.lines.get("with"))
    wiring = {key: entry[key] for key in Wiring.__struct_fields__ if key in entry}
    if _is_a_change(name, entry):
        refuse_unknown("key", entry, {"with", *Wiring.__struct_fields__} - {"each"})
        if name not in graph._nodes:
            raise ConfigError(unknown("embedded node", name, graph._nodes))
        graph.configure(name, options=options, **wiring)
        return
    own = ("graph", "inherit_params") if "graph" in entry and "use" not in entry else ("use",)
    refuse_unknown("key", entry, (*own, "input", "with", *Wiring.__struct_fields__))
    if not isinstance(entry.get(own[0]), Text):
        examples = {
            "use": "node, such as 'decode' or 'my_nodes:count'",
            "graph": "graph or its file",
        }
        raise ConfigError(f"'{own[0]}' must name a {examples[own[0]]}")
    inputs = convert(entry.get("input"), tuple[str, ...] | None) or ()
    text = entry[own[0]]
    spec = NodeSpec(name, text.text, inputs, options, wiring, place, entry.lines, text.folder)
    if "use" in entry:
        graph._put(spec)
        return
    inner = _inner_graph(convert(text, Location), within)
    if convert(entry.get("inherit_params", False), bool):
        graph._params = inner._params | graph._params
        options.update({key: f"${key}" for key in inner._params if key not in options})
    graph._embed(spec, inner)


def _inner_graph(location: str, within: tuple[Path, ...]) -> GraphDefinition:
    try:
        file = _find(location)
        if file.resolve() in within or len(within) > _MOST_NESTED:
            raise ConfigError(f"'{file}' embeds itself, or is nested over {_MOST_NESTED} deep")
        return _read(GraphDefinition, file, {}, within)
    except GraphError as error:
        raise ConfigError(str(error)) from None


def _stream(name: str, entry: Any, known: Mapping[str, Any]) -> Stream:
    settings = dict(entry) if isinstance(entry, Mapping) else {"source": entry}
    for key in settings.keys() & known.keys() - set(_STREAM_KEYS):
        raise ConfigError(f"'{key}' is a param, so write it as params: {{{key}: …}}")
    refuse_unknown("key", entry if isinstance(entry, Mapping) else {}, _STREAM_KEYS)
    if "source" not in settings:
        raise ConfigError("'source' is missing")
    params = _section(settings.get("params"), "'params'")
    given = {key: _setting(key, settings[key]) for key in SETTINGS if key in settings}
    try:
        return Stream(convert(settings["source"], Location), name=name, params=params, **given)
    except GraphError as error:
        raise ConfigError(str(error)) from None


def _setting(key: str, value: Any) -> Any:
    if key in ("user", "password") and isinstance(value, Text):
        return value.text  # whatever it looks like
    return value if key in ("user", "password") else convert(value, SETTINGS[key])
