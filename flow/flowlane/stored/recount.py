"""The summary of a run that did not end, counted again from its evidence."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from flowlane.evidence.ledger import Ledger
from flowlane.evidence.reports import Event, FrameReport
from flowlane.evidence.summary import Summary
from flowlane.evidence.tally import Gauges


def recount(
    reports: Iterable[FrameReport | Event], header: Mapping[str, Any], last: Summary | None
) -> Summary:
    """`last`, the latest summary.json, has what the evidence does not tell."""
    ledger = Ledger(list(header["stages"]), lambda event: None)
    ledger.models = {name: {"provider": used} for name, used in header["providers"].items()}
    ended = set()
    for report in reports:
        if isinstance(report, FrameReport):
            ledger.restore(report)
        elif report.name == "stream_end" and report.stream is not None:
            ledger.restore_end(report.stream, report.fields)
            ended.add(report.stream)
    gauges = {name: Gauges(facts["lanes"]) for name, facts in header["stages"].items()}
    if last is None:
        return ledger.summary("running", None, gauges, {}, 0.0)
    gauges |= {name: Gauges(s.lanes, s.queued, s.gil) for name, s in last.stages.items()}
    counted = ledger.summary("running", last.error, gauges, last.pools, last.gil)
    streams = {**last.streams, **counted.streams}
    for name in last.streams.keys() & counted.streams.keys():
        fields = ["frames", "fps", "latency_ms", "drops", "late"]
        fields += ["state", "error", "fingerprint"] if name in ended else []
        newer = {key: getattr(counted.streams[name], key) for key in fields}
        streams[name] = replace(last.streams[name], **newer)
    return replace(counted, streams=MappingProxyType(streams), cores=last.cores)
