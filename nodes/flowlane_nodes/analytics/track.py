"""The `track` node, by ByteTrack's method: confident boxes are matched first, then weak ones."""

import lap
import numpy as np

import flowlane
from flowlane import Context, Detections, Duration, box_iou
from flowlane_nodes.analytics.inputs import require_boxes
from flowlane_nodes.analytics.motion_model import MovingBoxes
from flowlane_nodes.models.card import Share
from flowlane_nodes.models.layouts.base import Array

_WEAK_IOU = 0.5
_SURER = 0.1  # than `score`, a box has to be to begin a track
_OTHER_CLASS_COST = 0.1  # and not a ban, since detectors waver between such as car and truck
_PLAUSIBLE = 9.49  # chi-squared at 95%, for a box's four numbers
_TRACK = np.dtype([("id", "i8"), ("class_id", "i8"), ("seen", "f8")])  # id 0 is not yet confirmed


@flowlane.node(per_stream=True, fusable=True)
class Track:
    """Give each object a `track_id` that follows it, and leave out boxes that follow nothing."""

    def __init__(self, *, score: Share = 0.6, iou: Share = 0.2, lost_after: Duration = 2.0) -> None:
        self._score, self._iou, self._lost_after = score, iou, lost_after
        self._tracks, self._boxes = np.empty(0, _TRACK), MovingBoxes()
        self._last: float | None = None
        self._count, self._has_warned = 0, False

    def __call__(self, found: Detections, ctx: Context) -> Detections:
        require_boxes(found)
        now, box = ctx.seconds, found.box
        is_first = self._advance(now, ctx)
        usable = np.isfinite(box).all(axis=1) & (box[:, 2:] > box[:, :2]).all(axis=1)
        is_strong = usable & (found.score >= self._score)
        owner = self._match(found, is_strong, usable & ~is_strong)
        self._last = now

        rows = np.flatnonzero(owner >= 0)
        self._boxes.correct(owner[rows], box[rows])
        self._tracks["seen"][owner[rows]] = now
        self._tracks["class_id"][owner[rows]] = found.class_id[rows]
        is_sure = is_strong & (found.score >= min(self._score + _SURER, (1 + self._score) / 2))
        if (new := np.flatnonzero(is_sure & (owner < 0))).size:
            if is_first:  # no frame before this one could have shown them
                owner[new] = len(self._tracks) + np.arange(len(new))
            born = np.array([(0, class_id, now) for class_id in found.class_id[new]], _TRACK)
            self._tracks = np.concatenate([self._tracks, born])
            self._boxes.add(box[new])

        rows, ids = np.flatnonzero(owner >= 0), self._tracks["id"]
        confirmed = owner[rows][ids[owner[rows]] == 0]
        ids[confirmed] = self._count + 1 + np.arange(len(confirmed))
        self._count += len(confirmed)
        # The filter's boxes, which are steadier than the detector's.
        steady = self._boxes.boxes()[owner[rows]]
        if ctx.size is not None:
            steady = steady.clip(0, ctx.size * 2)
        return found[rows].replace(track_id=ids[owner[rows]], box=steady)

    def _advance(self, now: float, ctx: Context) -> bool:
        """Forget old tracks, and move the others on. True if nothing before this frame counts."""
        if self._last is None:
            return True
        tracks, gap = self._tracks, now - self._last
        if gap > self._lost_after and len(tracks) and not self._has_warned:
            self._has_warned = True
            reason = f"no frame came for {gap:.1f} s, which is longer than `lost_after`"
            ctx.event("tracks_lost", "warning", reason=reason)
        is_wanted = (tracks["id"] > 0) | (tracks["seen"] == self._last)
        if not (alive := is_wanted & (now - tracks["seen"] <= self._lost_after)).all():
            self._tracks = tracks[alive]
            self._boxes.keep(alive)
        self._boxes.advance(gap, self._tracks["seen"] < self._last)
        return gap > self._lost_after

    def _match(self, found: Detections, is_strong: Array, is_weak: Array) -> Array:
        """Each detection's track, or -1."""
        tracks, owner = self._tracks, np.full(len(found), -1)
        is_free, is_known = np.ones(len(tracks), bool), tracks["id"] > 0
        was_seen = tracks["seen"] == self._last
        with np.errstate(invalid="ignore"):
            apart = 1 - box_iou(self._boxes.boxes(), found.box)
        apart += _OTHER_CLASS_COST * (tracks["class_id"][:, None] != found.class_id)

        def assign(which: Array, among: Array, limit: float, *, by_distance: bool = False) -> None:
            rows, columns = np.flatnonzero(which & is_free), np.flatnonzero(among & (owner < 0))
            if rows.size and columns.size:
                cost = apart[rows][:, columns]
                if by_distance:
                    cost = cost + self._boxes.distances(rows, found.box[columns])
                chosen = lap.lapjv(cost, extend_cost=True, cost_limit=limit)[1]
                owner[columns[chosen[chosen >= 0]]] = rows[chosen >= 0]
                is_free[rows[chosen >= 0]] = False

        assign(is_known, is_strong, 1 - self._iou)
        assign(is_known & was_seen, is_weak, 1 - _WEAK_IOU)
        assign(~is_known, is_strong, 1 - self._iou)
        # After dropped frames, a quick object may no longer overlap its own track.
        assign(was_seen, is_strong, 1 + _PLAUSIBLE, by_distance=True)
        return owner
