import asyncio
import gc
import itertools
import threading
import weakref
from contextlib import suppress

import anyio
import pytest

import flowlane
from flowlane import NodeError, Stream, StreamError
from tests.support.runs import chain, events, eventually, lines, our_threads, reports, values, watch


def same(item):
    return item


def fails_on_five(item):
    if item == 5:
        raise KeyError("five")
    return item


def assert_settled(summary):
    frames = summary.frames
    assert frames.read == frames.done + frames.dropped + frames.failed
    assert our_threads() == []


def test_a_node_error_comes_after_the_results_before_it():
    got = []
    run = chain((fails_on_five, {"lanes": 3})).run(Stream(itertools.count(), name="cam"))
    with pytest.raises(NodeError, match="node 'n0' failed on frame 5 of stream 'cam'") as caught:
        got.extend(result.frame for result in run)
    assert got == [0, 1, 2, 3, 4]
    assert (caught.value.node, caught.value.stream, caught.value.frame) == ("n0", "cam", 5)
    assert isinstance(caught.value.__cause__, KeyError)
    assert_settled(run.stats())


def test_a_failed_stream_leaves_the_others_running():
    def broken():
        yield 1
        raise OSError("cable")

    got = []
    run = chain(same).run(Stream(broken(), name="bad"), Stream(range(200), name="good"))
    with pytest.raises(StreamError) as caught:
        got.extend(result.stream for result in run)
    assert (got.count("bad"), got.count("good")) == (1, 200)
    assert caught.value.failures == {"bad": "OSError: cable"}
    assert {n: s.state for n, s in run.stats().streams.items()} == {
        "bad": "failed",
        "good": "finished",
    }


def test_a_node_that_cannot_open_closes_those_that_did():
    left = []

    class Fine:
        def __enter__(self): ...
        def __call__(self, item): ...
        def __exit__(self, *exception):
            left.append(True)

    class Broken(Fine):
        def __enter__(self):
            raise RuntimeError("no licence")

    with pytest.raises(NodeError, match="node 'n0' failed: RuntimeError: no licence"):
        chain(Broken, Fine).run([1]).wait()
    assert left == [True]
    assert our_threads() == []


def test_unread_results_hold_the_source_back():
    with chain(same, in_flight=4).run(itertools.count()) as run:
        eventually(lambda: run.stats().frames.done == 4 and run.stats().frames.read == 5)
        assert [next(run).frame for _ in range(3)] == [0, 1, 2]
        eventually(lambda: run.stats().frames.read == 8)
    assert run.stats().frames.read == 8


def test_leaving_early_drops_the_frames_in_flight_and_closes_the_generator():
    closed = []

    @flowlane.node(source=True)
    def endless(source):
        try:
            yield from ((n, n) for n in itertools.count())
        finally:
            closed.append(True)

    graph = chain(endless, same, in_flight=2)
    seen = watch(graph)
    with graph.run("x") as run:
        eventually(lambda: run.stats().frames.read == 3)
    assert closed == [True]
    assert (reports(seen)[-1].outcome, reports(seen)[-1].reason) == ("dropped", "stopped")
    assert run.stats().state == "stopped"
    assert_settled(run.stats())


def test_close_finishes_the_frames_in_flight():
    with chain(same, same).run(itertools.count()) as run:
        got = [next(run).frame]
        run.close()
        got += [result.frame for result in run]
    assert got == list(range(run.stats().frames.read))


def test_a_run_without_streams_lasts_until_it_is_closed():
    with chain(same).run() as run:
        assert run.stats().state == "running"
        threading.Timer(0.05, run.close).start()
        assert list(run) == []


def test_a_stuck_thread_is_named_and_abandoned():
    entered, release = threading.Event(), threading.Event()
    graph = chain(lambda item: entered.set() or release.wait())
    seen = watch(graph)
    with graph.run([1], grace=0.05) as run:
        entered.wait()
    release.set()
    assert events(seen, "thread_abandoned")[0].fields == {"thread": "n0[0]"}
    assert run.stats().frames.dropped == 1


