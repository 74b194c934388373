"""Reading a YAML file safely, however its editor saved it."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from flowlane.config.text import ConfigError, Section, Text

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # counted with aliases expanded
MAX_DEPTH = 40

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it goes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TAG = "tag:yaml.org,2002:"
_UNTAGGED = "?"
_DATA_TAGS = {_UNTAGGED, *(_TAG + n for n in ("str", "int", "float", "bool", "null", "seq", "map"))}


def read_yaml(path: Path) -> Any:
    """Return the file as dicts, lists and `Text`, ready for `convert`, or raise ConfigError."""
    text = read_text(path)
    try:
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError("not a text file: it holds control characters", line) from None
    except RecursionError:
        raise ConfigError(f"nested more than {MAX_DEPTH} levels deep") from None
    if root is None:
        raise ConfigError("the file is empty")
    return _Builder(path.absolute().parent).build(root, 0)


def read_text(path: Path) -> str:
    """Read a small text file in UTF-8, UTF-16 or UTF-32, or raise ConfigError."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError("not UTF-8 or UTF-16 text; save it as UTF-8", line) from None


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS:
        if data.startswith(mark):
            return name
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def _syntax_error(error: yaml.MarkedYAMLError) -> ConfigError:
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if "'\\t'" in problem:
        problem = "a tab; YAML is indented with spaces"
    elif "escape" in problem:
        problem += "; put a path with backslashes in single quotes"
    mark = error.problem_mark
    return ConfigError(f"not valid YAML: {problem}", mark.line + 1 if mark else None)


class _Loader(yaml.BaseLoader):
    """A YAML parser that leaves the meaning of each scalar open."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return _UNTAGGED


class _Builder:
    """Turns parsed YAML into dicts, lists and `Text`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._values = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        line = node.start_mark.line + 1
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"more than {MAX_VALUES:,} values once aliases are expanded", line)
        if depth > MAX_DEPTH:
            raise ConfigError(f"nested more than {MAX_DEPTH} levels deep", line)
        if node.tag not in _DATA_TAGS:
            raise ConfigError(f"the tag {node.tag.replace(_TAG, '!!')} is not allowed", line)
        if isinstance(node, yaml.ScalarNode):
            quoted = node.style is not None or node.tag == _TAG + "str"
            return Text(node.value, quoted, line, self._folder)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._section(node, depth + 1)

    def _section(self, node: yaml.Node, depth: int) -> Section:
        section = Section()
        bases: list[Any] = []
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise ConfigError("a key must be a single word or a quoted text", line)
            if key in section:
                first = section.lines[key]
                raise ConfigError(f"duplicate key '{key}', first given on line {first}", line)
            value = self.build(value_node, depth)
            if key == "<<" and key_node.style is None:
                bases += value if isinstance(value, list) else [value]
            else:
                section[key], section.lines[key] = value, line
        for base in bases:
            if not isinstance(base, Section):
                raise ConfigError("'<<' merges mappings only", node.start_mark.line + 1)
            for key in base:
                if key not in section:
                    section[key], section.lines[key] = base[key], base.lines[key]
        return section
