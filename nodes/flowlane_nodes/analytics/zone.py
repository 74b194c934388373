"""The `zone` node."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flowlane
from flowlane import Context, Detections, Duration
from flowlane_nodes.analytics.inputs import require_boxes
from flowlane_nodes.analytics.recent import RecentTracks
from flowlane_nodes.analytics.shapes import Anchor, Points, Shape, anchors, contains


@dataclass(frozen=True)
class Occupancy:
    """Who is inside now and for how long, the `visits` begun so far, and those that just ended."""

    count: int
    visits: int
    inside: Sequence[Mapping[str, Any]]
    departed: Sequence[Mapping[str, Any]]
    polygon: Sequence[Sequence[float]]


@dataclass
class _Visit:
    """One track's stay in the zone."""

    began: float = math.nan
    last: float = math.nan
    label: str = ""

    def of(self, track_id: int) -> dict[str, Any]:
        seconds = round(self.last - self.began, 3)
        return {"track_id": track_id, "label": self.label, "seconds": seconds}


def check_polygon(polygon: Points | None = None, **_: Any) -> None:
    if polygon is not None:
        Shape("polygon", polygon, is_line=False)


@flowlane.node(per_stream=True, fusable=True, check=check_polygon)
class Zone:
    """Count the detections inside a polygon, and time each track's stay."""

    def __init__(
        self, *, polygon: Points | None, anchor: Anchor = "bottom", lost_after: Duration = 1.0
    ) -> None:
        self._polygon = None if polygon is None else Shape("polygon", polygon, is_line=False)
        self._anchor, self._lost_after = anchor, lost_after
        self._visits, self._begun = RecentTracks(_Visit), 0
        self._present = Detections()

    def __call__(self, found: Detections | None, ctx: Context) -> Occupancy | None:
        if self._polygon is None:
            return None
        polygon, now, inside = self._polygon.on(ctx), ctx.seconds, []
        if found is not None:  # or else nothing has moved
            require_boxes(found)
            self._present = found[contains(polygon, anchors(found.box, self._anchor))]
        ids = [] if self._present.track_id is None else self._present.track_id.tolist()
        for track_id, label in zip(ids, self._present.label.tolist(), strict=False):
            visit = self._visits.touch(track_id, now)
            if math.isnan(visit.began):
                visit.began, self._begun = now, self._begun + 1
            visit.last, visit.label = now, label
            inside.append(visit.of(track_id))
        departed = [
            visit.of(track_id) for track_id, visit in self._visits.expire(now - self._lost_after)
        ]
        return Occupancy(len(self._present), self._begun, inside, departed, polygon.tolist())
