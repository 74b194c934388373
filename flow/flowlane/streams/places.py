"""How many files, and how many locations that may be files or cameras, are read at once."""

import math
import time

from flowlane.streams.reader import Reader

_MOST_PLACES = 256
_DOUBLE_EVERY = 0.25  # seconds


class Places:
    """A limit on the readers of files. One that turns out to be a camera gives its place up."""

    def __init__(self, usual: int) -> None:
        self._usual = self._limit = usual
        self._holders: set[Reader] = set()  # which are being read, or have results unread

    def hold(self, reader: Reader) -> None:
        self._holders.add(reader)

    def free(self, in_flight: int) -> int:
        """Return how many more may start now."""
        self._holders = {
            reader
            for reader in self._holders
            if not reader.stream.is_live and (reader.stream.is_reading or reader.credits_in_use())
        }
        reading = [reader for reader in self._holders if reader.stream.is_reading]
        free = self._limit - sum(not _is_camera(reader) for reader in reading)
        # Short files end before their credits run out, so what they leave in flight counts too.
        left = sum(reader.credits_in_use() for reader in self._holders.difference(reading))
        return min(free, in_flight + self._limit - self._usual - left)


class ProbingPlaces(Places):
    """The places of locations whose kind only opening them will tell.

    Cameras should all start at once, and a long list of downloads should not. So the limit doubles
    with each that proves a camera, and while none answers, and falls back when one proves a file.
    """

    def __init__(self, usual: int) -> None:
        super().__init__(usual)
        self.due = math.inf  # when the limit next doubles
        self._opening: set[Reader] = set()
        self._has_met_a_file = False

    def hold(self, reader: Reader) -> None:
        super().hold(reader)
        self._opening.add(reader)

    def review(self, *, has_queue: bool) -> None:
        """Change the limit by what the streams that were opening have turned out to be."""
        cameras = set(filter(_is_camera, self._opening))
        files = {reader for reader in self._opening - cameras if reader.stream.policy is not None}
        self._opening = {r for r in self._opening - cameras - files if r.stream.is_reading}
        now, doublings = time.perf_counter(), len(cameras)
        if now >= self.due:
            doublings, self.due = doublings + 1, math.inf
        self._limit = min(self._limit * 2**doublings, max(_MOST_PLACES, self._usual))
        if files or not has_queue:
            self._limit, self._has_met_a_file = self._usual, has_queue
        is_in_doubt = has_queue and not self._has_met_a_file
        self.due = min(self.due, now + _DOUBLE_EVERY) if is_in_doubt else math.inf


def _is_camera(reader: Reader) -> bool:
    return reader.stream.is_live or reader.stream.status.state == "reconnecting"
