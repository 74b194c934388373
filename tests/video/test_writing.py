import subprocess

import numpy as np
import pytest

import flowlane
from flowlane import Context, GraphError, Stream
from tests.support import clips
from tests.support.runs import chain, command_line, eventually, lines


def times_of(path):
    packets = clips.probe(path, "-select_streams", "v", "-show_packets")["packets"]
    return [float(packet["pts_time"]) for packet in packets]


def test_missing_frames_do_not_speed_it_up(tmp_path):
    def some(frame, ctx: Context):
        return frame if ctx.frame in (0, 1, 30, 89) else None

    clip = clips.numbered(tmp_path / "clip.mp4", 90)
    chain("decode", some, "write_video").run(clip, out=tmp_path / "o").wait()
    video = tmp_path / "o/annotated.mp4"
    assert times_of(video) == pytest.approx([0, 1 / 30, 1, 89 / 30], abs=0.001)
    assert clips.shown(video, 8, 8).mean(axis=(1, 2, 3)) == pytest.approx([0, 2, 60, 178], abs=3)
    assert b"moof" in video.read_bytes()


def test_a_night_without_frames_is_cut_to_an_hour(tmp_path):
    @flowlane.node(source=True)
    def camera(source):
        yield from ((np.zeros((16, 16, 3), np.uint8), time) for time in (0, 1, 40_000, 40_001))

    chain(camera, "write_video").run("night", out=tmp_path).wait()
    assert times_of(tmp_path / "annotated.mp4") == pytest.approx([0, 1, 3601, 3602])


def test_odd_sizes_are_padded_and_a_new_size_is_fitted(tmp_path):
    frames = [np.full((*size, 3), 200, np.uint8) for size in ((61, 121), (100, 100))]
    chain("write_video").run(frames, out=tmp_path).wait()
    (track,) = clips.probe(tmp_path / "annotated.mp4", "-show_streams")["streams"]
    assert (track["width"], track["height"]) == (122, 62)
    first, second = clips.shown(tmp_path / "annotated.mp4", 122, 62)[:, 30, [2, 60], 0]
    assert [*first, *second] == pytest.approx([200, 200, 0, 200], abs=5)


def test_each_stream_gets_a_file(tmp_path):
    frame = np.zeros((16, 16, 3), np.uint8)
    streams = Stream([frame] * 2, name="gate"), Stream([frame] * 3, name="yard")
    chain("write_video").run(*streams, out=tmp_path).wait()
    assert [len(times_of(tmp_path / f"annotated.{s.name}.mp4")) for s in streams] == [2, 3]


@pytest.mark.parametrize("start", [0, 0.5])
@pytest.mark.parametrize(
    ("name", "codec", "written"),
    [
        ("a.mp4", "aac", "aac"),
        ("a.ts", "aac", "aac"),
        ("a.mkv", "libopus", "opus"),
        ("a.avi", "libmp3lame", "mp3"),
        ("b.mkv", "libmp3lame -ar 8000", "aac"),
        ("a.mov", "pcm_mulaw", "aac"),
    ],
)
def test_sound_stays_in_step(name, codec, written, start, tmp_path):
    beep = "aevalsrc='sin(4000*t)*gte(t,1)':d=2:s=48000"
    clip = tmp_path / name
    inputs = "-f", "lavfi", "-i", "testsrc2=size=64x48:rate=30:d=2", "-f", "lavfi", "-i", beep
    clips.ffmpeg(*inputs, "-c:v", "libx264", "-bf", 0, "-c:a", *codec.split(), clip)
    graph = chain(
        ("decode", {"options": {"start": start}}), ("write_video", {"options": {"audio": True}})
    )
    graph.run(clip, out=tmp_path / "o").wait()
    video = tmp_path / "o/annotated.mp4"
    tracks = clips.probe(video, "-show_streams")["streams"]
    assert [track["codec_name"] for track in tracks] == ["h264", written]
    aligned = "-af", "aresample=1000:async=1:first_pts=0:min_hard_comp=0.001"
    level = "aeval='abs(val(0))'"
    raw = clips.ffmpeg(
        "-i", video, aligned[0], f"{level},{aligned[1]}", "-ac", 1, "-f", "f32le", "-"
    )
    samples = np.frombuffer(raw, np.float32)
    assert np.argmax(samples > 0.2) / 1000 == pytest.approx(1 - start, abs=0.06)
    assert len(samples) / 1000 == pytest.approx(2 - start, abs=0.1)


def test_it_plays_after_a_kill(tmp_path):
    clip = clips.numbered(tmp_path / "clip.mp4", 3000)
    graph = tmp_path / "g.yaml"
    graph.write_text("nodes: {a: {use: decode}, b: {use: write_video, input: a}}")
    results = tmp_path / "o/results.jsonl"
    with subprocess.Popen(
        command_line("run", graph, clip, "--realtime", "--out", results.parent)
    ) as run:
        eventually(lambda: results.exists() and results.read_text().count("\n") > 50)
        run.kill()
    video = tmp_path / "o/annotated.mp4"
    assert times_of(video)[-1] > lines(results)[-1]["time"] - 1.5
    assert len(clips.shown(video, 8, 8)) == len(times_of(video)) > 10


@pytest.mark.parametrize(
    ("options", "message"),
    [({"name": "../a.mp4"}, "plain file name"), ({"url": "http://127.0.0.1/a"}, "rtsp://")],
)
def test_wrong_options_are_refused_before_the_run(options, message):
    with pytest.raises(GraphError, match=message):
        chain(("write_video", {"options": options})).check()
