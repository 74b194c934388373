"""Typed values in `ctx.shared` and `ctx.ask`, each stored under the name of its class."""

import threading
from typing import TypeVar

from flowlane import Context
from flowlane_nodes.runtime.session import Host

T = TypeVar("T")


def shared(host: Host, kind: type[T]) -> T:
    """Return the one instance of `kind` that all of a node's lanes share, made on first use."""
    value: T = host.shared.setdefault(_key(kind), kind())
    return value


def ask(ctx: Context, value: object) -> None:
    """Offer a value to the nodes that feed this one, which read it with `asked`."""
    ctx.ask(**{_key(type(value)): value})


def asked(ctx: Context, kind: type[T]) -> T | None:
    """Return the `kind` that all of this node's consumers asked for, or None if they differ."""
    value: T | None = ctx.asked(_key(kind))
    return value


class Once:
    """A thing that only one lane should do, such as a warning. Subclass it, and share that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def is_first(self) -> bool:
        """Return True to the first caller, and False to every later one."""
        return self._lock.acquire(blocking=False)


def _key(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
