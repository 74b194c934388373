"""Checks of the detections that a node is given."""

from flowlane import Detections


def require_boxes(found: object) -> None:
    """Raise TypeError unless `found` is Detections.

    A graph's check cannot tell, since what `postprocess` gives depends on its model.
    """
    if not isinstance(found, Detections):
        raise TypeError(
            f"it takes Detections, not {type(found).__name__}; is the model a detector?"
        )


def track_ids(found: Detections, needed_by: str) -> list[int]:
    if found.track_id is None and len(found):
        raise ValueError(f"{needed_by} needs track ids; put a `track` node before it")
    return [] if found.track_id is None else found.track_id.tolist()
