import threading

import pytest

from tests.support import clips
from tests.support.servers import MediaServer


@pytest.fixture
def server(tmp_path):
    """Not yet started."""
    if missing := MediaServer.missing():
        pytest.skip(f"the {missing} program is not installed")
    made = MediaServer(tmp_path)
    yield made
    made.close()


@pytest.fixture
def clip(tmp_path):
    def make(size="160x90", codec="libx264"):
        settings = "-c:v", codec, "-pix_fmt", "yuv420p", "-g", 10, "-bf", 0
        return clips.pattern(tmp_path / f"{size}.mp4", *settings, frames=60, size=size)

    return make


@pytest.fixture
def collect():
    """Reads a run's results into a list, from a thread of its own."""
    threads = []

    def start(run):
        results = []
        threads.append(threading.Thread(target=lambda: any(map(results.append, run))))
        threads[-1].start()
        return results

    yield start
    for thread in threads:
        thread.join()
