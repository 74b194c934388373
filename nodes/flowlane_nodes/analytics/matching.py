"""This module decides which of a frame's detections belongs to which track."""

from collections.abc import Callable

import lap
import numpy as np

from flowlane import Detections
from flowlane_nodes.models.layouts.base import Array
from flowlane_nodes.vision.boxes import paired_iou

_OTHER_CLASS_COST = np.float32(0.1)  # not a ban, since detectors confuse such as car and truck


class Matching:
    """This pairs tracks with detections in rounds, each among those that earlier rounds left.

    A round takes a mask of tracks, a mask of detections and a limit on the cost of a pair, and
    finds the cheapest assignment. The cost is 1 - IoU, and a little more if the classes differ.
    """

    def __init__(self, boxes: Array, class_ids: Array, found: Detections) -> None:
        self.track_of = np.full(len(found), -1)  # the index of each detection's track
        self._is_free, self._is_open = np.ones(len(boxes), bool), np.ones(len(found), bool)
        self._found, self._class_ids = found, class_ids
        self._predicted, self._measured = boxes.T.astype(np.float32), found.box.T.copy()
        # Few pairs overlap, so a list of them is cheaper than a matrix of all.
        tracks, rows = _overlapping(self._predicted, self._measured)
        self._pairs = tracks, rows, self._costs(tracks, rows)

    def by_overlap(self, which: Array, among: Array, limit: float) -> None:
        """Run a round. It needs the solver only if neither side can have all its first choices."""
        which, among = which & self._is_free, among & self._is_open
        tracks, rows, costs = self._pairs
        eligible = (which[tracks] & among[rows]).nonzero()[0]
        if limit >= 1:  # so pairs that are not in the list may match too
            self._solve(which, among, limit)
        elif eligible.size:
            tracks, rows, costs = tracks[eligible], rows[eligible], costs[eligible]
            chosen = _first_choices(rows, tracks, costs, limit, len(among))
            if chosen is None:
                chosen = _first_choices(tracks, rows, costs, limit, len(which))
            if chosen is None:
                self._solve(which, among, limit)
            else:
                self._pair(tracks[chosen], rows[chosen])

    def by_distance(
        self, which: Array, among: Array, limit: float, measure: Callable[[Array, Array], Array]
    ) -> None:
        """Run a round in which `measure(tracks, boxes)` adds to the costs."""
        which, among = which & self._is_free, among & self._is_open
        if np.count_nonzero(which) and np.count_nonzero(among):
            distances = measure(which.nonzero()[0], self._found.box[among])
            if np.count_nonzero(distances <= limit):
                self._solve(which, among, limit, distances)

    def _solve(self, which: Array, among: Array, limit: float, extra: Array | float = 0) -> None:
        """Pair these tracks and detections by solving the linear assignment problem."""
        tracks, rows = which.nonzero()[0], among.nonzero()[0]
        if tracks.size and rows.size:
            costs = self._costs(tracks[:, None], rows[None]) + extra
            chosen = lap.lapjv(costs, extend_cost=True, cost_limit=limit, return_cost=False)[1]
            self._pair(tracks[chosen[chosen >= 0]], rows[chosen >= 0])

    def _pair(self, tracks: Array, rows: Array) -> None:
        self.track_of[rows], self._is_free[tracks], self._is_open[rows] = tracks, False, False

    def _costs(self, tracks: Array, rows: Array) -> Array:
        """Return the cost of each pair of indices, which broadcast together."""
        boxes, others = self._predicted.take(tracks, axis=1), self._measured.take(rows, axis=1)
        costs = 1 - paired_iou(boxes, others)
        costs[self._class_ids[tracks] != self._found.class_id[rows]] += _OTHER_CLASS_COST
        return costs


def _first_choices(
    choosers: Array, choices: Array, costs: Array, limit: float, count: int
) -> Array | None:
    """Return a mask of each chooser's cheapest pair, or None if any are tied or share a choice.

    The choosers are indices below `count`. No other assignment can cost as little, so this is the
    one that the solver would find.
    """
    cheapest = np.full(count, limit, costs.dtype)
    np.minimum.at(cheapest, choosers, costs)
    is_first: Array = costs == cheapest[choosers]
    firsts = choices[is_first].tolist()
    is_clear = len(set(firsts)) == len(firsts) == np.count_nonzero(cheapest < limit)
    return is_first if is_clear else None


def _overlapping(boxes: Array, others: Array) -> tuple[Array, Array]:
    """Return the indices of the pairs that overlap. Both sets of boxes are [4, count]."""
    on_axis = (boxes[:2, :, None] < others[2:, None]) & (boxes[2:, :, None] > others[:2, None])
    flat = (on_axis[0] & on_axis[1]).ravel().nonzero()[0]  # several times as quick as in 2D
    return np.divmod(flat, others.shape[1])
