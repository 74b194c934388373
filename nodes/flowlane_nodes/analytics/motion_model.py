"""Where boxes will be: Kalman filters of constant velocity, for many boxes at once."""

import numpy as np

from flowlane_nodes.models.layouts.base import Array

# ByteTrack's noise, as shares of a box's size, for steps of a thirtieth of a second.
_STEPS_A_SECOND = 30
_PLACE_NOISE, _SPEED_NOISE = 1 / 20, 1 / 160


class MovingBoxes:
    """Centre x, centre y, width and height move independently, so each has a 2x2 filter."""

    def __init__(self) -> None:
        self._state = np.empty((5, 0, 4))  # place, speed, and their variances and covariance

    def add(self, boxes: Array) -> None:
        place = _centred(boxes)
        size, zero = _sizes(place), np.zeros_like(place)
        doubts = (2 * _PLACE_NOISE * size) ** 2, (10 * _SPEED_NOISE * size) ** 2
        self._state = np.concatenate([self._state, [place, zero, *doubts, zero]], axis=1)

    def keep(self, rows: Array) -> None:
        self._state = self._state[:, rows]

    def advance(self, seconds: float, lost: Array) -> None:
        place, speed, place_var, speed_var, both = self._state
        steps, size = seconds * _STEPS_A_SECOND, _sizes(place)
        speed[lost, 2:] = 0  # or a box that was shrinking behind something would vanish
        jolt = (_SPEED_NOISE * size) ** 2 * steps
        place += speed * steps
        place[:, 2:] = np.maximum(place[:, 2:], size[:, 2:] / 4)
        place_var += steps * (
            2 * both + steps * (speed_var + jolt / 3) + (_PLACE_NOISE * size) ** 2
        )
        both += steps * (speed_var + jolt / 2)
        speed_var += jolt

    def correct(self, rows: Array, boxes: Array) -> None:
        place, speed, place_var, speed_var, both = self._state[:, rows]
        error, doubt = _centred(boxes) - place, place_var + (_PLACE_NOISE * _sizes(place)) ** 2
        place_gain, speed_gain = place_var / doubt, both / doubt
        self._state[:, rows] = [
            place + place_gain * error,
            speed + speed_gain * error,
            place_var * (1 - place_gain),
            speed_var - speed_gain * both,
            both * (1 - place_gain),
        ]

    def boxes(self) -> Array:
        centre, size = self._state[0, :, :2], self._state[0, :, 2:]
        return np.hstack([centre - size / 2, centre + size / 2])

    def distances(self, rows: Array, boxes: Array) -> Array:
        """Squared Mahalanobis distances, as [rows, boxes]."""
        place, _, place_var, _, _ = self._state[:, rows]
        doubt = place_var + (_PLACE_NOISE * _sizes(place)) ** 2
        found: Array = ((_centred(boxes) - place[:, None]) ** 2 / doubt[:, None]).sum(axis=2)
        return found


def _centred(boxes: Array) -> Array:
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]).astype(float)


def _sizes(place: Array) -> Array:
    sizes: Array = np.maximum(place[:, [2, 3, 2, 3]], 1e-3)
    return sizes
