"""Live streams. The tests hold the stage by hand, so that no outcome depends on a clock."""

import gc
import itertools
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

import flowlane
from flowlane import Context, GraphError, Stream, StreamError
from tests.support.live import Camera, Turnstile, show
from tests.support.runs import chain, events, eventually, lines, our_threads, reports, watch


def endless(pause=0.002):
    for number in itertools.count():
        time.sleep(pause)
        yield number


def same(item):
    return item


def test_the_newest_frame_wins_and_each_drop_has_its_reason(tmp_path):
    camera, stage = Camera(), Turnstile()
    with chain(stage).run(camera.stream(), out=tmp_path) as run:
        show(run, camera, "a", "b", "c", "d")
        camera.put(None)
        stage.let_through(2)
        results = list(run)
    assert [(result.frame, result["n0"]) for result in results] == [(0, "a"), (3, "d")]
    assert abs((datetime.now(UTC) - results[0].utc).total_seconds()) < 60
    assert datetime.fromisoformat(lines(tmp_path / "results.jsonl")[0]["utc"]) == results[0].utc
    dropped = [line for line in lines(tmp_path / "evidence.jsonl", "frame") if "reason" in line]
    assert [(line["frame"], line["node"], line["reason"]) for line in dropped] == [
        (1, "n0", "superseded"),
        (2, "n0", "superseded"),
    ]
    assert run.stats().streams["cam"].drops == {"superseded": 2}


def test_a_busy_camera_cannot_starve_another_or_a_file():
    graph = chain(lambda item: time.sleep(0.01) or item)
    cameras = (Stream(endless(p), name=f"{p}", live=True) for p in (0.0005, 0.002))
    with graph.run(*cameras, Stream(range(30), name="file")) as run:
        order = [r.stream for r in itertools.takewhile(lambda r: r.frame != 29 or r.utc, run)]
    assert order.count("file") == 29
    assert all(abs(order.count(name) - 29) <= 8 for name in ("0.0005", "0.002"))


def test_cameras_are_batched_together():
    @flowlane.node(batched=True)
    def company(items, contexts: list[Context]):
        time.sleep(0.05)
        return [len({ctx.stream for ctx in contexts})] * len(items)

    graph = chain(lambda item: time.sleep(0.002) or item, (company, {"batch": 4}))
    with graph.run(*(Stream(endless(0.01), live=True) for _ in range(4))) as run:
        assert any(result["n1"] == 4 for result in itertools.islice(run, 100))


def test_max_latency_drops_before_the_costliest_stage_and_counts_late_after_it():
    def hiccup(item):
        time.sleep(0.35 * (item == "stale"))
        return item

    camera = Camera()
    graph = chain(hiccup, lambda item: time.sleep(0.4) or item)
    seen = watch(graph)
    with graph.run(camera.stream(max_latency="300ms")) as run:
        for count, item in enumerate(["first", "stale", "fresh"], 1):
            camera.put(item)
            eventually(lambda count=count: len(reports(seen)) == count)
        camera.put(None)
        assert [result["n1"] for result in run] == ["first", "fresh"]
    assert [(r.reason, r.node, r.late) for r in reports(seen)[1:]] == [
        ("max_latency", "n1", False),
        (None, None, True),
    ]
    assert run.stats().streams["cam"].late == 2


def test_unread_results_displace_the_cameras_oldest():
    camera = Camera()
    with chain(same, in_flight=3).run(camera.stream()) as run:
        for number in range(10):
            camera.put(number)
            eventually(lambda n=number: run.stats().frames.done == n + 1)
        camera.put(None)
        eventually(lambda: run.stats().streams["cam"].displaced == 7)
        assert [result.frame for result in run] == [7, 8, 9]


def test_a_paced_source_is_timed_from_when_its_frames_were_due():
    def stalling():
        yield from range(3)
        time.sleep(0.5)
        yield 3

    graph = chain(same)
    seen = watch(graph)
    results = list(graph.run(Stream(stalling(), realtime=True)))
    settled = sorted(reports(seen), key=lambda report: report.frame)
    arrivals = [report.arrived_ms - settled[0].arrived_ms for report in settled]
    assert arrivals == pytest.approx([0, 33.3, 66.7, 100], abs=0.1)
    assert (results[-1].time, settled[-1].latency_ms > 450) == (0.1, True)


