"""Pacing, admission, batches and backoff, on a clock that the tests move."""

import queue

import pytest

import flowlane
from flowlane import Context, GraphError, Stream
from flowlane.testing import ManualClock
from tests.support.live import Camera, Turnstile, show
from tests.support.runs import chain, events, eventually, reports, watch


@pytest.fixture
def clock():
    return ManualClock()


def same(item):
    return item


def test_a_paced_stream_gives_each_frame_when_it_is_due(clock):
    @flowlane.node(source=True)
    def timed(times):
        yield from ((time, time) for time in times)

    graph = chain(timed, same)
    seen = watch(graph)
    with graph.run(Stream([0, 60, 90, 3600], realtime=True), clock=clock) as run:
        for count, wait in enumerate([60, 30, 3510], 1):
            next(run)
            assert eventually(lambda: clock.alarms) == [wait]
            assert run.stats().frames.read == count
            clock.advance(wait)
        assert [result.time for result in run] == [3600]
    assert [report.arrived_ms for report in reports(seen)] == [0, 60_000, 90_000, 3_600_000]
    assert [report.latency_ms for report in reports(seen)] == [0] * 4


def test_a_camera_frame_is_admitted_just_before_the_busy_stage_comes_free(clock):
    camera, stage = Camera(), Turnstile()
    graph = chain(stage)
    seen = watch(graph)
    with graph.run(camera.stream(), clock=clock) as run:
        show(run, camera, "measured")
        stage.got.get()
        clock.advance(10)
        stage.let_through()
        next(run)

        show(run, camera, "second")
        stage.got.get()
        show(run, camera, "too early")
        assert eventually(lambda: clock.alarms) == [pytest.approx(10, abs=0.01)]
        clock.advance(9)
        show(run, camera, "fresh")
        assert run.stats().stages["n0"].queued == 0
        clock.advance(1)
        eventually(lambda: run.stats().stages["n0"].queued == 1)
        stage.let_through(2)
        camera.put(None)
        assert [result["n0"] for result in run] == ["second", "fresh"]
    outcomes = {report.frame: (report.reason, report.latency_ms) for report in reports(seen)}
    assert outcomes == {
        0: (None, 10_000),
        1: (None, 10_000),
        2: ("superseded", 9000),
        3: (None, 1000),
    }


def test_a_batch_waits_as_long_as_it_may_and_no_longer(clock):
    sizes = flowlane.node(batched=True)(lambda items: [len(items)] * len(items))
    graph, items = chain((sizes, {"batch": {"size": 4, "wait": "60s"}})), Camera()
    seen = watch(graph)
    with graph.run(Stream(items), clock=clock) as run:
        show(run, items, "first")
        assert eventually(lambda: clock.alarms) == [60]
        clock.advance(59)
        show(run, items, "second")
        eventually(lambda: clock.alarms == [1] and not run.stats().stages["n0"].queued)
        assert run.stats().frames.done == 0
        clock.advance(1)
        assert [next(run)["n0"], next(run)["n0"]] == [2, 2]
        items.put(None)
    assert reports(seen)[0].stages["n0"].wait_ms == 60_000


def test_backoff_doubles_to_five_seconds_and_begins_anew_after_a_good_spell(clock):
    answers = queue.SimpleQueue()

    @flowlane.node(source=True)
    def flaky(source, ctx: Context):
        ctx.prefer_live()
        for is_up in iter(answers.get, None):
            if is_up:
                yield "frame", None
            elif not ctx.retry("no answer"):
                return

    def fail_and_wait():
        answers.put(False)
        [pause] = eventually(lambda: clock.alarms)
        clock.advance(pause + 1e-9)
        return pause

    graph = chain(flaky)
    seen = watch(graph)
    with graph.run("anywhere", clock=clock) as run:
        pauses = [fail_and_wait() for _ in range(7)]
        answers.put(True)
        next(run)
        pauses.append(fail_and_wait())  # it failed again at once
        answers.put(True)
        next(run)
        clock.advance(60)
        pauses.append(fail_and_wait())
        answers.put(None)
    for pause, longest in zip(pauses, [0.25, 0.5, 1, 2, 4, 5, 5, 5, 0.25], strict=True):
        assert 0.8 * longest <= pause <= longest
    down_seconds = pytest.approx(sum(pauses[:7]), abs=0.001)
    assert events(seen, "reconnected")[0].fields == {"attempts": 7, "down_seconds": down_seconds}


def test_a_node_that_is_stuck_is_named_while_the_run_goes_on_and_again_at_twice_the_time(clock):
    graph = chain(same, stage := Turnstile())
    seen = watch(graph)
    with graph.run(Stream(["item"], name="file"), clock=clock) as run:
        stage.got.get()
        for count, seconds in enumerate([10, 10], 1):
            clock.advance(seconds)
            eventually(lambda count=count: len(events(seen, "node_stuck")) == count)
        stage.let_through()
        assert run.wait().state == "finished"
    assert [(e.node, e.stream, e.frame, e.level, e.fields) for e in events(seen, "node_stuck")] == [
        ("n1", "file", 0, "warning", {"phase": "working", "seconds": seconds})
        for seconds in (10, 20)
    ]


def test_what_is_no_clock_and_no_step_forward_is_refused(clock):
    with pytest.raises(GraphError, match="ManualClock"):
        chain(same).run([1], clock=lambda: 0)
    with pytest.raises(ValueError, match="-1 seconds"):
        clock.advance(-1)


def test_each_thirtieth_of_a_second_gives_one_frame(clock):
    with chain(same).run(Stream(range(100), realtime=True), clock=clock) as run:
        for number in range(100):
            assert next(run)["n0"] == number
            assert run.stats().frames.read == number + 1
            clock.advance(1 / 30)


def test_a_node_that_is_slow_on_every_other_frame_gets_no_backlog(clock):
    graph = chain(flowlane.node(fusable=True)(lambda item: clock.advance(item % 2) or item))
    with graph.run(range(200), clock=clock) as run:
        backlogs = [run.stats().frames.read - taken for taken, _ in enumerate(run, 1)]
    assert max(backlogs) <= 4  # its three credits, and a frame that waits for one
