import itertools
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import flowlane
from flowlane import Stream
from tests.support import clips
from tests.support.runs import chain, command_line, events, eventually, lines, watch
from tests.support.servers import MjpegCamera, free_port, web_server


def camera_graph(**options):
    return chain(("decode", {"options": {"timeout": 2, **options}}))


def wait_for_frames(results, count=5):
    before = len(results)
    eventually(lambda: len(results) >= before + count)


def wait_until_down(run, name="cam"):
    eventually(lambda: run.stats().streams[name].state == "reconnecting")
    return run.stats().streams[name]


@pytest.mark.parametrize("how", ["tcp", "udp", "rtmp", "hevc"])
def test_a_camera_gives_its_real_pictures(how, server, clip):
    server.start()
    server.publish(file := clip(codec="libx265" if how == "hevc" else "libx264"))
    url = f"rtmp://127.0.0.1:{server.rtmp_port}/cam" if how == "rtmp" else server.url()
    graph = camera_graph(transport="udp" if how == "udp" else "tcp")
    with graph.run(url, keep_frames=True) as run:
        results = [next(run) for _ in range(15)]
    assert {result.stream for result in results} == {"stream-0"}
    assert run.stats().streams["stream-0"].live
    originals = clips.shown(file, 160, 90)
    for result in results:
        assert min(clips.difference(result.image, original) for original in originals) < 0.5


def test_a_camera_outlives_every_kind_of_trouble(server, clip, collect):
    graph = camera_graph()
    seen = watch(graph)
    with graph.run(Stream(server.url(), name="cam")) as run:
        results = collect(run)
        assert "Connection refused" in wait_until_down(run).error
        server.start()
        publisher = server.publish(clip())
        wait_for_frames(results)

        publisher.kill()
        read = wait_until_down(run).frames.read
        time.sleep(0.5)
        assert run.stats().frames.read == read  # none is invented
        assert run.stats().streams["cam"].last_frame_age_ms >= 500
        publisher = server.publish(clip("320x240"))
        wait_for_frames(results)
        assert (results[-1].width, results[-1].height) == (320, 240)

        for process in (publisher, server.process):
            process.freeze()
            assert "has sent nothing for 2 s" in wait_until_down(run).error
            process.thaw()
            wait_for_frames(results)

        server.process.kill()
        wait_until_down(run)
        server.start()
        server.publish(clip())
        wait_for_frames(results)
    assert len(events(seen, "reconnected")) == run.stats().streams["cam"].reconnects >= 5
    assert [r.frame for r in results] == sorted({r.frame for r in results})
    assert [r.time for r in results] == sorted(r.time for r in results)
    on_the_clock = (results[-1].utc - results[0].utc).total_seconds()
    assert results[-1].time == pytest.approx(on_the_clock, rel=0.4)  # the gaps are in it


def test_dead_cameras_do_not_stop_a_healthy_one(server, clip, collect):
    server.start()
    server.publish(clip())
    dead = [f"rtsp://127.0.0.1:{free_port()}/cam" for _ in range(6)]
    with camera_graph().run(*dead, Stream(server.url(), name="cam")) as run:
        wait_for_frames(collect(run), 20)
        states = [stream.state for stream in run.stats().streams.values()]
    assert states == ["reconnecting"] * 6 + ["running"]


def test_an_mjpeg_camera_is_live_has_real_times_and_comes_back(collect):
    port = free_port()
    with camera_graph().run(Stream(f"http://127.0.0.1:{port}/video", name="cam")) as run:
        results = collect(run)
        for _ in range(2):
            wait_until_down(run)
            with web_server(MjpegCamera, port):
                wait_for_frames(results, 12)
    on_the_clock = (results[10].utc - results[0].utc).total_seconds()
    assert results[10].time - results[0].time == pytest.approx(on_the_clock, abs=0.2)
    assert results[10].time > 0.7  # at FFmpeg's made-up 25 fps it would be 0.4


