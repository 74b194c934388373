"""How many frames travel together: a few milliseconds' worth, by their measured work."""

CHUNK_SECONDS = 0.005
LARGEST_CHUNK = 64
_NEWEST_WEIGHT = 0.2


def chunk_size(seconds_per_frame: float) -> int:
    return max(1, int(CHUNK_SECONDS / max(seconds_per_frame, CHUNK_SECONDS / LARGEST_CHUNK)))


class MovingAverage:
    """An exponential moving average, which is 0 until its first sample."""

    __slots__ = ("_weight", "value")

    def __init__(self) -> None:
        self.value, self._weight = 0.0, 1.0

    def add(self, sample: float) -> None:
        self.value += self._weight * (sample - self.value)
        self._weight = _NEWEST_WEIGHT
