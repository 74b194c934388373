"""report.html: one file, with no script and nothing to fetch."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flowlane import StoredRun, Summary
from flowlane_cli.reporting import charts
from flowlane_cli.reporting.digest import Digest
from flowlane_cli.reporting.markup import Markup, number, shortened, table, tag
from flowlane_cli.reporting.verdict import Verdict

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    '<link rel="icon" href="data:,">'
)
_LONGEST_GRAPH = 20_000


def page(run: StoredRun, digest: Digest, verdict: Verdict, more_facts: Mapping[str, Any]) -> str:
    stats, facts = run.summary, run.provenance["stages"]
    title = f"Flowlane run {run.path.resolve().name}"
    body = [
        tag("p", title, class_="kicker"),
        tag("h1", _with_code(verdict.sentence), id="verdict"),
        [tag("p", _with_code(note), class_="note") for note in verdict.notes],
        _figures(stats),
        _section("Graph", charts.graph(facts, stats, verdict.node)),
        _section("Latency over time", *_over_time(digest, run.is_whole)),
        _section("Latency distribution", *_distribution(digest, stats)),
        _section("Wait and work", _legend(wait="wait for a lane", work="work"), _stages(stats)),
        _section("Streams", _streams(stats)),
        _section("Drops and failures", _losses(digest)),
        _section("Batch sizes", _batches(digest)),
        _section("Events", *_events(digest)),
        _section("Provenance", *_provenance(run.provenance, more_facts)),
    ]
    style = Markup(Path(__file__).with_name("page.css").read_text())
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    return "<!doctype html>" + tag("html", head, tag("body", tag("main", body)), lang="en")


def _with_code(text: str) -> list[str]:
    parts = shortened(text, 1000).split("`")
    if len(parts) % 2 == 0:  # a name has a backquote of its own
        return ["`".join(parts)]
    return [tag("code", part) if index % 2 else part for index, part in enumerate(parts)]


def _section(title: str, *content: Any) -> Markup:
    return tag("section", tag("h2", title), content, id=title.lower().replace(" ", "-"))


def _legend(**entries: str) -> Markup:
    keys = (tag("span", tag("i", class_=kind), text) for kind, text in entries.items())
    return tag("p", keys, class_="legend")


def _aside(text: str) -> Markup:
    return tag("p", text, class_="aside")


def _figures(stats: Summary) -> Markup:
    frames, latency = stats.frames, stats.latency_ms
    figures = {
        "frames a second": number(stats.fps),
        f"done of {frames.read:,}": number(frames.done),
        "dropped": number(frames.dropped),
        "failed": number(frames.failed),
        "ms at p50": number(latency.p50),
        "ms at p99": number(latency.p99),
        "seconds": number(stats.seconds),
        "cores in use": number(stats.cores),
    }
    shown = (tag("div", tag("b", value), name) for name, value in figures.items() if value)
    return tag("div", shown, class_="figures")


def _over_time(digest: Digest, is_whole: bool) -> Iterator[Markup]:
    if not is_whole:
        yield _aside("Some files were deleted. Charts, drops and events cover what is left.")
    yield _legend(p50="p50, ms", p99="p99, ms")
    yield charts.latency_over_time(digest.timeline)
    yield _legend(work="done a second", lost="dropped or failed")
    yield charts.frames_over_time(digest.timeline)


def _distribution(digest: Digest, stats: Summary) -> Iterator[Markup]:
    yield _legend(work="frames, by latency on a log scale")
    yield charts.latency_distribution(digest.timeline)
    names = ["min", "p50", "mean", "p90", "p95", "p99", "max", "std"]
    yield table(names, [[getattr(stats.latency_ms, name) for name in names]])


def _stages(stats: Summary) -> Markup:
    longest = max((stage.latency_ms.mean or 0 for stage in stats.stages.values()), default=0)
    rows = []
    for name, s in stats.stages.items():
        bar = charts.split_bar(
            [("wait", s.wait_ms.mean or 0), ("work", s.work_ms.mean or 0)], longest
        )
        times = s.wait_ms.mean, s.work_ms.mean, s.work_ms.p99, s.cpu_ms
        rows.append([name, bar, *times, s.lanes, round(100 * s.busy), s.skipped])
    head = ["node", "mean", "wait ms", "work ms", "work p99", "CPU ms a frame", "lanes", "busy %"]
    return table([*head, "skipped"], rows)


def _streams(stats: Summary) -> Markup:
    """Make the table of streams, with those that failed or lost frames first."""
    streams = sorted(
        stats.streams.items(),
        key=lambda item: (not item[1].error, item[1].frames.done - item[1].frames.read),
    )
    rows = [
        [
            *(name, f"{s.state}: {s.error}" if s.error else s.state, s.fps),
            *(s.frames.done, s.frames.dropped, s.frames.failed, s.latency_ms.p99, s.reconnects),
        ]
        for name, s in streams
    ]
    head = ["stream", "state", "fps", "done", "dropped", "failed", "p99 ms", "reconnects"]
    return table(head, rows, 100)


def _losses(digest: Digest) -> Markup:
    if not digest.losses:
        return _aside("No frame was dropped, and none failed.")
    rows = [[*key, count] for key, count in digest.losses.most_common()]
    return table(["stream", "outcome", "node", "reason", "frames"], rows, 100)


def _batches(digest: Digest) -> Markup:
    rows = [row for node, sizes in digest.batches.items() for row in charts.batch_rows(node, sizes)]
    if not rows:
        return _aside("Every node took one frame at a time.")
    return table(["node", "size", "calls", ""], rows)


def _events(digest: Digest) -> Iterator[Markup]:
    counts = [[*key, count] for key, count in digest.event_counts.most_common()]
    yield table(["event", "level", "count"], counts, 50) if counts else _aside("There were none.")
    for title, events in (("first", digest.first_events), ("last", digest.last_events)):
        rows = [
            [e.at_ms / 1000, e.name, e.stream or e.node or "", _pairs(e.fields)] for e in events
        ]
        if rows:
            yield _aside(f"The {title} {len(rows)}:") if digest.last_events else Markup()
            yield table(["second", "event", "stream or node", "details"], rows)


def _pairs(fields: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}: {value}" for key, value in fields.items())


def _provenance(header: Mapping[str, Any], more: Mapping[str, Any]) -> Iterator[Markup]:
    facts = {key: header[key] for key in ("started", "threads", "in_flight")}
    facts |= {**header["machine"], "libraries": _pairs(header["libraries"]), **more}
    for node, model in header["models"].items():
        facts |= {f"{node}: {key}": value for key, value in model.items()}
    yield table(["", ""], [[key, str(value)] for key, value in facts.items()])
    graph = shortened(json.dumps(header["graph"], indent=2, ensure_ascii=False), _LONGEST_GRAPH)
    yield tag("details", tag("summary", "The graph as it was given"), tag("pre", graph))