def test_a_graph_runs_again_but_a_run_does_not():
    graph = chain(same)
    assert values(graph, [1]) == values(graph, [1]) == [1]
    run = graph.run([1])
    run.wait()
    with pytest.raises(RuntimeError, match="only once"), run:
        pass


@pytest.mark.anyio
async def test_async_nodes_run_on_the_host_loop():
    async def thread(item):
        return threading.get_ident()

    async with chain(same, thread).run(range(3)) as run:
        assert [result["n1"] async for result in run] == [threading.get_ident()] * 3


@pytest.mark.anyio
async def test_a_node_error_reaches_an_async_caller_unwrapped():
    with pytest.raises(NodeError, match="frame 5"):
        async with chain(fails_on_five).run(range(9)) as run:
            await run.wait()


@pytest.mark.anyio
async def test_cancelling_releases_everything():
    async def never(item):
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        async with chain(same, never).run(itertools.count()) as run:
            await run.wait()
    assert scope.cancelled_caught
    assert run.stats().frames.dropped > 0
    assert_settled(run.stats())


@pytest.mark.anyio
async def test_results_that_are_always_ready_do_not_starve_the_loop():
    async def cancel():
        group.cancel_scope.cancel()

    async with chain(same).run(itertools.count()) as run, anyio.create_task_group() as group:
        group.start_soon(cancel)
        await run.wait()
    assert group.cancel_scope.cancelled_caught


@pytest.mark.anyio
async def test_a_plain_with_works_inside_a_running_loop():
    async def negate(item):
        await anyio.sleep(0)
        return -item

    assert values(chain(negate), range(3)) == [0, -1, -2]


def test_asyncio_task_cancellation_releases_everything():
    async def main():
        started = asyncio.Event()

        async def consume():
            async with chain(same).run(itertools.count()) as run:
                async for _ in run:
                    started.set()

        task = asyncio.create_task(consume())
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert our_threads() == []
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


def test_close_gives_up_on_a_node_that_is_stuck():
    entered, release = threading.Event(), threading.Event()
    with chain(lambda item: entered.set() or release.wait()).run([1], grace=0.05) as run:
        entered.wait()
        run.close()
        assert run.wait().frames.dropped == 1
    release.set()


def test_a_stuck_observer_costs_no_evidence(tmp_path):
    release = threading.Event()
    graph = chain(same)
    graph.add("stuck", flowlane.node(observer=True)(lambda report: release.wait()))
    with graph.run(range(3), out=tmp_path, grace=0.05) as run:
        eventually(lambda: run.stats().frames.done == 3)
    release.set()
    assert len(lines(tmp_path / "evidence.jsonl", "frame")) == 3
    assert "stuck[0]" in [line.get("thread") for line in lines(tmp_path / "evidence.jsonl")]


def test_an_observer_that_fails_to_close_fails_the_run_on_record(tmp_path):
    @flowlane.node(observer=True)
    class Unclosable:
        def __enter__(self): ...
        def __call__(self, report): ...
        def __exit__(self, *exception):
            raise OSError("lost")

    graph = chain(same)
    graph.add("late", Unclosable)
    with pytest.raises(NodeError, match="lost"):
        graph.run([1], out=tmp_path).wait()
    assert lines(tmp_path / "evidence.jsonl")[-1]["state"] == "failed"


def test_a_node_is_left_with_the_runs_error():
    told = []

    class Transaction:
        def __enter__(self): ...
        def __call__(self, item): ...
        def __exit__(self, kind, error, trace):
            told.append(kind)

    for items in ([1], [5]):
        with suppress(NodeError):
            chain(fails_on_five, Transaction).run(items).wait()
    assert told == [None, NodeError]


def test_an_async_iterable_that_is_cancelled_from_within_has_failed():
    async def items():
        yield 1
        (future := asyncio.get_running_loop().create_future()).cancel()
        await future

    with pytest.raises(StreamError, match="cancelled"):
        chain(same).run(items()).wait()