def test_a_source_of_ones_own_reconnects():
    @flowlane.node(source=True)
    def flaky(source, ctx: Context):
        ctx.prefer_live()
        for _ in range(2):
            assert ctx.retry("no answer")
            states.append(ctx.stats().streams["cam"].state)
        yield "item", None

    graph, states = chain(flaky), []
    seen = watch(graph)
    stream = graph.run(Stream("anywhere", name="cam")).wait().streams["cam"]
    assert (states, stream.reconnects, stream.error) == (["reconnecting"] * 2, 1, None)
    assert len(events(seen, "reconnecting")) == 1
    assert events(seen, "reconnected")[0].fields["attempts"] == 2


def test_streams_come_and_go():
    closed = []

    @flowlane.node(per_stream=True)
    class Tag:
        def __init__(self, *, tag: str):
            self.tag = tag

        def __enter__(self): ...

        def __call__(self, item):
            return self.tag

        def __exit__(self, *exception):
            closed.append(self.tag)

    with chain((Tag, {"options": {"tag": "$tag"}}), params={"tag": "usual"}).run() as run:
        threads = our_threads()
        assert run.add_stream(Stream(endless(), name="a", live=True, params={"tag": "1"})) == "a"
        first = next(run)
        assert run.stats().streams["a"].last_frame_age_ms is not None
        with pytest.raises(GraphError, match="already has a stream named 'a'"):
            run.add_stream(Stream([], name="a"))
        run.remove_stream("a")
        assert (closed, run.stats().streams["a"].state) == (["1"], "stopped")
        read = run.stats().frames.read

        run.add_stream(Stream(endless(), name="a", live=True))
        again = next(result for result in run if result["n0"] == "usual")
        assert (again.frame >= read, again.time > first.time) == (True, True)
        run.remove_stream("a")
        with pytest.raises(GraphError, match="unknown stream 'b'"):
            run.remove_stream("b")
        eventually(lambda: our_threads() == threads)
    with pytest.raises(StreamError, match="the run has ended"):
        run.add_stream([1])


def test_a_stream_that_hangs_can_be_removed():
    camera = Camera()
    graph = chain(same)
    seen = watch(graph)
    with graph.run() as run:
        run.add_stream(camera.stream())
        show(run, camera, 1)
        run.remove_stream("cam")
        eventually(lambda: events(seen, "thread_abandoned"))
        camera.put(2)
        run.add_stream([7])
        assert [next(run)["n0"] for _ in range(2)] == [1, 7]


@pytest.mark.anyio
async def test_a_service_adds_and_removes_streams_and_outlives_their_failures():
    async with chain("decode", same).run() as run:
        await run.add_stream("no-such-file.mp4")
        await run.remove_stream("no-such-file.mp4")
    async with chain(same).run() as run:
        name = await run.add_stream(Stream(endless(), live=True))
        assert (await anext(run)).stream == name
        await run.remove_stream(name)
        await run.close()
    assert run.stats().streams[name].state == "stopped"


@pytest.mark.parametrize("seed", range(25))
def test_the_books_balance_whatever_comes_and_goes(seed, tmp_path):
    dice = random.Random(seed)

    def work(*items):
        time.sleep(random.random() / 300)
        return 1 / (items[0] % 7)

    graph, names = flowlane.Graph(), []
    for index in range(dice.randint(1, 4)):
        node, batch = dice.choice(
            [
                (work, None),
                (flowlane.node(per_stream=True)(lambda *items: work(*items)), None),
                (flowlane.node(batched=True)(lambda *columns: columns[0]), dice.randint(1, 5)),
            ]
        )
        inputs = dice.sample(names, dice.randint(0, min(2, index)))
        wiring = {"lanes": dice.randint(1, 3), "batch": batch, "on_error": "continue"}
        names.append(graph.add(f"n{index}", node, *inputs, **wiring))
    results = []
    with graph.run(out=tmp_path) as run:
        reader = threading.Thread(target=results.extend, args=(run,))
        reader.start()
        run.add_stream(Stream(range(40), name="file"))
        present = set()
        for _ in range(12):
            name = dice.choice("abc")
            if name in present:
                run.remove_stream(name)
            else:
                limit = dice.choice([None, "3ms"])
                run.add_stream(Stream(endless(), name=name, live=True, max_latency=limit))
            present ^= {name}
            time.sleep(dice.random() / 100)
        eventually(lambda: run.stats().streams["file"].state == "finished")
    reader.join()
    evidence, stats = lines(tmp_path / "evidence.jsonl", "frame"), run.stats()
    assert len({(line["stream"], line["frame"]) for line in evidence}) == len(evidence)
    frames = stats.frames
    assert len(evidence) == frames.read == frames.done + frames.dropped + frames.failed
    assert (stats.streams["file"].frames.read, stats.streams["file"].frames.dropped) == (40, 0)
    for name in stats.streams:
        own = [result.frame for result in results if result.stream == name]
        assert own == sorted(own)


