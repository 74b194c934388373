"""Sending video to an RTSP server, which may come, go and hang."""

import queue
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import av

from flowlane import Context, Frame, OutputError
from flowlane_nodes.video.encoder import Encoder
from flowlane_nodes.video.locations import host_of
from flowlane_nodes.video.network import Connection, Refused

_CONNECTION = Connection(timeout=2.0)
_RETRY_EVERY = 1.0
_QUEUED = 8


class Publisher:
    """Sends frames to an RTSP server, and connects again when it is lost.

    It has a thread of its own, since a write to a server that hangs has no time-out.
    """

    def __init__(self, url: str, ctx: Context, crf: int) -> None:
        self._url, self._ctx, self._crf = url, ctx, crf
        self._frames: queue.Queue[tuple[Frame, float] | None] = queue.Queue(_QUEUED)
        self._lock = threading.Lock()
        self._has_published = self._is_closing = False
        self._problem: str | None = None
        self._fatal: Exception | None = None
        self._unsent = 0
        self._thread = threading.Thread(target=self._serve, name="flowlane publish", daemon=True)
        self._thread.start()

    def write(self, frame: Frame, seconds: float) -> None:
        if self._fatal is not None:
            raise self._fatal
        try:
            self._frames.put((frame, seconds), self._problem is None, _CONNECTION.timeout / 2)
        except queue.Full:
            self._report(self._problem or f"{host_of(self._url)} is not taking frames", unsent=1)

    def close(self) -> None:
        self._is_closing = True
        with suppress(queue.Full):
            self._frames.put(None, self._problem is None, _CONNECTION.timeout)
        self._thread.join(
            2 * _CONNECTION.timeout if self._problem is None else _CONNECTION.timeout / 4
        )
        if self._fatal is not None:
            raise self._fatal
        if unsent := self._unsent + self._frames.qsize() * (self._problem is not None):
            self._ctx.event("publish_ended", "warning", unsent=unsent)

    def _serve(self) -> None:
        try:
            while (problem := self._session()) is not None:
                self._report(problem)
                resume_at = time.monotonic() + _RETRY_EVERY
                while time.monotonic() < resume_at:
                    if self._is_closing or self._frames.get() is None:
                        return
                    self._report(problem, unsent=1)
        except Exception as error:
            self._fatal = error

    def _session(self) -> str | None:
        """Send until the end, or else return what went wrong."""
        if (item := self._frames.get()) is None:
            return None
        if not self._server_answers():
            return f"{host_of(self._url)} does not answer"
        start = time.monotonic()
        output = av.open(
            str(self._url), "w", "rtsp", container_options=_CONNECTION.options(self._url)
        )
        try:
            encoder = Encoder(output, item[0], self._crf, self._ctx.threads, live=True)
            while item is not None:
                start = time.monotonic()
                encoder.write(*item)
                self._has_published = True
                self._report(None)
                item = None if self._is_closing and self._frames.empty() else self._frames.get()
            return None
        except av.FFmpegError as error:
            problem = _CONNECTION.explain(error, self._url, time.monotonic() - start)
        finally:
            with suppress(av.FFmpegError):
                output.close()
        if isinstance(problem, Refused) and not self._has_published:
            raise OutputError(f"cannot publish: {problem}")
        return str(problem)

    def _server_answers(self) -> bool:
        """Return whether the server answers. We ask first: PyAV holds the GIL while it connects."""
        with suppress(OSError, ValueError):
            parts = urlsplit(self._url)
            address = parts.hostname, parts.port or 554
            with socket.create_connection(address, _CONNECTION.timeout) as server:
                request = f"OPTIONS rtsp://{host_of(self._url)} RTSP/1.0\r\nCSeq: 1\r\n\r\n"
                server.sendall(request.encode())
                return server.recv(64).startswith(b"RTSP/")
        return False

    def _report(self, problem: str | None, unsent: int = 0) -> None:
        with self._lock:
            self._unsent += unsent
            if problem is not None and problem != self._problem:
                self._ctx.event("publish_failed", "warning", reason=problem)
            elif problem is None and self._problem is not None:
                self._ctx.event("publish_resumed", unsent=self._unsent)
                self._unsent = 0
            self._problem = problem
