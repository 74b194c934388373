import http.server
import io
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest
from PIL import Image

import flowlane
from tests.support import clips, models
from tests.support.browser import browser_page
from tests.support.inline import refusal
from tests.support.runs import eventually
from tests.support.servers import Files, MjpegCamera, free_port, web_server
from tests.support.serving import serving, started

TOKEN = "a-token-for-these-tests"
NAME = "../<img src=x onerror=alert(1)>"
HELD = """
import pathlib, time

def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.01)

class Held:
    def __init__(self):
        wait_for("loaded")

    def __call__(self, frame):
        if frame.width == 13:
            wait_for("go")
        return "x" * 200_000 if frame.width == 64 else frame.width
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "open").mkdir()
    clips.numbered(folder / "open/clip.mp4", 30, size=(128, 64))
    clips.numbered(folder / "private.mp4", 30)
    (folder / "open/link.mp4").symlink_to(folder / "private.mp4")
    models.one_box(folder / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def camera():
    with web_server(MjpegCamera) as server:
        yield server.url


@pytest.fixture(scope="module")
def server(home, camera):
    limits = "--max-bytes", "100kB", "--max-pixels", 10_000, "--max-streams", 2
    allowed = (
        "--allow-source",
        "open",
        "--allow-source",
        f"{camera}/cams/",
        "--allow-param",
        "every",
    )
    flags = "--model", "model.onnx", "--out", "run", "--set", "video=true", *limits, *allowed
    with serving("detect", *flags, cwd=home) as client:
        yield client


@pytest.fixture
def held(tmp_path):
    (tmp_path / "held.py").write_text(HELD)
    (tmp_path / "g.yaml").write_text("nodes: {a: {use: decode}, b: {use: 'held:Held'}}")
    return tmp_path


def test_an_upload_as_a_body_or_a_form(server):
    for how in ({"content": clips.encoded()}, {"files": {"file": ("a.png", clips.encoded())}}):
        answer = server.post("/infer", **how).json()
        assert (answer["width"], answer["outputs"]["detections"][0]["label"]) == (128, "person")
    paths = server.get("/openapi.json").json()["paths"]
    assert {"/infer", "/streams", "/results", "/ready"} <= paths.keys()
    assert 'flowlane_frames_total{outcome="done"}' in server.get("/metrics").text


def test_bad_uploads_harm_no_other(server):
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    cases = [
        ({"content": b"junk"}, 400),
        ({"content": clips.encoded(), "params": {"score": 0.9}}, 400),
        ({"content": b"junk", "headers": form}, 400),
        ({"content": b"x" * 100_001}, 413),
        ({"content": iter([b"x" * 60_000] * 2)}, 413),
        ({"content": clips.encoded(size=(101, 100))}, 413),
        *[({"content": clips.encoded()}, 200)] * 5,
    ]
    with ThreadPoolExecutor(10) as callers:
        codes = callers.map(lambda case: server.post("/infer", **case[0]).status_code, cases)
    assert list(codes) == [code for _, code in cases]


def test_streams_come_are_heard_are_seen_and_go(server, home, camera):
    clip = {"source": "open/clip.mp4", "name": NAME, "realtime": True, "loop": True}
    assert server.post("/streams", json={**clip, "params": {"every": 2}}).json() == {"name": NAME}
    assert server.post("/streams", json=clip).status_code == 409
    other = server.post("/streams", json={"source": f"{camera}/cams/1"}).json()["name"]
    assert "max-streams" in server.post("/streams", json={**clip, "name": "c"}).json()["detail"]
    with server.stream("GET", "/results", params={"stream": NAME}) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))
        heard = [next(events) for _ in range(5)]
    assert {line["stream"] for line in heard} == {NAME}
    assert Image.open(io.BytesIO(server.get("/view", params={"stream": NAME}).content)).width == 128
    eventually(lambda: server.get(f"/streams/{other}").json()["frames"]["done"])
    for name in (NAME, other):
        assert server.delete(f"/streams/{quote(name, safe='')}").status_code == 204
    assert server.get("/streams").json() == {}
    assert server.delete("/streams/nobody").status_code == 404
    assert (server.get("/view?stream=nobody").status_code, server.get("/view").status_code) == (
        404,
        400,
    )
    assert len(list(home.glob("run/*.mp4"))) == 2
    assert [path.name for path in home.glob("*.mp4")] == ["private.mp4"]


def test_clients_get_only_what_the_operator_allowed(server, camera):
    sources = ["private.mp4", "open/../private.mp4", "open/link.mp4", "open", "open/*", "-", "0"]
    sources += [f"{camera}/{path}" for path in ("x", "cams2", "cams/../x", "cams/%2e%2e/x")]
    sources += [f"{camera}@127.0.0.1:{free_port()}/cams/1", f"{camera}/cams/%0d%0a", "a\0"]
    for source in sources:
        assert server.post("/streams", json={"source": source}).status_code == 403, source
    fine = {"source": f"{camera}/cams/1"}
    for more in ({"params": {"publish": "x"}}, {"password": "${env:HOME}"}):
        assert server.post("/streams", json=fine | more).status_code == 403
    for more in (
        {"graph": "x"},
        {"params": {"every": "often"}},
        {"max_latency": "soon"},
        {"name": "a\nb"},
    ):
        assert server.post("/streams", json=fine | more).status_code == 400
    assert server.get("/stats", headers={"Host": "rebound.example"}).status_code == 403
    assert server.get("/stats", headers={"Origin": "null"}).status_code == 403


def test_a_page_of_another_site_cannot_drive_it(server):
    class Elsewhere(http.server.BaseHTTPRequestHandler):
        log_message = Files.log_message

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    script = """url => fetch(url, {method: "POST", mode: "no-cors",
        body: '{"source": "open/clip.mp4", "name": "planted"}'}).then(() => "sent")"""
    with web_server(Elsewhere) as site, browser_page() as page:
        page.goto(site.url)
        assert page.evaluate(script, f"{server.base_url}/streams") == "sent"
    assert "planted" not in server.get("/stats").json()["streams"]


def test_the_page_behind_a_token(home, tmp_path):
    flags = "--model", "model.onnx", "--allow-source", "open", "--out", tmp_path
    environment = {**os.environ, "FLOWLANE_TOKEN": TOKEN}
    with serving("detect", *flags, cwd=home, env=environment) as server, browser_page() as page:
        for path in ("/stats", "/metrics", "/view?stream=a", "/results", "/openapi.json"):
            assert server.get(path, headers={"Authorization": "Bearer no"}).status_code == 401
        server.headers["Authorization"] = f"Bearer {TOKEN}"
        clip = {"source": "open/clip.mp4", "name": NAME, "realtime": True, "loop": True}
        assert server.post("/streams", json=clip).status_code == 201
        page.goto(str(server.base_url))
        page.fill("#token", TOKEN)
        page.press("#token", "Enter")
        page.wait_for_selector("section img:not([hidden])")
        eventually(lambda: "fps" in page.inner_text(".rate"))
        assert page.inner_text(".name") == NAME
        assert page.inner_text(".p99").endswith(" ms")
        assert page.locator("img").count() == 1
        assert [problem for problem in page.problems if "401" not in problem] == []
        server.delete(f"/streams/{quote(NAME, safe='')}")
        page.wait_for_selector("section", state="detached")


def test_a_graph_that_blurs_gives_no_view(home, tmp_path):
    flags = "open/clip.mp4", "--realtime", "--loop", "--model", "model.onnx", "--out", tmp_path
    with serving("blur", *flags, cwd=home) as server:
        eventually(lambda: server.get("/stats").json()["frames"]["done"] > 3)
        assert server.get("/view", params={"stream": "open/clip.mp4"}).status_code == 204
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 130


def test_readiness_overload_and_draining(held):
    def post(_=None):
        return server.post("/infer", content=clips.encoded(size=(13, 8)))

    flags = "--max-requests", 2, "--out", "run"
    with serving("g.yaml", *flags, cwd=held, ready="/health") as server:
        assert (server.get("/ready").status_code, post().status_code) == (503, 503)
        (held / "loaded").touch()
        eventually(lambda: server.get("/ready").status_code == 200)
        with ThreadPoolExecutor(2) as callers:
            waiting = callers.map(post, range(2))
            eventually(lambda: server.get("/stats").json()["frames"]["read"] == 2)
            assert (post().status_code, post().headers["Retry-After"]) == (503, "1")
            assert server.get("/stats").json()["requests_refused"] == 2
            server.process.terminate()
            eventually(lambda: server.get("/ready").status_code == 503)
            (held / "go").touch()
            assert [reply.json()["outputs"] for reply in waiting] == [{"b": 13}] * 2
        assert server.process.wait() == 0
    assert flowlane.read(held / "run").summary.streams["requests"].frames.done == 2


def test_clients_that_stall_or_leave(held):
    (held / "loaded").touch()
    clips.numbered(held / "clip.mp4", 30)

    def connect(request):
        link = socket.create_connection(("127.0.0.1", server.base_url.port))
        link.sendall(request.replace(b"\n", b" HTTP/1.1\r\nHost: localhost\r\n", 1))
        return link

    def stats():
        return server.get("/stats").json()

    flags = "clip.mp4", "--realtime", "--loop"
    with serving("g.yaml", *flags, cwd=held) as server, connect(b"GET /results\n\r\n"):
        with server.stream("GET", "/results") as reply:
            frames = (json.loads(line[6:])["frame"] for line in reply.iter_lines() if line[1:])
            assert next(
                frame for frame in frames if frame % 10 == 0 and stats()["listeners"]["dropped"]
            )
            assert stats()["listeners"] == {"connected": 1, "dropped": 1}
        image = clips.encoded(size=(13, 8))
        with connect(b"POST /infer\nContent-Length: %d\r\n\r\n%b" % (len(image), image)):
            eventually(lambda: "requests" in stats()["streams"])
        eventually(lambda: stats()["listeners"]["connected"] == 0)
        (held / "go").touch()
        eventually(lambda: stats()["streams"]["requests"]["drops"] == {"cancelled": 1})


def test_what_it_refuses_to_start_with(home, monkeypatch):
    monkeypatch.chdir(home)
    start = "serve", "detect", "--model", "model.onnx"
    assert "set FLOWLANE_TOKEN" in refusal(*start, "--host", "0.0.0.0")
    assert "no such file" in refusal(*start, "nope.mp4")
    assert "16 or more" in refusal(*start, "--token", "short")
    assert "--allow-source: 'nowhere'" in refusal(*start, "--allow-source", "nowhere")
    assert "did you mean 'every'" in refusal(*start, "--allow-param", "evry")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal(*start, "--port", taken.getsockname()[1])
    assert not (home / "runs").exists()


def test_the_fastapi_example(home):
    port, examples = free_port(), Path(__file__).parents[2] / "examples"
    line = [sys.executable, "-m", "uvicorn", "fastapi_service:app", "--port", str(port)]
    environment = {**os.environ, "MODEL": str(home / "model.onnx")}
    with started(line, port, "/camera", cwd=examples, env=environment) as server:
        eventually(lambda: server.get("/camera").json().get("frame"))
        assert server.post("/detect", content=clips.encoded()).json()["outputs"]["detections"]
        assert server.post("/detect", content=b"junk").status_code == 400
        large = clips.encoded(size=(4000, 4000))
        with ThreadPoolExecutor(30) as callers:
            replies = callers.map(lambda _: server.post("/detect", content=large), range(30))
        assert {reply.status_code for reply in replies} == {200, 503}
        server.process.terminate()
        server.process.wait()
        assert "Application shutdown complete" in server.output()
