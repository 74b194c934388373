"""A graph file with some settings changed, and all else as it was typed."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import yaml

import flowlane
from flowlane.config import Text, read_yaml

Settings = Mapping[tuple[str | None, str], Any]
"""Values by node (None for the whole graph) and key."""

_STRING = "tag:yaml.org,2002:str"


class GraphFile:
    """A graph's YAML, which can be written again with other settings."""

    def __init__(self, path: Path, params: Mapping[str, Text], folder: Path) -> None:
        """Read the file. `params` come from the command line, and mean the same in `folder`."""
        # Only an option's type says that a value is a path, so see which the loader resolves.
        starts = {name: _WorkingFolder() for name in params}
        watched = {n: replace(value, folder=cast(Path, starts[n])) for n, value in params.items()}
        flowlane.load(path, **watched)
        self._document = read_yaml(path)
        for name, value in params.items():
            if (
                starts[name].was_used
                and os.path.exists(value.text)
                and not os.path.isabs(value.text)
            ):
                value = Text(os.path.join(".", os.path.relpath(value.text, folder)), quoted=True)
            self._document["params"][name] = value

    def text(self, settings: Settings) -> str:
        document = copy.deepcopy(self._document)
        for (node, key), value in settings.items():
            entry = document if node is None else _entry(document, node)
            if key == "providers":
                _section(entry, "with")[key] = [value]
            elif key == "batch" and isinstance(entry.get(key), dict):
                entry[key]["size"] = value
            else:
                entry[key] = value
        return yaml.dump(document, Dumper=_Dumper, allow_unicode=True, width=100)


class _WorkingFolder:
    """A stand-in for the folder where a param's path starts, which records being joined to one."""

    was_used = False

    def __fspath__(self) -> str:
        self.was_used = True
        return ""


def _entry(document: dict[str, Any], node: str) -> dict[str, Any]:
    return _section(document["nodes"], node)


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(parent.get(key), dict):
        parent[key] = {}
    section: dict[str, Any] = parent[key]
    return section


class _Dumper(yaml.SafeDumper):
    """Writes YAML with a scalar quoted if it was, not because YAML 1.1 would read a number."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _STRING if kind is yaml.ScalarNode else super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, dict):
            pairs = [(self.represent_data(k), self.represent_data(v)) for k, v in data.items()]
            return yaml.MappingNode("tag:yaml.org,2002:map", pairs, flow_style=False)
        if isinstance(data, list):
            items = list(map(self.represent_data, data))
            return yaml.SequenceNode("tag:yaml.org,2002:seq", items, flow_style=False)
        text = data if isinstance(data, Text) else Text(str(data))
        if text.quoted:
            return yaml.ScalarNode(_STRING, text.text, style="'")
        return yaml.ScalarNode(_STRING, text.text or "null")
