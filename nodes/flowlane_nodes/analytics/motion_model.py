"""This module predicts where boxes will be, with Kalman filters of constant velocity."""

from functools import lru_cache

import numpy as np

from flowlane_nodes.models.layouts.base import Array

# ByteTrack's standard deviations, as shares of a box's size, for steps of a thirtieth of a second.
_STEPS_A_SECOND = 30
_POSITION_STD, _VELOCITY_STD = 1 / 20, 1 / 160

_TO_CENTRED = np.array([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]], "f4")
_TO_CORNERS = np.array([[1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]])
_SIZE_ROWS = np.array([2, 3, 2, 3])


class BoxFilters:
    """These are the Kalman filters of many boxes, which go in and out as rows of x1, y1, x2, y2.

    Centre x, centre y, width and height move independently, so each has a filter of its own. Its
    five numbers are the position, the velocity, the variance of each, and their covariance.
    """

    def __init__(self) -> None:
        self._state = np.empty((5, 4, 0))  # the boxes come last, to keep each quantity contiguous

    def add(self, boxes: Array) -> None:
        """Start a filter at rest for each box."""
        position = _centred(boxes)
        size, zero = _sizes(position), np.zeros(position.shape)
        variances = (2 * _POSITION_STD * size) ** 2, (10 * _VELOCITY_STD * size) ** 2
        self._state = np.concatenate([self._state, [position, zero, *variances, zero]], axis=2)

    def keep(self, which: Array) -> None:
        """Drop the filters that the mask leaves out."""
        self._state = self._state.compress(which, axis=2)

    def predict(self, seconds: float, is_lost: Array) -> None:
        """Move every filter on in time."""
        state, size = self._state, _sizes(self._state[0])
        np.copyto(state[1, 2:], 0.0, where=is_lost)  # or a box shrinking behind something vanishes
        terms = np.concatenate([state, size[None] ** 2]).reshape(6, -1)
        self._state = _transition(seconds * _STEPS_A_SECOND).dot(terms).reshape(state.shape)
        new_size = self._state[0, 2:]
        np.maximum(new_size, size[2:] / 4, out=new_size)

    def update(self, indices: Array, boxes: Array) -> None:
        """Correct each of these filters with its measured box."""
        state = self._state.take(indices, axis=2)
        position, velocity = state[0], state[1]
        position_var, velocity_var, covariance = state[2], state[3], state[4]
        residual, residual_var = _centred(boxes) - position, _residual_var(position, position_var)
        position_gain, velocity_gain = position_var / residual_var, covariance / residual_var
        position += position_gain * residual
        velocity += velocity_gain * residual
        position_var -= position_gain * position_var
        velocity_var -= velocity_gain * covariance
        covariance -= position_gain * covariance
        self._state[:, :, indices] = state

    def boxes(self) -> Array:
        """Return every filter's estimate of its box."""
        corners: Array = _TO_CORNERS.dot(self._state[0])
        return corners.T

    def distances(self, indices: Array, boxes: Array) -> Array:
        """Return the squared Mahalanobis distances, as [indices, boxes]."""
        state = self._state.take(indices, axis=2)
        position, position_var = state[0], state[2]
        residual = _centred(boxes)[:, None] - position[:, :, None]
        residual_var = _residual_var(position, position_var)[:, :, None]
        distances: Array = (residual**2 / residual_var).sum(axis=0)
        return distances


@lru_cache(maxsize=64)
def _transition(t: float) -> Array:
    """Return the matrix that takes a filter's five numbers and its size squared `t` steps on."""
    position_noise, velocity_noise = t * _POSITION_STD**2, t * _VELOCITY_STD**2
    return np.array(
        [
            [1, t, 0, 0, 0, 0],
            [0, 1, 0, 0, 0, 0],
            [0, 0, 1, t * t, 2 * t, position_noise + velocity_noise * t * t / 3],
            [0, 0, 0, 1, 0, velocity_noise],
            [0, 0, 0, t, 1, velocity_noise * t / 2],
        ]
    )


def _residual_var(position: Array, position_var: Array) -> Array:
    """Return the variance of the prediction plus that of a measurement."""
    variance: Array = position_var + (_POSITION_STD * _sizes(position)) ** 2
    return variance


def _centred(boxes: Array) -> Array:
    """Return centre x, centre y, width and height, as [4, boxes]."""
    centred: Array = _TO_CENTRED.dot(boxes.T).astype(float)
    return centred


def _sizes(position: Array) -> Array:
    """Return the width or height that scales the noise of each of the four coordinates."""
    sizes: Array = np.maximum(position.take(_SIZE_ROWS, axis=0), 1e-3)
    return sizes
