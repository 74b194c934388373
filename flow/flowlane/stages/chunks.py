"""How many frames travel together: a few milliseconds' worth, by their measured work."""

import math
import threading
from collections import deque

CHUNK_SECONDS = 0.008  # on any one thread
LARGEST_CHUNK = 64
_LIGHT_SECONDS = 0.00025  # of work on one frame, which a few hand-overs of the GIL cost too
_BUSY_SHARE = 0.75  # of a call's time on a core, for it not to have been a wait
_LONGEST_TURN = 0.25
_NEWEST_WEIGHT = 0.2


def chunk_size(seconds_per_frame: float) -> int:
    return max(1, int(CHUNK_SECONDS / max(seconds_per_frame, CHUNK_SECONDS / LARGEST_CHUNK)))


class FrameCost:
    """What a frame costs one node, going by the best of its last few calls.

    The others include waits for the GIL, which are long just when chunks are too small.
    """

    def __init__(self) -> None:
        self._calls: deque[tuple[float, float]] = deque([(math.inf, 0.0)], maxlen=8)

    def add(self, seconds: float, cpu_seconds: float, frames: int) -> None:
        self._calls.append((seconds / frames, cpu_seconds / frames))

    def seconds(self) -> float:
        """Return the seconds for each frame, which are infinite until it has been called."""
        return min(self._calls.copy())[0]

    def is_light(self) -> bool:
        """Tell whether it computes for so short a time that it is better done in turns."""
        seconds, cpu_seconds = min(self._calls.copy())
        return seconds < _LIGHT_SECONDS and cpu_seconds >= _BUSY_SHARE * seconds


class Turns:
    """Lets one thread at a time do a chunk of light work.

    Such work lets go of the GIL many times a frame, each for a few microseconds. Threads that do it
    side by side pass the GIL between cores every time, and so are slower than one thread alone.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def take(self) -> "threading.Lock":
        """Wait for a turn, and return the lock that ends it. A thread that is stuck loses its."""
        if not (lock := self._lock).acquire(timeout=_LONGEST_TURN):
            (lock := threading.Lock()).acquire()
            self._lock = lock
        return lock


class MovingAverage:
    """An exponential moving average, which is 0 until its first sample."""

    __slots__ = ("_weight", "value")

    def __init__(self) -> None:
        self.value, self._weight = 0.0, 1.0

    def add(self, sample: float) -> None:
        self.value += self._weight * (sample - self.value)
        self._weight = _NEWEST_WEIGHT
