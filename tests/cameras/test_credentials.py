import base64
import hashlib
import json
import random
import re
import socketserver
import traceback
from urllib.parse import quote, unquote, urlsplit

import pytest

import flowlane
from flowlane import GraphError, Stream, StreamError
from tests.support import clips
from tests.support.runs import chain, command, lines, values
from tests.support.servers import PASSWORD, USER, MjpegCamera, web_server

MARK = PASSWORD[:4]  # in every spelling of it


def assert_secret(*things):
    for thing in things:
        assert MARK not in str(thing)


def everything_about(error):
    while error is not None:
        yield from (repr(error), vars(error), traceback.format_exception(error))
        error = error.__cause__ or error.__context__


@flowlane.node(source=True)
def login(source):
    parts = urlsplit(source)
    yield (
        (parts.username and unquote(parts.username), unquote(parts.password or ""), parts.hostname),
        0,
    )


def test_any_password_can_be_written_in_a_url():
    dice = random.Random(0)
    passwords = ["".join(dice.choices("@#/?%:z9 .", k=dice.randint(1, 8))) for _ in range(300)]
    passwords = [text for text in passwords if "%99" not in text]  # that is an escape
    passwords += ["P@ss.w0rd/x", "2024?x", "1234/abc"]
    for host in ("10.0.0.7:554/a?c=1", "cam.example:554/live"):
        streams = [Stream(f"rtsp://admin:{password}@{host}") for password in passwords]
        got = {r.stream: r["n0"] for r in chain(login).run(*streams)}
        name = urlsplit(f"//{host}").hostname
        assert got == {f"stream-{i}": ("admin", p, name) for i, p in enumerate(passwords)}
        assert {repr(stream) for stream in streams} == {f"Stream('rtsp://***@{host}')"}


@pytest.mark.parametrize(
    "url",
    [
        "http://cam:8000/a@2x.jpg",
        "rtsp://cam/a@b",
        "rtsp://10.0.0.7:554/a@b.c",
        "rtsp://[::1]:5/@a",
    ],
)
def test_an_at_sign_in_a_path_is_no_login(url):
    assert values(chain(login), url) == [(None, "", urlsplit(url).hostname)]


@pytest.mark.parametrize("how", ["fields", "escaped", "environment", "rtmp", "mjpeg"])
def test_the_right_password_opens_a_camera(how, server, clip, monkeypatch):
    monkeypatch.setenv("GATE", PASSWORD)
    server.start()
    server.publish(clip(), "locked")
    with web_server(MjpegCamera) as web:
        fields = {"user": USER, "password": "${env:GATE}"}
        stream = {
            "fields": Stream(server.url("locked"), **fields),
            "escaped": Stream(server.url("locked", f"{USER}:{quote(PASSWORD, safe='')}@")),
            "environment": Stream(server.url("locked", f"{USER}:${{env:GATE}}@")),
            "rtmp": Stream(f"rtmp://127.0.0.1:{server.rtmp_port}/locked", **fields),
            "mjpeg": Stream(f"{web.url}/locked", **fields),
        }[how]
        with chain("decode").run(stream) as run:
            assert next(run).width == 160
    assert_secret(stream, run.stats())


@pytest.mark.parametrize("scheme", ["Basic", "Digest"])
def test_a_password_with_a_colon_reaches_an_rtsp_server_intact(scheme):
    password, answers = "a:b@#/?%41 :", []

    class Challenger(socketserver.StreamRequestHandler):
        def handle(self):
            for line in map(bytes.decode, self.rfile):
                if line.startswith("Authorization: "):
                    answers.append(line.split(None, 2)[2].strip())
                elif line.startswith("CSeq"):
                    challenge = f'{line}WWW-Authenticate: {scheme} realm="r", nonce="n"\r\n'
                elif not line.strip():
                    self.wfile.write(f"RTSP/1.0 401 Unauthorized\r\n{challenge}\r\n".encode())

    def md5(text):
        return hashlib.md5(text.encode()).hexdigest()

    with web_server(Challenger) as server:
        url = server.url.replace("http", "rtsp") + "/a"
        with pytest.raises(StreamError, match="wrong user name"):
            chain("decode").run(Stream(url, user=USER, password=password)).wait()
    if scheme == "Basic":
        assert base64.b64decode(answers[0]).decode() == f"{USER}:{password}"
    else:
        expected = md5(f"{md5(f'{USER}:r:{password}')}:n:{md5(f'OPTIONS:{url}')}")
        assert re.search('response="(.*?)"', answers[0])[1] == expected


