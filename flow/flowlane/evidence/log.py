"""Events as structlog entries, without touching the host's logging set-up."""

import logging
import sys
from typing import Any

from flowlane.evidence.reports import Event

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40}


def log_event(event: Event) -> None:
    place = {"node": event.node, "stream": event.stream, "frame": event.frame}
    fields = {key: value for key, value in place.items() if value is not None}
    if logger := _logger(LEVELS[event.level]):
        own = {"event_" if key == "event" else key: value for key, value in event.fields.items()}
        getattr(logger, event.level)(event.name, **{**own, **fields})


def _logger(level: int) -> Any:
    """The host's structlog if it has one. structlog's own default would print on stdout."""
    standard = logging.getLogger("flowlane")
    if "structlog" not in sys.modules and not standard.isEnabledFor(level):
        return None  # importing structlog takes longer than importing Flowlane
    import structlog

    if structlog.is_configured():
        return structlog.get_logger("flowlane")
    renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.wrap_logger(standard, processors=[renderer])
