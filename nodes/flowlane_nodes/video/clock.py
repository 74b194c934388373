"""From a container's timestamps to seconds since the stream's first frame."""

from flowlane import Context

_USUAL_INTERVAL = 1 / 30
_SMALL_STEP_BACK = 0.25  # less is jitter or reordering, and not a new start
_LONG_GAP = 10.0  # in a broadcast format, more is a splice and not a pause


class Clock:
    """Starts at 0, and never goes back."""

    def __init__(self, ctx: Context, rate: float | None, may_be_spliced: bool) -> None:
        self._ctx, self._may_be_spliced = ctx, may_be_spliced
        self.interval = 1 / rate if rate else _USUAL_INTERVAL
        self.latest: float | None = None
        self._offset: float | None = None

    def tick(self, stamp: float | None) -> float:
        expected = 0.0 if self.latest is None else self.latest + self.interval
        if stamp is None:
            self.latest = expected
            return round(expected, 6)
        if self._offset is None:
            self._offset = expected - stamp
        step = stamp + self._offset - (self.latest or 0.0)
        if step < -_SMALL_STEP_BACK or (self._may_be_spliced and step > _LONG_GAP):
            self._ctx.event("timestamp_jump", "warning", time=round(expected, 3), by=round(step, 3))
            self._offset = expected - stamp
        self.latest = max(stamp + self._offset, self.latest or 0.0)
        return round(self.latest, 6)
