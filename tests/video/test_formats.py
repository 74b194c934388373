import random
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from flowlane import StreamError
from tests.support import clips
from tests.support.decoding import decoded
from tests.support.runs import chain, values


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("grey.mkv", "-c:v ffv1 -pix_fmt gray"),
        ("grey16.mkv", "-c:v ffv1 -pix_fmt gray16le"),
        ("422.mov", "-c:v prores -pix_fmt yuv422p10le"),
        ("444.mp4", "-c:v libx264 -pix_fmt yuv444p"),
        ("full.avi", "-c:v mjpeg -pix_fmt yuvj422p -q:v 2"),
        ("palette.gif", "-r 25"),
        ("palette.avi", "-c:v rawvideo -pix_fmt pal8"),
        ("alpha.mov", "-c:v png -pix_fmt rgba"),
        ("ten.mp4", "-c:v libx265 -pix_fmt yuv420p10le -x265-params log-level=0"),
        ("vp8.webm", "-c:v libvpx"),
        ("old.mpg", "-c:v mpeg2video -bf 2"),
        ("old.avi", "-c:v mpeg4 -bf 2"),
        ("reordered.avi", "-c:v libx264 -pix_fmt yuv420p -bf 8 -x264-params b-adapt=0"),
        ("old.wmv", "-c:v wmv2"),
        ("old.flv", "-c:v libx264 -pix_fmt yuv420p"),
        ("raw.h264", "-c:v libx264 -pix_fmt yuv420p"),
        ("raw.y4m", "-pix_fmt yuv411p"),
        ("2020.mp4", "-c:v libx264 -pix_fmt yuv420p -colorspace bt2020nc"),
    ],
)
def test_containers_codecs_and_pixel_formats(name, encoding, tmp_path):
    clip = clips.pattern(tmp_path / name, *encoding.split(), rate=25)
    results, events = decoded(clip)
    expected = clips.shown(clip, 160, 90)
    assert (len(results), events) == (10, [])
    assert clips.difference([result.image for result in results], expected) < 4
    assert [result.time for result in results] == pytest.approx(np.arange(10) / 25, abs=0.002)
    options = {"size": [160, 90], "dtype": "uint8", "axes": "nhwc"}
    tensor = values(chain("decode", ("preprocess", {"options": options})), clip)[0]
    assert clips.difference(tensor[0], expected[0]) < 6


