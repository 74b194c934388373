import random
import time

import pytest

import flowlane
from flowlane import GraphError, NodeError, Stream
from tests.support.runs import chain, reports, values, watch

EACH = {"each": True}


def spread(number: int) -> list[int]:
    return list(range(number))


@pytest.mark.parametrize("seed", range(12))
def test_items_come_back_to_their_frames_in_order(seed):
    dice = random.Random(seed)

    def odd_only(item, frame):
        time.sleep(dice.random() / 2000)
        return (frame, item) if item % 2 else None

    @flowlane.node(batched=True)
    def flipped(pairs):
        return [pair[::-1] for pair in pairs]

    async def joined(pair, item):
        return (*pair, item)

    graph = flowlane.Graph(in_flight=dice.choice([1, 3, None]))
    whole, items = graph.add("whole", abs), graph.add("items", spread)
    graph.add("a", odd_only, items, whole, each=True, lanes=dice.randint(1, 3))
    batch = {"size": dice.randint(1, 9), "wait": dice.choice([0, "2ms"])}
    graph.add("b", flipped, "a", each=True, lanes=dice.randint(1, 3), batch=batch)
    graph.add("c", joined, "b", items, each=True, lanes=2)
    streams = {name: [dice.randrange(7) for _ in range(15)] for name in "xyz"}
    found = {name: [] for name in streams}
    for result in graph.run(*(Stream(counts, name=name) for name, counts in streams.items())):
        found[result.stream].append(result["c"])
    assert found == {
        name: [[(i, n, i) if i % 2 else None for i in range(n)] for n in counts]
        for name, counts in streams.items()
    }


def test_a_batch_mixes_frames_and_streams():
    calls = []

    @flowlane.node(batched=True)
    def second(items, ctx: list[flowlane.Context]):
        calls.append({(each.stream, each.frame) for each in ctx})
        return items

    graph = chain(spread, (second, {"batch": {"size": 12, "wait": "30s"}, **EACH}))
    seen = watch(graph)
    stats = graph.run([3, 3], [3, 3]).wait()
    assert [len(call) for call in calls] == [4]
    assert {(r.stages["n1"].items, r.stages["n1"].batch) for r in reports(seen)} == {(3, 12)}
    assert (stats.stages["n1"].mean_batch, stats.stages["n1"].frames.done) == (12, 4)


def test_one_item_fails_its_frame_alone():
    graph = chain(spread, (lambda item: 1 // (3 - item), {"on_error": "continue", **EACH}))
    seen = watch(graph)
    assert values(graph, [1, 9, 0, 3]) == [[0], [], [0, 0, 1]]
    assert [report.outcome for report in reports(seen)] == ["done", "failed", "done", "done"]


def test_a_camera_stays_accounted_for():
    graph = chain(spread, (lambda item: time.sleep(0.02) or item, EACH))
    stats = graph.run(Stream([5] * 30, realtime=True)).wait()
    assert stats.frames.done + stats.frames.dropped == 30
    assert 0 < stats.frames.done < 30


def test_misuse_is_named():
    def number(item: int) -> int:
        return item

    with pytest.raises(GraphError, match="add `each: true`"):
        chain(spread, number).check()
    with pytest.raises(GraphError, match="'each' needs a list, but 'n0' gives int"):
        chain(number, (number, EACH)).check()
    with pytest.raises(GraphError, match="per-stream"):
        chain(spread, ("track", EACH)).check()
    with pytest.raises(NodeError, match="needs a list, not int"):
        values(chain((abs, EACH)), [1])
