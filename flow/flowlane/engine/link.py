"""A stream's connection to its source: stopping it, and trying it again."""

import random
from collections.abc import Callable
from time import perf_counter

from flowlane.credentials import redact
from flowlane.engine.channel import Flag
from flowlane.errors import printable
from flowlane.evidence.ledger import Account, Ledger

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0


class Link:
    """For the stream's own thread, except that any may set `stopped`."""

    def __init__(self, name: str, account: Account, ledger: Ledger) -> None:
        self.stopped = Flag()
        self.attempts = 0  # that have failed since the last frame
        self._name, self._account, self._ledger = name, account, ledger
        self._pause = _FIRST_PAUSE
        self._since = perf_counter()  # it went up or down

    def retry(self, reason: str, on_down: Callable[[], None]) -> bool:
        now, reason = perf_counter(), printable(redact(reason))
        with self._ledger.lock:
            if self.stopped:
                return False
            if reason != self._account.error:  # a camera may be down for weeks
                self._ledger.event("reconnecting", "warning", {"reason": reason}, None, self._name)
            self._account.state, self._account.error = "reconnecting", reason
        if not self.attempts:
            on_down()
            if now - self._since > _LONGEST_PAUSE:  # and not for one that fails again at once
                self._pause = _FIRST_PAUSE
            self._since = now
        self.attempts += 1
        # With jitter, so that cameras that went down together do not all call at once.
        pause = self._pause * random.uniform(0.8, 1)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return not self.stopped.wait(now + pause)

    def restore(self) -> None:
        """A frame has come after `retry`."""
        now = perf_counter()
        fields = {"attempts": self.attempts, "down_seconds": round(now - self._since, 3)}
        self.attempts, self._since = 0, now
        with self._ledger.lock:
            if not self.stopped:
                self._account.reconnects += 1
                self._account.state, self._account.error = "running", None
                self._ledger.event("reconnected", "info", fields, None, self._name)
