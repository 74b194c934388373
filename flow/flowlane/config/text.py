"""Settings as a person typed them, before their types are known."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowlane.credentials import ENVIRONMENT

_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]++|[0-9]++\.?[0-9]*+)([eE][-+]?[0-9]++)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False, ".inf": float("inf")}


class ConfigError(ValueError):
    """A setting is wrong. Whoever knows the file adds it to the message with `at`."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line

    def at(self, file: object) -> str:
        """Return the message, led by `file:line`."""
        return f"{file}: {self}" if self.line is None else f"{file}:{self.line}: {self}"


@dataclass(frozen=True)
class Text:
    """A value from a file or a command line. The type it is converted to decides its meaning:
    `no` is False for a flag and a word for a label, and `007` keeps its zeros in a name."""

    text: str
    quoted: bool = False
    line: int | None = None
    folder: Path | None = None  # relative paths start here

    def guess(self) -> Any:
        """Return the value by YAML 1.2's rules, for when no type is known."""
        if self.quoted:
            return self.text
        if self.text.lower() in _WORDS:
            return _WORDS[self.text.lower()]
        if _INTEGER.fullmatch(self.text):
            return int(self.text)
        return float(self.text) if _FLOAT.fullmatch(self.text) else self.text


class Section(dict[str, Any]):
    """A mapping that remembers the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


def line_of(mapping: object, key: str) -> int | None:
    return mapping.lines.get(key) if isinstance(mapping, Section) else None


def plain(value: Any) -> Any:
    """Return `value` with every Text replaced by its guess."""
    if isinstance(value, Text):
        return value.guess()
    if type(value) in (dict, Section):
        return {key: plain(item) for key, item in value.items()}
    if type(value) is list:
        return [plain(item) for item in value]
    return value


def from_environment(text: str) -> str:
    """Return `text` with each `${env:NAME}` filled in."""
    for name in ENVIRONMENT.findall(text):
        if name not in os.environ:
            raise ConfigError(f"the environment variable {name} is not set")
    return ENVIRONMENT.sub(lambda found: os.environ[found[1]], text)


def unknown(kind: str, word: object, known: Iterable[str]) -> str:
    """Return a message for a name that does not exist, with the nearest that does."""
    names = sorted(known)
    message = f"unknown {kind} '{word}'"
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"{message}; did you mean '{nearest[0]}'?"
    if not names:
        return f"{message}; there are none"
    return f"{message}; expected one of: {', '.join(names[:20])}{', …' if names[20:] else ''}"


def refuse_unknown(kind: str, given: Mapping[str, Any], known: Iterable[str]) -> None:
    names = set(known)
    for key in given:
        if key not in names:
            raise ConfigError(unknown(kind, key, names), line_of(given, key))
