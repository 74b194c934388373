"""The driver's books, with what only the workers know."""

from typing import Any

from msgspec.structs import replace

from flowlane.cluster.messages import Load
from flowlane.engine.state import State
from flowlane.evidence.summary import PoolSummary, Summary
from flowlane.evidence.tally import Gauges


class ClusterState(State):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.headers: dict[int, dict[str, Any]] = {}  # by worker, as are the loads
        self.loads: dict[int, Load] = {}
        self.cpu_seconds = 0.0

    def lanes_before(self, slot: int, node: str) -> int:
        return sum(h["stages"][node]["lanes"] for s, h in self.headers.copy().items() if s < slot)

    def gauges(self) -> dict[str, Gauges]:
        loads = list(self.loads.values())
        if not loads:
            return super().gauges()
        return {
            name: Gauges(
                sum(load.gauges[name].lanes for load in loads),
                sum(load.gauges[name].queued for load in loads),
                max(load.gauges[name].gil for load in loads),
            )
            for name in loads[0].gauges
        }

    def pools(self) -> dict[str, PoolSummary]:
        loads = self.loads.copy().items()
        return {f"{name}@{slot}": pool for slot, load in loads for name, pool in load.pools.items()}

    def summary(self) -> Summary:
        own = super().summary()
        seconds = self.ledger.own_seconds()
        return replace(
            own,
            cores=round(self.cpu_seconds / seconds, 3) if seconds else None,
            gil=max((load.gil for load in list(self.loads.values())), default=0.0),
        )

    def provenance(self) -> dict[str, Any]:
        header, theirs = super().provenance(), sorted(self.headers.items())
        first = theirs[0][1]
        for name, facts in first["stages"].items():
            header["stages"][name] = {**facts, "lanes": self.lanes_before(theirs[-1][0] + 1, name)}
        facts_of = ("threads", "providers", "machine", "libraries")
        return header | {
            "threads": sum(own["threads"] for _, own in theirs),
            "in_flight": first["in_flight"],
            "workers": [{"worker": n, **{key: own[key] for key in facts_of}} for n, own in theirs],
        }