def test_cameras_that_were_removed_keep_only_their_newest_unread_results():
    graph = chain(same, in_flight=4)
    with graph.run() as run:
        for number in range(20):
            name = run.add_stream((camera := Camera()).stream(f"cam{number}"))
            for frame in range(3):
                camera.put((number, frame))
                eventually(lambda n=name, f=frame: run.stats().streams[n].frames.done > f)
            camera.put(None)
            run.remove_stream(name)
        eventually(lambda: sum(s.displaced for s in run.stats().streams.values()) == 60 - 32)
        run.close()
        kept = [result["n0"] for result in run]
    assert kept == [(number, frame) for number in range(20) for frame in range(3)][-32:]


def test_the_results_of_a_removed_camera_are_freed_when_they_are_displaced():
    class Picture: ...

    alive = weakref.WeakSet()
    with chain(lambda item: alive.add(picture := Picture()) or picture).run() as run:
        for _ in range(100):
            name = run.add_stream(Stream([1], live=True))
            eventually(lambda name=name: run.stats().streams[name].state == "finished")
        eventually(lambda: gc.collect() is None or len(alive) <= 32 + 1)  # a lane keeps its last
    assert run.stats().frames.done == 100


def test_unnamed_streams_that_are_added_at_once_get_names_of_their_own():
    barrier, cameras = threading.Barrier(16), [Camera() for _ in range(160)]

    def add(camera):
        barrier.wait()
        return run.add_stream(Stream(camera, live=True))

    with chain(same).run() as run, ThreadPoolExecutor(16) as pool:
        names = list(pool.map(add, cameras))
        for camera in cameras:
            camera.put(None)
    assert len(set(names)) == len(cameras)


def test_a_file_that_is_slow_to_open_holds_up_no_other_stream(tmp_path, monkeypatch):
    (slow := tmp_path / "on a sleeping disk").write_bytes(b"frames")
    asked, awake, real_open = threading.Event(), threading.Event(), open

    def sleepy_open(path, *arguments, **settings):
        if path == str(slow):
            asked.set()
            assert awake.wait(30)
        return real_open(path, *arguments, **settings)

    monkeypatch.setattr("builtins.open", sleepy_open)
    graph = chain(flowlane.node(source=True)(lambda source: ((item, None) for item in source)))
    with graph.run() as run:
        run.add_stream(str(slow))
        assert asked.wait(30)
        run.add_stream(Stream(["other"]))
        assert next(run)["n0"] == "other"
        awake.set()


def test_a_camera_that_is_down_does_not_make_files_wait_for_admission():
    @flowlane.node(source=True)
    def source(items, ctx: Context):
        yield from ((item, None) for item in items)
        while ctx.stream == "cam" and ctx.retry("unplugged"):
            pass

    stage = Turnstile()
    with chain(source, stage, in_flight=5).run() as run:
        run.add_stream(Stream(["only"], name="cam", live=True))
        stage.let_through()
        assert next(run)["n1"] == "only"
        eventually(lambda: run.stats().streams["cam"].state == "reconnecting")
        run.add_stream(Stream(range(5), name="file"))
        # Beside a camera that is up, they would wait outside for the lane that the first holds.
        eventually(lambda: run.stats().stages["n1"].queued == 4)
        stage.let_through(5)
        assert [next(run)["n1"] for _ in range(5)] == list(range(5))