def test_a_reader_that_falls_behind_skips_to_a_fresh_key_frame(server, clip):
    @flowlane.node(source=True)
    def slow_decode(source, ctx: flowlane.Context):
        for item in flowlane.node_info("decode").target(source, ctx):
            time.sleep(0.1)
            yield item

    server.start()
    server.publish(clip())
    graph = chain(slow_decode)
    seen = watch(graph)
    with graph.run(server.url()) as run:
        results = [next(run) for _ in range(45)]
    on_the_clock = (results[-1].utc - results[0].utc).total_seconds()
    assert events(seen, "decoder_behind")
    assert results[-1].time > on_the_clock - 2  # it would trail by 3 s, and ever more


def test_publishing_survives_the_servers_restart(server, clip, collect):
    server.start()
    graph = chain("decode", ("write_video", {"options": {"url": server.url("{stream}")}}))
    seen = watch(graph)
    long = clips.pattern(clip(), frames=3000)
    with graph.run(Stream(long, name="cam2", realtime=True)) as publishing:
        collect(publishing)
        with camera_graph(timeout=5).run(Stream(server.url("cam2"), name="cam")) as viewing:
            results = collect(viewing)
            wait_for_frames(results)
            server.process.kill()
            wait_until_down(viewing)
            eventually(lambda: events(seen, "publish_failed"))
            server.start()
            wait_for_frames(results)
    assert (results[-1].width, results[-1].height) == (160, 90)
    assert events(seen, "publish_resumed")[0].fields["unsent"] > 0


def test_a_publishing_server_that_hangs_holds_nothing_up(server):
    server.start()
    graph = chain(("write_video", {"options": {"url": server.url(), "crf": 1}}))
    seen, noise = watch(graph), np.random.default_rng(0).integers(0, 256, (4, 360, 640, 3), "u1")
    with graph.run(itertools.cycle(noise)) as run:
        for result in run:
            if result.frame == 20:
                server.process.freeze()
            if events(seen, "publish_failed"):
                break
        assert len(list(itertools.islice(run, 200))) == 200
        server.process.kill()


def test_two_streams_cannot_publish_to_one_address(server):
    graph = chain(("write_video", {"options": {"url": server.url()}}))
    streams = (itertools.repeat(np.zeros((16, 16, 3), "u1")) for _ in range(2))
    with pytest.raises(flowlane.NodeError, match=r"put \{stream\} in the URL"):
        graph.run(*streams).wait()


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_the_command_while_a_camera_hangs(sent, code, server, clip, tmp_path):
    server.start()
    server.publish(clip())
    (graph := tmp_path / "g.yaml").write_text("nodes: {a: {use: decode, with: {timeout: 10m}}}")
    results = tmp_path / "o/results.jsonl"
    with subprocess.Popen(command_line("run", graph, server.url(), "--out", results.parent)) as run:
        try:
            eventually(lambda: results.exists() and results.stat().st_size)
            server.process.freeze()
            time.sleep(0.2)
            run.send_signal(sent)
            assert run.wait(30) == code
        finally:
            run.kill()
    frames = lines(tmp_path / "o/evidence.jsonl", "end")[0]["frames"]
    assert frames["read"] == frames["done"] + frames["dropped"]


def test_cameras_that_are_slow_to_answer_are_all_called_at_once():
    everyone = threading.Barrier(40, timeout=60)

    class Slow(MjpegCamera):
        def do_GET(self):
            everyone.wait()
            super().do_GET()

    with web_server(Slow) as server:
        urls = [f"{server.url}/{number}" for number in range(everyone.parties)]
        with camera_graph(timeout=60).run(*urls) as run:
            eventually(lambda: all(s.frames.done for s in run.stats().streams.values()), 90)
    assert [(s.live, s.reconnects) for s in run.stats().streams.values()] == [(True, 0)] * 40
