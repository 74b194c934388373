"""The `track` node follows ByteTrack's method: confident boxes are matched before weak ones."""

import numpy as np

import flowlane
from flowlane import Context, Detections, Duration
from flowlane_nodes.analytics.inputs import require_boxes
from flowlane_nodes.analytics.matching import Matching
from flowlane_nodes.analytics.motion_model import BoxFilters
from flowlane_nodes.models.card import Share
from flowlane_nodes.models.layouts.base import Array

_WEAK_IOU = 0.5
_START_MARGIN = 0.1  # above `score`, for a box to start a track
_MAX_DISTANCE = 9.49  # chi-squared at 95%, for a box's four numbers


@flowlane.node(per_stream=True, fusable=True)
class Track:
    """Give each object a `track_id` that follows it, and leave out boxes that follow nothing."""

    def __init__(self, *, score: Share = 0.6, iou: Share = 0.2, lost_after: Duration = 2.0) -> None:
        self._score, self._iou, self._lost_after = score, iou, lost_after
        self._start_score = min(score + _START_MARGIN, (1 + score) / 2)
        # These four have an entry for each track. An id is 0 until its track is confirmed.
        self._ids, self._class_ids = np.empty(0, np.int64), np.empty(0, np.int64)
        self._seen_at, self._filters = np.empty(0), BoxFilters()
        self._last: float | None = None
        self._count, self._has_warned = 0, False

    def __call__(self, found: Detections, ctx: Context) -> Detections:
        require_boxes(found)
        now, is_usable = ctx.seconds, _is_usable(found.box)
        is_first = self._predict(now, ctx)
        track_of = self._match(found, is_usable)
        self._last = now

        rows, tracks = _pairs(track_of)
        self._filters.update(tracks, found.box.take(rows, axis=0))
        self._seen_at[tracks], self._class_ids[tracks] = now, found.class_id[rows]

        is_new = is_usable & (found.score >= self._start_score)
        is_new[rows] = False
        if (new := is_new.nonzero()[0]).size:
            started = self._start(found.box[new], found.class_id[new], now)
            if is_first:  # no earlier frame could have confirmed them
                track_of[new] = started
                rows, tracks = _pairs(track_of)

        ids = self._confirm(tracks)
        boxes = self._filters.boxes().take(tracks, axis=0)  # steadier than the detector's
        if ctx.size is not None:
            boxes = boxes.clip(0, ctx.size * 2)
        return found[rows].replace(track_id=ids, box=boxes)

    def _predict(self, now: float, ctx: Context) -> bool:
        """Drop old tracks and move the others on. Return True if no earlier frame counts."""
        if self._last is None:
            return True
        gap = now - self._last
        if gap > self._lost_after and len(self._ids) and not self._has_warned:
            self._has_warned = True
            reason = f"no frame came for {gap:.1f} s, which is longer than `lost_after`"
            ctx.event("tracks_lost", "warning", reason=reason)
        is_wanted = (self._ids > 0) | (self._seen_at == self._last)
        is_alive = is_wanted & (now - self._seen_at <= self._lost_after)
        if np.count_nonzero(is_alive) < len(is_alive):
            self._keep(is_alive)
        self._filters.predict(gap, is_lost=self._seen_at < self._last)
        return gap > self._lost_after

    def _match(self, found: Detections, is_usable: Array) -> Array:
        """Return the index of each detection's track, or -1."""
        matching = Matching(self._filters.boxes(), self._class_ids, found)
        is_strong = is_usable & (found.score >= self._score)
        is_confirmed, was_seen = self._ids > 0, self._seen_at == self._last
        matching.by_overlap(is_confirmed, is_strong, 1 - self._iou)
        matching.by_overlap(is_confirmed & was_seen, is_usable & ~is_strong, 1 - _WEAK_IOU)
        matching.by_overlap(~is_confirmed, is_strong, 1 - self._iou)
        # After dropped frames, a quick object may no longer overlap its own track.
        matching.by_distance(was_seen, is_strong, 1 + _MAX_DISTANCE, self._filters.distances)
        return matching.track_of

    def _start(self, boxes: Array, class_ids: Array, now: float) -> Array:
        """Add an unconfirmed track for each box, and return their indices."""
        first = len(self._ids)
        self._ids = np.concatenate([self._ids, np.zeros(len(boxes), np.int64)])
        self._class_ids = np.concatenate([self._class_ids, class_ids])
        self._seen_at = np.concatenate([self._seen_at, np.full(len(boxes), now)])
        self._filters.add(boxes)
        return np.arange(first, len(self._ids))

    def _keep(self, which: Array) -> None:
        """Drop the tracks that the mask leaves out."""
        self._ids, self._class_ids = self._ids[which], self._class_ids[which]
        self._seen_at = self._seen_at[which]
        self._filters.keep(which)

    def _confirm(self, tracks: Array) -> Array:
        """Give the next ids to those of these tracks that have none, and return the ids of all."""
        for track in tracks[self._ids[tracks] == 0].tolist():
            self._count += 1
            self._ids[track] = self._count
        ids: Array = self._ids[tracks]
        return ids


def _pairs(track_of: Array) -> tuple[Array, Array]:
    """Return the rows of the detections that have a track, and those tracks."""
    rows = (track_of >= 0).nonzero()[0]
    return rows, track_of[rows]


def _is_usable(boxes: Array) -> Array:
    """Return whether each box is finite and has an area."""
    corners = boxes.T.copy()
    low, high = corners[:2], corners[2:]
    is_finite = np.isfinite(corners)
    has_length = is_finite[:2] & is_finite[2:] & (low < high)
    is_usable: Array = has_length[0] & has_length[1]
    return is_usable
