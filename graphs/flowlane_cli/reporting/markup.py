"""HTML and SVG in which every text is escaped, unless it was itself made here."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from flowlane_cli.terminal import visible

_LONGEST_CELL = 200


class Markup(str):
    """Text that is already HTML, and so is not escaped again."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Make an element. A child is a text, Markup, None or an iterable of those.

    The attribute `class_` gives `class`.
    """
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{settings}>{_content(children)}</{name}>")


def _attribute(value: Any) -> str:
    return f"{value:.1f}" if isinstance(value, float) else html.escape(str(value))


def _content(child: Any) -> str:
    if child is None or isinstance(child, Markup):
        return child or ""
    if isinstance(child, str) or not isinstance(child, Iterable):
        return html.escape(visible(str(child)))
    return "".join(map(_content, child))


def shortened(text: str, most: int = _LONGEST_CELL) -> str:
    """Shorten a text in the middle, since a path's end tells as much as its start."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"


def table(head: Sequence[str], rows: Sequence[Sequence[Any]], most: int = 200) -> Markup:
    """Make a table, with numbers aligned to the right. Rows beyond `most` are only counted."""
    kinds = [
        "number" if any(isinstance(row[column], int | float) for row in rows[:most]) else None
        for column in range(len(head))
    ]

    def line(name: str, values: Sequence[Any]) -> Markup:
        pairs = zip(values, kinds, strict=True)
        return tag("tr", (tag(name, _cell(value), class_=kind) for value, kind in pairs))

    body = [line("td", row) for row in rows[:most]]
    if len(rows) > most:
        body.append(tag("tr", tag("td", f"and {len(rows) - most:,} more", colspan=len(head))))
    heading = tag("thead", line("th", head)) if any(head) else None
    return tag("div", tag("table", heading, tag("tbody", body)), class_="scroll")


def _cell(value: Any) -> str:
    if value is None or isinstance(value, int | float):
        return number(value)
    return value if isinstance(value, Markup) else shortened(str(value))
