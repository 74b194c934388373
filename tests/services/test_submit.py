import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from PIL import Image, ImageCms

import flowlane
from flowlane import BadInput, NodeError, Overloaded, Stream, StreamError, TooLarge
from tests.support import clips, models
from tests.support.runs import chain, eventually, lines, reports, watch


def double(item):
    return 2 * item


def pixels(frame):
    return frame.rgb()


class Door:
    """A node that holds every frame until it is opened."""

    def __init__(self):
        self.seen, self.opened = [], threading.Event()

    def __call__(self, item):
        self.seen.append(item)
        assert self.opened.wait(60)
        return item


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.005)


@pytest.mark.anyio
async def test_each_answer_goes_to_its_own_caller_and_they_share_batches():
    @flowlane.node(batched=True)
    def slowly(items):
        time.sleep(random.Random(items[0]).random() / 100)
        return [2 * item for item in items]

    async def ask(number):
        answers[number] = (await run.submit(number))["n0"]

    answers = {}
    async with (
        chain((slowly, {"batch": 8, "lanes": 3})).run(max_requests=30) as run,
        anyio.create_task_group() as group,
    ):
        for number in range(200):
            group.start_soon(ask, number)
    assert answers == {number: 2 * number for number in range(200)}
    assert run.stats().stages["n0"].mean_batch > 2
    assert run.stats().streams["requests"].frames.done == 200


def test_requests_are_batched_with_a_camera_whose_results_nobody_reads():
    batches = []

    @flowlane.node(batched=True)
    def note(items):
        batches.append(set(items))
        return items

    graph = chain((note, {"batch": {"size": 2, "wait": "500ms"}}))
    with graph.run(Stream(["camera"], realtime=True, loop=True, name="c")) as run:
        eventually(lambda: run.stats().streams["c"].displaced)
        eventually(lambda: run.submit("mine")["n0"] == "mine" and {"camera", "mine"} in batches)


def test_a_flood_of_requests_leaves_a_camera_its_turns():
    def slow(item):
        time.sleep(0.04)
        return item

    graph = chain(slow)
    seen = watch(graph)
    with graph.run(Stream([0], realtime=True, loop=True, name="c")) as run:
        list(ThreadPoolExecutor(20).map(run.submit, range(40)))
    order = [report.stream for report in reports(seen) if report.outcome == "done"]
    assert order[order.index("requests") :].count("c") >= 20


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"])
def test_an_encoded_image_gives_what_its_file_gives(tmp_path, kind):
    picture = Image.radial_gradient("L").resize((90, 60)).convert("RGB")
    picture.paste((250, 20, 20), (0, 0, 30, 20))
    (exif := Image.Exif())[0x0112] = 6 if kind == "JPEG" else 1
    picture.save(file := tmp_path / f"a.{kind.lower()}", kind, exif=exif)
    graph = chain("decode", pixels)
    with graph.run() as run:
        result = run.submit(file.read_bytes())
    assert (result.width, result.height) == ((60, 90) if kind == "JPEG" else (90, 60))
    np.testing.assert_array_equal(result["n1"], next(iter(list(graph.run(file))))["n1"])
    expected = picture.rotate(-90, expand=True) if kind == "JPEG" else picture
    assert clips.difference(result["n1"], np.asarray(expected)) < 4


