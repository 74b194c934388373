import os
import shutil
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from PIL import Image

import flowlane
from flowlane import Context, Stream, StreamError
from tests.support import clips
from tests.support.decoding import decoded
from tests.support.runs import chain, command_line, eventually, lines
from tests.support.servers import Files, free_port, web_server


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def streams_of(*sources):
    return list(chain("decode").run(*sources).wait().streams)


@pytest.mark.parametrize(
    "name",
    [
        "12:30 a.mp4",
        "pipe:1.mp4",
        "100%d.mp4",
        "[a]*?.mp4",
        "観測 é.mp4",
        "a:b@c.mp4",
        "7",
        "\udce9",
    ],
)
def test_any_name_opens_as_input_and_as_output(name):
    os.rename(clips.numbered("clip.mp4", 3), name)
    out = Path(f"out {name}")
    summary = chain("decode", "write_video").run(name, out=out).wait()
    assert list(summary.streams) == [name.replace("\udce9", "\\udce9")]
    assert len(decoded(out / "annotated.mp4")[0]) == 3


def test_an_image_whose_name_looks_like_a_sequence():
    Image.new("RGB", (8, 8)).save("frame%03d.jpg")
    assert len(decoded("frame%03d.jpg")[0]) == 1


def test_a_folder_or_pattern_is_a_stream_per_file():
    for folder in ("in/day", "in/.cache"):
        Path(folder).mkdir(parents=True)
    for name in ("in/10.mp4", "in/9.MP4", "in/day/1.mkv", "in/.cache/x.mp4", "in/._9.mp4"):
        os.rename(clips.numbered("clip.mp4", 2), name)
    Image.new("RGB", (8, 8)).save("in/a.png")
    Path("in/notes.txt").write_text("not a video")
    chain("decode", "write_video").run("in/10.mp4", out="in/run").wait()
    assert streams_of("in") == ["in/9.MP4", "in/10.mp4", "in/a.png", "in/day/1.mkv"]
    assert streams_of("in/*") == ["in/9.MP4", "in/10.mp4", "in/a.png"]
    assert streams_of("in/**/*.mkv") == ["in/day/1.mkv"]
    assert streams_of("in/**/*.mp4") == ["in/10.mp4"]
    assert streams_of(Stream("in/day", name="yard")) == ["yard/1.mkv"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (".", "no video or image in this folder"),
        ("*.mp4", "none matches it"),
        ("gopher://127.0.0.1/a", "'gopher' is not a kind of URL"),
        ("63", "cannot open the webcam /dev/video63"),
        (["a.mp4"], r"write run\(\*paths\)"),
    ],
)
def test_a_source_with_nothing_to_read(source, message):
    with pytest.raises(StreamError, match=message):
        decoded(source)


def test_5000_clips_open_a_few_at_a_time_and_a_bad_one_fails_alone():
    Path("in").mkdir()
    clips.numbered("clip.mp4", 2, size=(16, 16))
    for number in range(5000):
        os.link("clip.mp4", f"in/{number}.mp4")
    Path("in/77b.mp4").write_text("not a video")
    most = {"threads": 0, "files": 0}

    def look(frame, ctx: Context):
        most["threads"] = max(most["threads"], threading.active_count())
        most["files"] = max(most["files"], len(os.listdir("/dev/fd")))

    look(None, None)
    before, run = dict(most), chain("decode", look).run("in", threads=2)
    with pytest.raises(StreamError) as caught:
        run.wait()
    assert list(caught.value.failures) == ["in/77b.mp4"]
    assert run.stats().frames.done == 10_000
    assert all(most[key] - before[key] < 20 for key in most)


def test_unread_results_hold_back_the_files_still_to_come():
    for number in range(100):
        Image.new("RGB", (8, 8)).save(f"{number}.png")
    with chain("decode", repr).run(".") as run:
        eventually(lambda: run.stats().frames.done >= 3)
        threading.Event().wait(0.3)
        assert run.stats().frames.read < 20
        assert run.wait().frames.done == 100


@pytest.mark.parametrize("name", ["index-last.mp4", "index-first.mp4", "clip.ts"])
def test_http_and_standard_input_lose_no_frame(name):
    flags = ["-movflags", "faststart"] * ("first" in name)
    clips.pattern(name, "-c:v", "libx264", "-qp", 5, *flags, frames=60, size="320x240")
    with web_server(Files.of(".")) as server:
        results, events = decoded(f"{server.url}/{name}")
    assert ([r.frame for r in results], events, results[0].utc) == (list(range(60)), [], None)
    Path("g.yaml").write_text("nodes: {frames: {use: decode}}")
    line = command_line("run", "g.yaml", "-", "--out", "o")
    subprocess.run(line, input=Path(name).read_bytes(), check=True, capture_output=True)
    assert len(lines(Path("o/results.jsonl"))) == 60


def test_http_failures_are_not_retried_for_a_file():
    with web_server(Files.of(".")) as server, pytest.raises(StreamError, match="404"):
        decoded(f"{server.url}/gone")
    with pytest.raises(StreamError, match="Connection refused"):
        decoded(f"http://127.0.0.1:{free_port()}/clip.mp4")


def test_a_file_from_a_server_that_is_busy_at_first_and_tells_no_size_is_read_whole():
    clips.numbered("clip.mkv", 100)
    answers = iter([503])

    class Vague(Files):
        def do_GET(self):
            self.send_response(status := next(answers, 200))
            self.end_headers()
            self.wfile.write(Path("clip.mkv").read_bytes() if status == 200 else b"")

    with web_server(Vague.of(".")) as server:
        results, events = decoded(f"{server.url}/get?id=1")
        assert (len(results), events) == (100, ["reconnecting", "reconnected"])
        with chain("decode").run(Stream(f"{server.url}/a.mkv", live=True)) as run:
            assert any(result.frame > 100 for result in run)


def test_a_download_that_breaks_off_is_a_failure():
    clips.pattern("clip.mkv", "-qp", 5, frames=60, size="320x240")

    class Breaking(Files):
        def copyfile(self, source, output):
            output.write(source.read(100_000))

    with web_server(Breaking.of(".")) as server, pytest.raises(StreamError, match="connection"):
        decoded(f"{server.url}/clip.mkv")


def test_https_checks_the_certificate(monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("the openssl program is not installed")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=127.0.0.1"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("cert", "key")
    clips.numbered("clip.mkv", 3)
    with web_server(Files.of("."), tls=tls) as server:
        url = f"{server.url}/clip.mkv"
        with pytest.raises(flowlane.StreamError, match="certificate"):
            decoded(url)
        assert len(decoded(url, verify=False)[0]) == 3
        monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("cert"))
        assert len(decoded(url)[0]) == 3