@pytest.mark.parametrize("kind", ["rtsp", "http"])
def test_a_wrong_password_says_so_and_shows_nowhere(kind, server, clip, tmp_path, caplog):
    server.start()
    server.publish(clip(), "locked")
    caplog.set_level("DEBUG")
    with web_server(MjpegCamera) as web:
        url = server.url("locked") if kind == "rtsp" else f"{web.url}/locked"
        with pytest.raises(StreamError, match="wrong user name or password") as caught:
            chain("decode").run(
                url.replace("//", f"//{USER}:{PASSWORD}!@"), out=tmp_path / "o"
            ).wait()
        with pytest.raises(StreamError, match="needs a user name and password"):
            chain("decode").run(url).wait()
    written = [path.read_text() for path in (tmp_path / "o").iterdir()]
    assert_secret(caplog.text, *written, *everything_about(caught.value))


def test_a_wrong_password_for_publishing_says_so(server, tmp_path):
    server.start()
    options = {"url": server.url("private", f"{USER}:{PASSWORD}!@")}
    graph = chain("decode", ("write_video", {"options": options}))
    with pytest.raises(flowlane.FlowlaneError, match="wrong user name or password") as caught:
        graph.run(clips.numbered(tmp_path / "clip.mp4", 9), out=tmp_path / "o").wait()
    assert_secret((tmp_path / "o/evidence.jsonl").read_text(), *everything_about(caught.value))


def test_the_command_writes_and_prints_no_credential(server, clip, tmp_path):
    server.start()
    server.publish(clip(), "locked")
    (tmp_path / "mine.py").write_text("def send(frame, *, broker: str, token: str): return 1")
    graph = {
        "params": {"word": PASSWORD},
        "streams": {
            "gate": {"source": server.url("locked"), "user": USER, "password": "$word"},
            "down": f"rtsp://{USER}:{PASSWORD}@127.0.0.1:{server.port}/gone?pwd={MARK}",
        },
        "nodes": {
            "a": {"use": "decode"},
            "b": {
                "use": "mine:send",
                "with": {"broker": f"mqtt://u:{PASSWORD}@h.x/", "token": MARK},
            },
        },
    }
    (file := tmp_path / "g.yaml").write_text(json.dumps(graph))
    ran = command("run", file, "--duration", 4, "--out", tmp_path / "o")
    checked = command("check", file, "--json")
    assert lines(tmp_path / "o/results.jsonl")[0]["stream"] == "gate"
    written = [path.read_text() for path in (tmp_path / "o").iterdir()]
    assert_secret(ran.stdout, ran.stderr, checked.stdout, *written)


def test_a_sources_own_error_is_cleaned():
    @flowlane.node(source=True)
    def careless(source):
        try:
            raise OSError(f"cannot open {source}")
        except OSError as error:
            raise RuntimeError("no luck") from error
        yield

    with pytest.raises(StreamError, match="RuntimeError: no luck") as caught:
        chain(careless).run(Stream("rtsp://cam/a", user=USER, password=PASSWORD)).wait()
    assert_secret(*everything_about(caught.value))


def test_a_mistyped_url_does_not_become_a_name():
    with pytest.raises(StreamError, match="no such file") as caught:
        chain("decode").run(f"rtsp:/{USER}:{PASSWORD}@cam/a").wait()
    assert_secret(*everything_about(caught.value))


@pytest.mark.parametrize("written", ["$Secret1", "*Secret", "!Secret", "Sec,retXYZ"])
def test_a_password_that_yaml_misreads_is_not_echoed(written, tmp_path):
    stream = f"streams:\n  a: {{source: 'rtsp://cam/a', password: {written} }}"
    (file := tmp_path / "g.yaml").write_text(f"{stream}\nnodes: {{a: {{use: decode}}}}")
    with pytest.raises(GraphError, match=r"g.yaml:2: .*put the password in single quotes"):
        flowlane.load(file)


def test_a_missing_environment_variable_is_named():
    with pytest.raises(GraphError, match="stream 'gate': the environment variable NO_SUCH is not"):
        chain("decode").run(Stream("rtsp://cam/a", name="gate", password="${env:NO_SUCH}"))