def test_bad_input_reaches_only_its_caller(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (200, 200, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.jpg")
    bad = [
        (b"", "empty"),
        (b"#EXTM3U\n#EXTINF:1,\nclip.ts\n", "not an image"),
        ((tmp_path / "a.jpg").read_bytes()[:5000], "cut off"),
        (clips.encoded()[:70], "damaged or cut off"),
        (np.zeros((4, 4)), r"uint8\[height, width, 3\]"),
        ("a.jpg", "not its path"),
        (None, "RGB array"),
    ]
    graph = chain(("decode", {"options": {"max_pixels": 40_000, "start": 5}}), repr)
    with graph.run(out=tmp_path / "run") as run:
        for data, message in bad:
            with pytest.raises(BadInput, match=message):
                run.submit(data)
        with pytest.raises(TooLarge, match=r"201x200.*40,000 pixels"):
            run.submit(clips.encoded(size=(201, 200)))
        assert run.submit(noise)["n1"] == "Frame(200x200)"
    outcomes = [
        (f["outcome"], f.get("node")) for f in lines(tmp_path / "run/evidence.jsonl", "frame")
    ]
    assert outcomes == [("failed", "n0")] * 8 + [("done", None)]


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's
def test_damaged_images_raise_nothing_else():
    dice = random.Random(7)
    with chain("decode", repr).run() as run:
        for kind in ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"] * 40:
            data = bytearray(clips.encoded(size=(24, 16), kind=kind))
            for _ in range(dice.randint(1, 6)):
                data[dice.randrange(min(len(data), 200))] = dice.randrange(256)
            try:
                assert run.submit(data)["n1"].startswith("Frame(")
            except BadInput:
                continue
    assert 0 < run.stats().frames.failed < 240


def test_a_node_that_raises_on_a_request_does_not_end_the_run():
    with chain(lambda item: 1 / item).run() as run:
        with pytest.raises(
            NodeError, match="'n0' failed on frame 0 of stream 'requests'"
        ) as raised:
            run.submit(0)
        assert isinstance(raised.value.__cause__, ZeroDivisionError)
        assert run.submit(4)["n0"] == 0.25


def test_no_request_sees_the_state_of_another(tmp_path):
    model = models.one_box(tmp_path / "m.onnx")
    with flowlane.load("track", model=model, motion=True, video=True).run() as run:
        found = [run.submit(clips.encoded())["detections"] for _ in range(3)]
    assert [list(each.track_id) for each in found] == [[1]] * 3


@pytest.mark.anyio
async def test_overload_is_refused_or_waited_out():
    door = Door()
    async with chain(door).run(max_requests=2) as run, anyio.create_task_group() as group:
        for number in range(3):
            group.start_soon(run.submit, number)
        await until(lambda: run.stats().frames.read == 2)
        with pytest.raises(Overloaded, match="2 requests"):
            await run.submit(9, wait=False)
        door.opened.set()
    assert sorted(door.seen) == [0, 1, 2]
    assert run.stats().streams["requests"].drops == {"overloaded": 1}


@pytest.mark.anyio
async def test_cancelling_leaks_nothing_and_saves_the_work():
    door, kept = Door(), []

    async def ask():
        kept.append(weakref.ref(picture := np.zeros(9)))
        await run.submit(picture)

    async with chain(door).run(max_requests=20) as run:
        async with anyio.create_task_group() as group:
            for _ in range(30):
                group.start_soon(ask)
            await until(lambda: door.seen and run.stats().frames.read == 20)
            group.cancel_scope.cancel()
        door.opened.set()
        await until(lambda: run.stats().streams["requests"].drops == {"cancelled": 20})
        assert len(door.seen) == 1
        door.opened.clear()
        async with anyio.create_task_group() as group:  # every place is free again
            for number in range(20):
                group.start_soon(run.submit, number, False)
            await until(lambda: run.stats().frames.read == 40)
            door.opened.set()
        door.seen.clear()
        gc.collect()
        assert not [reference for reference in kept if reference() is not None]


@pytest.mark.parametrize("is_gentle", [True, False])
def test_an_ending_run_answers_every_request(is_gentle):
    door = Door()
    with (
        ThreadPoolExecutor(12) as callers,
        chain(door, double).run(grace=0.3 + 9 * is_gentle) as run,
    ):
        asked = [callers.submit(run.submit, number) for number in range(12)]
        eventually(lambda: run.stats().frames.read == 12)
        if is_gentle:
            run.close()
            door.opened.set()
            run.wait()
    door.opened.set()
    if is_gentle:
        assert [each.result()["n1"] for each in asked] == list(range(0, 24, 2))
    else:
        assert all(isinstance(each.exception(), StreamError) for each in asked)
        assert run.stats().streams["requests"].drops == {"stopped": 12}
    with pytest.raises(StreamError, match="the run has ended"):
        run.submit(1)


def test_runs_in_one_process_share_the_cores():
    lock, busy, most = threading.Lock(), [0], [0]

    def heavy(item, ctx: flowlane.Context):
        with ctx.cores():
            with lock:
                busy[0] += 1
                most[0] = max(most[0], busy[0])
            time.sleep(0.01)
            with lock:
                busy[0] -= 1

    budget = flowlane.thread_budget()
    graph = chain((heavy, {"lanes": budget}))
    with graph.run() as a, graph.run() as b, ThreadPoolExecutor(6 * budget) as callers:
        list(callers.map(lambda run: run.submit(1), [a, b] * 10 * budget))
    assert most == [budget]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_request_that_fails_a_batch_fails_alone(is_async):
    def invert(items):
        return [1 / item for item in items]

    async def invert_later(items):
        return invert(items)

    node = flowlane.node(batched=True)(invert_later if is_async else invert)
    graph = chain((node, {"batch": {"size": 4, "wait": "30s"}}))
    with graph.run() as run, ThreadPoolExecutor(4) as callers:
        first, *others = [callers.submit(run.submit, item) for item in (0, 1, 2, 4)]
        assert [other.result()["n0"] for other in others] == [1, 0.5, 0.25]
        assert isinstance(first.exception(), NodeError)


def test_images_that_ffmpeg_misreads():
    more = {"save_all": True, "append_images": [Image.new("RGB", (128, 64))]}
    odd = clips.encoded(kind="TIFF", compression="jpeg"), clips.encoded(kind="WEBP", **more)
    with chain("decode", pixels).run() as run:
        for data in odd:
            np.testing.assert_allclose(run.submit(data)["n1"][9, 9], [200, 30, 30], atol=4)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_a_png_with_a_colour_profile_crashes_nothing(mode, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    (exif := Image.Exif())[0x0112] = 2  # mirrored
    (picture := Image.new("RGB", (40, 20))).paste((255, 255, 255), (0, 0, 20, 20))
    picture.convert(mode).save(file := tmp_path / "a.png", icc_profile=profile, exif=exif)
    with chain("decode", pixels).run() as run:
        run.add_stream(file)
        for result in (next(run), run.submit(file.read_bytes())):
            assert result["n1"][5, [5, 35], 0].tolist() == [0, 255]
    gc.collect()


def test_a_stream_named_requests_is_not_taken_for_the_requests(tmp_path):
    with chain(double).run(out=tmp_path) as run:
        run.add_stream(flowlane.Stream(range(3), name="requests"))
        results = [next(run) for _ in range(3)]
        answer = run.submit(10)
        with pytest.raises(flowlane.GraphError, match="taken by what is submitted"):
            run.add_stream(flowlane.Stream([], name=answer.stream))
    assert [(r.stream, r.is_request) for r in results] == [("requests", False)] * 3
    assert (answer.stream, answer.is_request, answer["n0"]) == ("requests#2", True, 20)
    done = {name: stream.frames.done for name, stream in run.stats().streams.items()}
    assert done == {"requests": 3, "requests#2": 1}
