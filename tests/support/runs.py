"""Building small graphs, and reading what their runs leave."""

import json
import subprocess
import sys
import threading
import time

import flowlane


def chain(*nodes, **graph_settings):
    """Nodes n0, n1, … in a row. Each is a callable or a name, or a pair of that and its wiring."""
    graph, inputs = flowlane.Graph(**graph_settings), []
    for index, entry in enumerate(nodes):
        use, wiring = entry if isinstance(entry, tuple) else (entry, {})
        inputs = [graph.add(f"n{index}", use, *inputs, **wiring)]
    return graph


def values(graph, *streams, **settings):
    """The only output of each result."""
    return [next(iter(result.outputs.values())) for result in graph.run(*streams, **settings)]


def watch(graph):
    """A list that will hold every report and event of the graph's runs."""
    seen = []
    graph.add("watch", flowlane.node(observer=True)(lambda report: seen.append(report)))
    return seen


def events(seen, name):
    return [event for event in seen if isinstance(event, flowlane.Event) and event.name == name]


def reports(seen):
    return [report for report in seen if isinstance(report, flowlane.FrameReport)]


def lines(path, kind=None):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return rows if kind is None else [row for row in rows if row["type"] == kind]


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("flowlane")]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return found


def command_line(*arguments):
    return [sys.executable, "-m", "flowlane_cli", *map(str, arguments)]


def command(*arguments, **settings):
    done = subprocess.run(command_line(*arguments), capture_output=True, text=True, **settings)
    assert "Traceback" not in done.stderr, done.stderr
    return done
