"""A graph's nodes as they were written, before params are filled in and anything is checked."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flowlane.config.document import read_text
from flowlane.config.text import ConfigError, Section, Text, from_environment, plain, unknown
from flowlane.credentials import ENVIRONMENT, redact
from flowlane.errors import GraphError

REFERENCE = re.compile(r"(\$+)([A-Za-z_][\w-]*)")


@dataclass(frozen=True)
class Place:
    """Where something was written, to lead error messages with."""

    what: str = ""
    file: Path | None = None
    line: int | None = None

    def message(self, problem: str, line: int | None = None) -> str:
        where = ":".join(str(part) for part in (self.file, line or self.line) if part)
        if self.file is not None and _quotes_a_password(problem, self.file, line or self.line):
            problem = "put the password in single quotes, and write a leading $ as $$"
        return redact(": ".join(part for part in (where, self.what, problem) if part))

    @contextmanager
    def blamed(self, line: int | None = None) -> Iterator[None]:
        """Turn a ConfigError into a GraphError that names this place."""
        try:
            yield
        except ConfigError as error:
            raise GraphError(self.message(str(error), error.line or line)) from error.__cause__


def _quotes_a_password(problem: str, file: Path, line: int | None) -> bool:
    """YAML may have read a part of one as an alias, a tag, a key or a param."""
    with suppress(ConfigError, IndexError):
        written = re.search(r"password\W?:\s*(\S+)", read_text(file).splitlines()[(line or 1) - 1])
        if written and not ENVIRONMENT.search(written[1]):
            parts = re.findall(r"[\w-]+", written[1])
            return any(re.search(rf"['!]{re.escape(part)}\b", problem) for part in parts)
    return False


@dataclass(frozen=True)
class NodeSpec:
    name: str
    use: str | Callable[..., Any]
    inputs: tuple[str, ...]
    options: Mapping[str, Any]
    wiring: Mapping[str, Any]  # lanes, batch, on_error, enabled
    place: Place
    lines: Mapping[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = {"use": self.use if isinstance(self.use, str) else _name(self.use)}
        if self.inputs:
            data["input"] = self.inputs[0] if len(self.inputs) == 1 else list(self.inputs)
        if self.options:
            data["with"] = plain(dict(self.options))
        return data | {key: plain(value) for key, value in self.wiring.items()}


def _name(target: Any) -> str:
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def fill(value: Any, params: Mapping[str, Any], used: set[str]) -> Any:
    """`value` with each `$name` replaced by that param, which is then added to `used`."""
    if type(value) in (dict, Section):
        filled = Section()
        filled.update({key: fill(item, params, used) for key, item in value.items()})
        filled.lines = getattr(value, "lines", {})
        return filled
    if type(value) is list:
        return [fill(item, params, used) for item in value]
    text = value.text if isinstance(value, Text) else value
    if not isinstance(text, str) or not (match := REFERENCE.fullmatch(text)):
        return value
    if len(match[1]) > 1:  # `$$name` is the text `$name`
        return text[1:]
    if match[2] not in params:
        raise ConfigError(unknown("param", match[2], params), getattr(value, "line", None))
    used.add(match[2])
    return params[match[2]]


def fill_environment(value: Any) -> Any:
    """`value`, as `fill` gave it, with each `${env:NAME}` replaced."""
    if isinstance(value, Section):
        filled = Section()
        filled.update({key: fill_environment(item) for key, item in value.items()})
        filled.lines = value.lines
        return filled
    if type(value) is list:
        return [fill_environment(item) for item in value]
    if isinstance(value, Text) and ENVIRONMENT.search(value.text):
        return replace(value, text=from_environment(value.text), quoted=False)
    return from_environment(value) if type(value) is str else value
