import flowlane
from flowlane import Context, Detections


@flowlane.node(per_stream=True)
class Busiest:
    """The most objects with this label that any frame of the stream has held so far."""

    def __init__(self, *, label: str) -> None:
        self.label = label
        self.most = 0

    def __call__(self, found: Detections, ctx: Context) -> int:
        count = len(found[found.label == self.label])
        if count > self.most:
            self.most = count
            ctx.event("new_peak", count=count)
        return self.most
