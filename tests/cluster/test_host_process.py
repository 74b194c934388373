"""What a local Ray does to the program that runs it. Each such program has only loopback."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import clips
from tests.support.isolation import can_isolate, isolated
from tests.support.runs import eventually

pytestmark = pytest.mark.skipif(not can_isolate(), reason="no network namespace can be made")

START = """
import json, os, signal, socket, subprocess, time
# With no network, Ray takes its address from this name, and then listens on every interface.
socket.sethostname("127.0.0.9")
import ray
import flowlane

def slow(frame):
    time.sleep(PAUSE)

graph = flowlane.Graph(in_flight=3)
graph.add("slow", slow, graph.add("frames", "decode"))
run = graph.run("clip.mp4", ray=flowlane.Ray())
"""
WATCHING = """
heard = []
signal.signal(signal.SIGTERM, lambda *_: heard.append("SIGTERM"))
os.environ.update(CHANGED="old", REMOVED="old")
before = dict(os.environ)

def changes():
    now = dict(os.environ)
    return {name: now.get(name) for name in now | before if now.get(name) != before.get(name)}

with run:
    seen = {"address": ray.util.get_node_ip_address(), "during": changes()}
    seen["sockets"] = subprocess.check_output(["ss", "-Hltun"], text=True).splitlines()
    os.environ.update(ADDED="new", CHANGED="new")
    del os.environ["REMOVED"]
    run.wait()
seen |= {"after": changes(), "own address": ray.util.get_node_ip_address(), "heard": heard}
signal.raise_signal(signal.SIGTERM)
print(json.dumps(seen))
"""
DRAINING = """
signal.signal(signal.SIGTERM, lambda *_: run.close())
with run:
    for result in run:
        if result.frame == 0:
            os.killpg(0, signal.SIGTERM)
print(run.stats().state, run.stats().frames.dropped)
"""
KILLED = """
with run:
    print(flush=True)
    time.sleep(60)
"""


def host(folder, program, pause=0, **variables):
    """A started program that imports ray before Flowlane does."""
    clips.numbered(folder / "clip.mp4", 12)
    (folder / "host.py").write_text(f"PAUSE = {pause}{START}{program}")
    variables = {"HOME": folder, "RAY_USAGE_STATS_ENABLED": 0, **variables}
    settings = [f"{name}={value}" for name, value in variables.items()]
    line = isolated("unshare", "--uts", "env", *settings, sys.executable, "host.py")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(line, cwd=folder, text=True, start_new_session=True, **pipes)


def output(process):
    said, complaints = process.communicate()
    assert process.returncode == 0, complaints
    return said


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return json.loads(output(host(tmp_path_factory.mktemp("host"), WATCHING)))


def test_a_run_leaves_the_environment_as_it_is(seen):
    assert seen["during"] == {}


def test_the_hosts_own_changes_to_the_environment_survive(seen):
    assert seen["after"] == {"ADDED": "new", "CHANGED": "new", "REMOVED": None}


def test_it_listens_on_loopback_only(seen):
    assert (seen["address"], seen["own address"]) == ("127.0.0.1", "127.0.0.9")
    hosts = [row.split()[4].rpartition(":")[0] for row in seen["sockets"]]
    assert len(hosts) > 3
    assert set(hosts) <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}


def test_the_hosts_sigterm_handler_outlasts_the_run(seen):
    assert seen["heard"] == ["SIGTERM"]


def test_sigterm_to_the_whole_group_drains(tmp_path):
    assert output(host(tmp_path, DRAINING, pause=2)).split() == ["stopped", "0"]


def test_no_process_outlives_a_killed_host(tmp_path):
    def in_its_network():
        found = []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                found += [link] * (link.readlink() == network)
        return found

    with host(tmp_path, KILLED, pause=1) as process:
        assert process.stdout.readline()
        network = Path(f"/proc/{process.pid}/ns/net").readlink()
        with open(f"/proc/{process.pid}/ns/net"):  # or another could get its number
            assert len(in_its_network()) > 3
            process.send_signal(signal.SIGKILL)
            eventually(lambda: not in_its_network(), 90)


def test_a_local_ray_that_cannot_start_says_why(tmp_path):
    (tmp_path / "file").touch()
    _, complaints = host(tmp_path, KILLED, RAY_TMPDIR=tmp_path / "file").communicate()
    assert "ClusterError: cannot start a local Ray" in complaints
    assert "Not a directory" in complaints.splitlines()[-1]
