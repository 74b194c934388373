"""A camera and a node that a test works by hand."""

import queue
import threading
import time

from flowlane import Stream
from tests.support.runs import eventually


class Camera(queue.SimpleQueue):
    """Gives what is put into it, until None."""

    def __iter__(self):
        return iter(self.get, None)

    def stream(self, name="cam", **settings):
        return Stream(self, name=name, live=True, **settings)


class Turnstile:
    """A node that shows each item it gets, and holds it until it is let through."""

    def __init__(self):
        self.got, self._permits = queue.SimpleQueue(), threading.Semaphore(0)
        self.let_through = self._permits.release

    def __call__(self, item):
        self.got.put(item)
        time.sleep(0.02)  # so that it is never taken for a stage with no work
        assert self._permits.acquire(timeout=30)
        return item


def show(run, camera, *items):
    before = run.stats().frames.read
    for item in items:
        camera.put(item)
    eventually(lambda: run.stats().frames.read == before + len(items))
