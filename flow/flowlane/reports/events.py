"""Events, and their entries in the host's log."""

import logging
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40}


class Event(Struct, frozen=True):
    """Something that happened beside the frames, such as a fallback or a stream's end."""

    name: str
    at_ms: float
    level: str
    fields: Mapping[str, Any]
    node: str | None = None
    stream: str | None = None
    frame: int | None = None

    def log(self) -> None:
        """Send it to the host's log, and ignore a handler that fails. A run does so by itself."""
        place = {"node": self.node, "stream": self.stream, "frame": self.frame}
        fields = {"event_" if key == "event" else key: value for key, value in self.fields.items()}
        fields |= {key: value for key, value in place.items() if value is not None}
        with suppress(Exception, SystemExit):  # rich exits on a broken pipe
            if logger := _logger(LEVELS[self.level]):
                getattr(logger, self.level)(self.name, **fields)


def _logger(level: int) -> Any:
    """Return the host's structlog if it has one. structlog's own default would print on stdout."""
    standard = logging.getLogger("flowlane")
    if "structlog" not in sys.modules and not standard.isEnabledFor(level):
        return None  # importing structlog takes longer than importing Flowlane
    import structlog

    if structlog.is_configured():
        return structlog.get_logger("flowlane")
    renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.wrap_logger(standard, processors=[renderer])