def with_matrix(path, a, b, c, d):
    """The clip with this display matrix written into its track header."""
    content = Path(clips.pattern(path, "-pix_fmt", "yuv420p", frames=1)).read_bytes()
    at = content.rindex(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    path.write_bytes(content[:at] + matrix + content[at + 36 :])
    return path


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(("x", "y"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_every_rotation_and_mirror_is_as_ffmpeg_shows_it(swap, x, y, tmp_path):
    clip = with_matrix(tmp_path / "phone.mp4", *((0, x, y, 0) if swap else (x, 0, 0, y)))
    size = (90, 160) if swap else (160, 90)
    assert clips.difference(decoded(clip)[0][0].image, clips.shown(clip, *size)[0]) < 1


def test_a_title_that_is_not_utf8(tmp_path):
    assert len(decoded(clips.pattern(tmp_path / "a.mkv", "-metadata", "title=caf\udce9"))[0]) == 10


def test_wide_pixels_are_made_square(tmp_path):
    clip = clips.pattern(tmp_path / "dvd.mp4", "-vf", "setsar=3/2", "-pix_fmt", "yuv420p")
    assert decoded(clip)[0][0].image.shape == (90, 240, 3)


def test_time_goes_on_when_timestamps_start_again(tmp_path):
    part = Path(clips.pattern(tmp_path / "part.ts", "-c:v", "libx264", frames=20)).read_bytes()
    (tmp_path / "both.ts").write_bytes(part * 2)
    results, events = decoded(tmp_path / "both.ts")
    assert [result.time for result in results] == pytest.approx(np.arange(40) / 30, abs=0.001)
    assert "timestamp_jump" in events


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_as_their_exif_says(kind, orientation, tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(coarse).resize((64, 48)).save(path := tmp_path / f"photo.{kind}", exif=exif)
    (result,), _ = decoded(path)
    with Image.open(path) as image:
        assert clips.difference(result.image, ImageOps.exif_transpose(image)) < 4


def test_the_main_track_is_read_and_cover_art_is_not(tmp_path):
    small = clips.pattern(tmp_path / "small.mp4", size="64x48")
    main = clips.pattern(tmp_path / "main.mp4", frames=7)
    Image.new("RGB", (400, 400)).save(cover := tmp_path / "cover.jpg")
    inputs = "-i", small, "-i", main, "-i", cover, "-f", "lavfi", "-i", "sine=d=1"
    tracks = "-map 0 -map 1 -map 2 -c copy -disposition:0 0 -disposition:1 default"
    clips.ffmpeg(*inputs, *tracks.split(), "-disposition:2", "attached_pic", tmp_path / "all.mp4")
    assert [result.width for result in decoded(tmp_path / "all.mp4")[0]] == [160] * 7
    song = "-map 3 -map 2 -c:v copy -disposition:v attached_pic"
    clips.ffmpeg(*inputs, *song.split(), tmp_path / "song.mp4")
    with pytest.raises(StreamError, match="there is no video in it"):
        decoded(tmp_path / "song.mp4")


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_gets_one_warning(transfer, tmp_path):
    tags = "-color_trc", transfer, "-color_primaries", "bt2020", "-colorspace", "bt2020nc"
    results, events = decoded(clips.pattern(tmp_path / "hdr.mp4", "-pix_fmt", "yuv420p10le", *tags))
    assert (len(results), events) == (10, ["hdr"])


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_a_file_cut_between_two_packets_is_noticed(name, tmp_path):
    settings = "-c:v", "libx264", "-bf", 0, "-movflags", "faststart"
    clip = Path(clips.pattern(tmp_path / name, *settings, frames=90))
    with av.open(clip) as container:
        cut = list(container.demux())[40].pos
    clip.write_bytes(clip.read_bytes()[: cut - 8 * name.endswith("avi")])
    results, events = decoded(clip)
    assert (len(results), events[-1]) == (40, "truncated")
    with pytest.raises(StreamError, match=r"cut off|damaged"):
        decoded(clip, strict=True)


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("seed", range(12))
def test_one_bad_packet_costs_what_it_costs_ffmpeg_and_is_reported(seed, threads, tmp_path):
    clip = Path(clips.numbered(tmp_path / "clip.mp4", 40))
    with av.open(clip) as container:
        packets = list(container.demux())[1:-1]
    at = (packets[-1 - seed] if seed < 4 else random.Random(seed).choice(packets)).pos
    content = clip.read_bytes()
    clip.write_bytes(content[:at] + b"\xff" * 6 + content[at + 6 :])
    results, events = decoded(clip, threads=threads)
    assert (len(results), set(events)) == (len(clips.shown(clip, 8, 8)), {"damaged_packet"})


@pytest.mark.parametrize(
    ("name", "size"), [("a.png", (20000, 9000)), ("b.jpg", (9000, 9000)), ("c.png", (8200, 16))]
)
def test_a_huge_picture_is_refused(name, size, tmp_path):
    Image.new("L", size).save(tmp_path / name)
    with pytest.raises(StreamError, match="larger than the limit of 8192x8192"):
        decoded(tmp_path / name)


@pytest.mark.parametrize("name", ["wide.mp4", "wide.ts"])
def test_a_video_above_8k_is_refused_and_8k_is_not(name, tmp_path):
    settings = "-c:v", "libx264", "-preset", "ultrafast"
    assert len(decoded(clips.pattern(tmp_path / name, *settings, size="8192x64"))[0]) == 10
    with pytest.raises(StreamError, match="frames of 8704x64 are larger than the limit"):
        decoded(clips.pattern(tmp_path / name, *settings, size="8704x64"))
