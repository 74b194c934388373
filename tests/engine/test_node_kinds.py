import functools
import threading
import time
from collections.abc import Iterator

import anyio
import numpy as np
import pytest

import flowlane
from flowlane import Context, Graph, Stream
from tests.support.runs import chain, events, reports, values, watch


def double(item: int) -> int:
    return item * 2


def scale(item: int, *, factor: int = 1) -> int:
    return item * factor


def test_functions_partials_and_builtins_are_nodes():
    graph = chain(double, (scale, {"options": {"factor": 3}}), functools.partial(max, 7), repr)
    assert values(graph, range(4)) == ["7", "7", "12", "18"]


def test_a_class_is_made_entered_called_and_left_on_one_thread():
    steps = []

    class Node:
        def __init__(self, *, step: int) -> None:
            self.step = step
            steps.append(("made", threading.get_ident()))

        def __enter__(self):
            steps.append(("entered", threading.get_ident()))

        def __call__(self, item):
            steps.append(("called", threading.get_ident()))
            return item + self.step

        def __exit__(self, *exception):
            steps.append(("left", threading.get_ident()))

    assert values(chain((Node, {"options": {"step": 5}})), [1]) == [6]
    names, threads = zip(*steps, strict=True)
    assert names == ("made", "entered", "called", "left")
    assert len(set(threads)) == 1
    assert threads[0] != threading.get_ident()


def test_async_nodes_and_iterables_run_under_a_plain_with():
    async def items():
        for item in range(5):
            yield item

    async def slow(item):
        await anyio.sleep(0.001 * (5 - item))
        return -item

    assert values(chain((slow, {"lanes": 3})), items()) == [0, -1, -2, -3, -4]


def test_a_source_gives_items_their_times():
    @flowlane.node(source=True)
    def letters(word: str, *, rate: float) -> Iterator[tuple[str, float]]:
        for index, letter in enumerate(word):
            yield letter, index / rate

    def where(letter: str, ctx: Context):
        return letter, ctx.stream, ctx.frame, ctx.time

    graph = chain((letters, {"options": {"rate": 4}}), where)
    assert values(graph, "ab") == [("a", "ab", 0, 0), ("b", "ab", 1, 0.25)]


def test_a_join_gets_values_of_the_same_frame():
    def late(item):
        time.sleep(0.002 * (item % 3))
        return item

    graph = Graph()
    slow, quick = graph.add("slow", late, lanes=3), graph.add("quick", double)
    graph.add("pair", lambda a, b: (a, b), slow, quick)
    assert values(graph, range(30)) == [(n, 2 * n) for n in range(30)]


def test_none_skips_consumers_unless_they_take_it():
    def optional(item: int | None) -> str:
        return f"got {item}"

    graph = Graph()
    odd = graph.add("odd", lambda item: item if item % 2 else None)
    graph.add("strict", double, odd)
    graph.add("optional", optional, odd)
    with graph.run([1, 2]) as run:
        assert [result.outputs for result in run] == [
            {"strict": 2, "optional": "got 1"},
            {"strict": None, "optional": "got None"},
        ]
    assert run.stats().frames.done == 2


def test_lanes_work_at_the_same_time():
    meeting = threading.Barrier(4)
    graph = chain((lambda item: meeting.wait(20), {"lanes": 4}))
    assert sorted(values(graph, range(4))) == [0, 1, 2, 3]


def test_a_per_stream_node_has_its_own_state_params_and_order():
    def shuffle(item):
        time.sleep(0.001 * (item % 4))
        return item

    @flowlane.node(per_stream=True)
    class History:
        def __init__(self, *, tag: str) -> None:
            self.seen = [tag]

        def __call__(self, item):
            self.seen.append(item)
            return list(self.seen)

    history = History, {"options": {"tag": "$tag"}}
    graph = chain((shuffle, {"lanes": 4}), history, params={"tag": "usual"})
    streams = Stream(range(20), name="a"), Stream(range(50, 60), name="b", params={"tag": "own"})
    last = {result.stream: result["n1"] for result in graph.run(*streams)}
    assert last == {"a": ["usual", *range(20)], "b": ["own", *range(50, 60)]}


def test_a_batch_is_gathered_across_streams():
    @flowlane.node(batched=True)
    def company(items: list[int], contexts: list[Context]) -> list[list[str]]:
        return [sorted(ctx.stream for ctx in contexts)] * len(items)

    graph = chain((company, {"batch": {"size": 3, "wait": "20s"}}))
    assert values(graph, *(Stream([0], name=name) for name in "abc")) == [["a", "b", "c"]] * 3


def test_a_batch_that_cannot_fill_leaves_at_its_deadline():
    sizes = flowlane.node(batched=True)(lambda items: [len(items)] * len(items))
    graph = chain((sizes, {"batch": {"size": 8, "wait": "50ms"}}))
    seen = watch(graph)
    assert values(graph, [0]) == [1]
    assert reports(seen)[0].stages["n0"].wait_ms >= 49


def test_an_exception_in_a_batch_fails_that_frame_alone():
    @flowlane.node(batched=True)
    def picky(items):
        return [ValueError("three") if item == 3 else item for item in items]

    graph = chain((picky, {"batch": 4, "on_error": "continue"}))
    seen = watch(graph)
    assert values(graph, range(6)) == [0, 1, 2, 4, 5]
    failed = reports(seen)[3]
    assert (failed.outcome, failed.node, failed.reason) == ("failed", "n0", "ValueError: three")


def test_a_batch_of_the_wrong_length_is_an_error():
    graph = chain(flowlane.node(batched=True)(lambda items: [*items, 0]))
    with pytest.raises(flowlane.NodeError, match="must return a list of 1 values, not 2"):
        values(graph, [1])


def test_an_observer_sees_frames_and_events_and_is_no_stage():
    def noisy(item, ctx: Context):
        ctx.event("saw", item=item)
        return item

    graph = chain(noisy)
    seen = watch(graph)
    summary = graph.run(Stream([7], name="s")).wait()
    (event,) = events(seen, "saw")
    assert (event.node, event.stream, event.frame, event.fields) == ("n0", "s", 0, {"item": 7})
    assert reports(seen)[0].result["n0"] == 7
    assert list(summary.stages) == ["n0"]


def test_inputs_are_read_only():
    def scribble(array):
        array[0] = 1

    with pytest.raises(flowlane.NodeError, match="read-only"):
        chain(scribble).run([np.zeros(3)]).wait()


def test_lanes_share_one_thread_budget():
    def share(item, ctx: Context):
        return ctx.threads

    assert values(chain((share, {"lanes": 3})), [0], threads=7) == [2]


def test_a_node_may_return_its_own_changing_state():
    state = {"seen": []}
    got = values(chain(lambda item: state["seen"].append(item) or state), range(3))
    assert got == [{"seen": [0]}, {"seen": [0, 1]}, {"seen": [0, 1, 2]}]


def test_one_instance_cannot_be_per_stream():
    @flowlane.node(per_stream=True)
    class Tally:
        def __call__(self, item): ...

    with pytest.raises(flowlane.GraphError, match="give its class"):
        chain(Tally()).check()
