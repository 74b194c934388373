"""What the workers say of themselves, added up for the run's header and summary."""

import math
from collections.abc import Sequence
from typing import Any

from flowlane.evidence.ledger import Load
from flowlane.evidence.tally import Gauges

_OF_EACH_WORKER = ("threads", "providers", "machine", "libraries")


class Totals:
    """The latest header and load of the worker in each slot."""

    def __init__(self, stages: Sequence[str]) -> None:
        self._stages = stages
        self._headers: dict[int, dict[str, Any]] = {}
        self._loads: dict[int, Load] = {}
        self._lost_cpu_seconds = 0.0  # of workers that were replaced

    def note_header(self, slot: int, header: dict[str, Any]) -> None:
        self._headers[slot] = header
        if last := self._loads.get(slot):
            self._loads[slot] = last._replace(cpu_seconds=0.0)
            self._lost_cpu_seconds += last.cpu_seconds

    def note_load(self, slot: int, load: Load) -> None:
        self._loads[slot] = load

    def workers(self) -> int:
        return len(self._headers)

    def lanes_before(self, slot: float) -> dict[str, int]:
        """Return each node's lanes on the workers before this slot."""
        before = [header["stages"] for n, header in self._headers.copy().items() if n < slot]
        return {name: sum(stages[name]["lanes"] for stages in before) for name in self._stages}

    def load(self) -> Load:
        by_slot = self._loads.copy()
        loads, gauges = by_slot.values(), {}
        for name in self._stages:
            own = [load.gauges[name] for load in loads] or [Gauges(name, 1)]
            lanes, queued = sum(g.lanes for g in own), sum(g.queued for g in own)
            gauges[name] = Gauges(own[0].segment, lanes, queued, max(g.gil for g in own))
        pools = {f"{k}@{n}": pool for n, load in by_slot.items() for k, pool in load.pools.items()}
        return Load(
            gauges,
            pools,
            max((load.gil for load in loads), default=0.0),
            self._lost_cpu_seconds + sum(load.cpu_seconds for load in loads),
        )

    def facts(self) -> dict[str, Any]:
        headers, lanes = sorted(self._headers.items()), self.lanes_before(math.inf)
        first = headers[0][1]
        return {
            "threads": sum(header["threads"] for _, header in headers),
            "in_flight": first["in_flight"],
            "stages": {n: {**facts, "lanes": lanes[n]} for n, facts in first["stages"].items()},
            "workers": [{"worker": n, **{k: h[k] for k in _OF_EACH_WORKER}} for n, h in headers],
        }