def test_a_run_inside_an_async_generator_can_be_closed_from_another_task():
    async def results():
        async with chain(same).run(itertools.count()) as run:
            async for result in run:
                yield result.frame

    async def main():
        generator = results()
        assert await anext(generator) == 0
        await asyncio.ensure_future(generator.aclose())

    asyncio.run(main())
    assert our_threads() == []


@pytest.mark.parametrize("delegate", [lambda run: run, iter])
def test_closing_a_generator_that_yields_from_a_run_leaves_it_running(delegate):
    def first_results(run):
        yield from delegate(run)

    with chain(same).run(range(100)) as run:
        results = first_results(run)
        assert next(results)["n0"] == 0
        results.close()
        assert [result["n0"] for result in run] == list(range(1, 100))
    assert run.stats().state == "finished"


@flowlane.node(per_stream=True)
class FailsToCloseAfterBad:
    def __enter__(self):
        self.items = []

    def __call__(self, item):
        self.items.append(item)
        return item

    def __exit__(self, *exception):
        if "bad" in self.items:
            raise OSError("cannot close")


def test_a_node_that_fails_to_close_for_one_request_leaves_the_service_up():
    graph = chain(FailsToCloseAfterBad)
    seen = watch(graph)
    with graph.run() as run:
        assert run.submit("bad")["n0"] == "bad"
        [event] = eventually(lambda: events(seen, "exit_failed"))
        assert run.submit("good")["n0"] == "good"
    assert (event.node, event.level) == ("n0", "error")
    assert "cannot close" in event.fields["reason"]


def test_a_node_that_continues_and_fails_to_close_fails_only_that_stream():
    with chain((FailsToCloseAfterBad, {"on_error": "continue"})).run() as run:
        run.add_stream(Stream(["bad"], name="first"))
        eventually(lambda: run.stats().streams["first"].state == "failed")
        run.add_stream(Stream(["good"], name="second"))
        assert [next(run)["n0"], next(run)["n0"]] == ["bad", "good"]
    assert "cannot close" in run.stats().streams["first"].error


def test_any_other_node_that_fails_to_close_for_a_stream_fails_the_run():
    with pytest.raises(NodeError, match="cannot close"):
        chain(FailsToCloseAfterBad).run(["bad"]).wait()


@pytest.mark.parametrize("raised", [asyncio.CancelledError, SystemExit])
@pytest.mark.parametrize("trait", [None, "per_stream", "observer"])
@pytest.mark.parametrize("is_async", [False, True])
def test_whatever_a_node_raises_as_it_opens_is_its_error(raised, trait, is_async):
    class Blocking:
        def __call__(self, item): ...
        def __exit__(self, *exception): ...
        def __enter__(self):
            raise raised

    class Awaiting:
        async def __call__(self, item): ...
        async def __aexit__(self, *exception): ...
        async def __aenter__(self):
            raise raised

    graph = chain(same)
    node = flowlane.node(**({trait: True} if trait else {}))(Awaiting if is_async else Blocking)
    graph.add("odd", node)
    with pytest.raises(NodeError, match=raised.__name__) as caught:
        graph.run([1]).wait()
    assert (caught.value.node, our_threads()) == ("odd", [])


def test_a_task_that_is_cancelled_again_and_again_still_closes_its_run():
    closing, may_close = threading.Event(), threading.Event()

    class SlowToClose:
        def __call__(self, item): ...
        def __enter__(self): ...
        def __exit__(self, *exception):
            closing.set()
            may_close.wait(30)

    async def consume():
        async with chain(SlowToClose).run():
            pass

    async def main():
        task = asyncio.create_task(consume())
        await asyncio.to_thread(closing.wait)
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0)
        assert not task.done()
        may_close.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert our_threads() == []

    asyncio.run(main())


def test_a_run_that_failed_is_freed_with_its_frames():
    class Picture: ...

    def fail(picture):
        raise ValueError("broken")

    alive = weakref.WeakSet()
    graph = chain(lambda item: alive.add(picture := Picture()) or picture, fail)
    with pytest.raises(NodeError, match="broken"):
        graph.run(range(20)).wait()
    gc.collect()
    assert len(alive) == 0
