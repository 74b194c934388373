"""Real and awkward files, each against its known right result and what ffmpeg shows."""

import numpy as np
import pytest

from flowlane import StreamError
from tests.support import clips
from tests.support.decoding import decoded
from tests.support.runs import chain, values

DAMAGE = "damaged_packet"
EXACTLY = "-sws_flags", "accurate_rnd+full_chroma_int"


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize(
    ("name", "frames", "size", "events"),
    [
        ("awkward/rot90.mp4", 30, (180, 320), set()),
        ("awkward/rot180.mp4", 30, (320, 180), set()),
        ("files/sample_rotate_and_reflect.mp4", 30, (720, 1080), set()),
        ("awkward/anamorphic.mp4", 30, (320, 180), set()),
        ("files/bbb_800x640_768kbps_30fps_avc_2b_firstpts_10_sec.mp4", 120, (1137, 640), set()),
        ("awkward/vfr.mp4", 35, (320, 180), set()),
        ("awkward/reschange.ts", 60, (320, 180), set()),
        ("awkward/ptsreset.ts", 60, (320, 180), {"timestamp_jump"}),
        ("awkward/odd.webm", 30, (321, 181), set()),
        ("files/bear-vp9-odd-dimensions.webm", 30, (161, 121), set()),
        ("awkward/tenbit.mp4", 30, (320, 180), set()),
        ("files/h265_10bits.mp4", 30, (200, 200), set()),
        ("awkward/trimmed.mp4", 60, (320, 180), set()),
        ("awkward/nocount.webm", 30, (320, 180), set()),
        ("awkward/corrupt.mp4", 89, (320, 180), {DAMAGE}),
        ("awkward/truncated.mp4", 60, (320, 180), {DAMAGE, "truncated"}),
        ("awkward/interlaced.mp4", 30, (320, 240), set()),
        ("awkward/multitrack.mov", 60, (320, 180), set()),
        ("files/cars_320x240.mjpeg", 30, (320, 240), set()),
        ("files/sample_av1.mp4", 30, (1080, 720), set()),
        ("files/sample_fragmented.mp4", 30, (1080, 720), set()),
        ("files/sample_h264.ts", 30, (854, 480), set()),
        ("files/sample_android_slow_motion.mp4", 7, (1280, 720), set()),
    ],
)
def test_a_file_gives_its_right_result(name, frames, size, events, threads, data):
    results, seen = decoded(data / name, threads=threads)
    assert [result.frame for result in results] == list(range(frames))
    assert ((results[0].width, results[0].height), set(seen)) == (size, events)
    times = [result.time for result in results]
    assert times == sorted(set(times))
    assert times[0] == 0
    assert (
        clips.difference(results[0].image, clips.shown(data / name, *size, "-frames:v", 1)[0]) < 3
    )


def test_variable_frame_times(data):
    assert decoded(data / "awkward/vfr.mp4")[0][-1].time == pytest.approx(1.8)


def test_a_change_of_resolution(data):
    sizes = [(r.width, r.height) for r in decoded(data / "awkward/reschange.ts")[0]]
    assert sizes == [(320, 180)] * 30 + [(640, 480)] * 30


def test_ten_bits_look_like_eight(data):
    ten, eight = (decoded(data / f"awkward/{name}.mp4")[0][9].image for name in ("tenbit", "base"))
    assert clips.difference(ten, eight) < 4


@pytest.mark.parametrize("name", ["bt709_tv.mp4", "bt709_pc.mp4"])
def test_colour_on_every_path(name, data, tmp_path):
    clip, options = data / "awkward" / name, {"size": 32, "resize": "stretch", "divide": 1}
    chain("decode", "write_video").run(clip, out=tmp_path).wait()
    for rgb in (
        decoded(clip)[0][0].image[5, 5],
        values(chain("decode", ("preprocess", {"options": options})), clip)[0].numpy()[0, :, 5, 5],
        clips.shown(tmp_path / "annotated.mp4", 320, 180, *EXACTLY)[0, 5, 5],
    ):
        assert np.array(rgb, float) == pytest.approx([32, 192, 64], abs=3)


def test_the_model_sees_a_rotated_and_mirrored_file_upright(data):
    clip = data / "files/sample_rotate_and_reflect.mp4"
    options = {"size": [72, 108], "dtype": "uint8", "axes": "nhwc"}
    tensor = values(chain("decode", ("preprocess", {"options": options})), clip)[0]
    assert clips.difference(tensor[0], clips.shown(clip, 72, 108, "-frames:v", 1)[0]) < 4


def test_sound_alone_is_no_video(data):
    with pytest.raises(StreamError, match="there is no video in it"):
        decoded(data / "files/sample_audio_only.mp4")


@pytest.mark.parametrize("name", ["corrupt.mp4", "truncated.mp4"])
def test_strict_fails_on_damage(name, data):
    with pytest.raises(StreamError, match="it is damaged"):
        decoded(data / "awkward" / name, strict=True)
