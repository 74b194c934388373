"""Sending video to an RTSP server, which may come and go."""

import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import av
from av.container import OutputContainer

from flowlane import Context, Frame, OutputError
from flowlane_nodes.video.encoder import Encoder
from flowlane_nodes.video.locations import host_of
from flowlane_nodes.video.network import Connection, Refused

_LINK = Connection(timeout=2.0)
_RETRY_EVERY = 1.0


class Publisher:
    """While the server is away, frames pass by unsent, and the run goes on."""

    def __init__(self, url: str, ctx: Context, crf: int) -> None:
        self._url, self._ctx, self._crf = url, ctx, crf
        self._session: tuple[OutputContainer, Encoder] | None = None
        self._has_published = False
        self._problem: str | None = None
        self._unsent = 0
        self._retry_at = 0.0
        self._answers = False
        self._knock: threading.Thread | None = None

    def write(self, frame: Frame, seconds: float) -> None:
        if self._session is None and not self._server_is_there():
            self._unsent += 1
            return
        start = time.monotonic()
        try:
            self._session = self._session or self._connect(frame)
            self._session[1].write(frame, seconds)
        except av.FFmpegError as error:
            problem = _LINK.explain(error, self._url, time.monotonic() - start)
        else:
            self._has_published = True
            self._report(None)
            return
        self._disconnect()
        if isinstance(problem, Refused) and not self._has_published:
            raise OutputError(f"cannot publish: {problem}")
        self._unsent += 1
        self._report(str(problem))

    def close(self) -> None:
        self._disconnect()
        if self._knock is not None:
            self._knock.join()
        if self._unsent:
            self._ctx.event("publish_ended", "warning", unsent=self._unsent)

    def _server_is_there(self) -> bool:
        """Asked on a thread aside first, since PyAV holds the GIL while it connects."""
        if self._knock is None and time.monotonic() >= self._retry_at:
            self._knock = threading.Thread(target=self._ask, name="flowlane publish", daemon=True)
            self._knock.start()
            if not self._retry_at:  # the first time, so that the first frames are not lost
                self._knock.join()
        if self._knock is None or self._knock.is_alive():
            return False
        self._knock, self._retry_at = None, time.monotonic() + _RETRY_EVERY
        if not self._answers:
            self._report(f"{host_of(self._url)} does not answer")
        return self._answers

    def _ask(self) -> None:
        self._answers = False
        with suppress(OSError, ValueError):
            parts = urlsplit(self._url)
            address = parts.hostname, parts.port or 554
            with socket.create_connection(address, _LINK.timeout) as server:
                request = f"OPTIONS rtsp://{host_of(self._url)} RTSP/1.0\r\nCSeq: 1\r\n\r\n"
                server.sendall(request.encode())
                self._answers = server.recv(64).startswith(b"RTSP/")

    def _connect(self, first: Frame) -> tuple[OutputContainer, Encoder]:
        output = av.open(str(self._url), "w", "rtsp", container_options=_LINK.options(self._url))
        return output, Encoder(output, first, self._crf, max(1, self._ctx.threads // 2), live=True)

    def _disconnect(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            with suppress(av.FFmpegError):
                session[0].close()

    def _report(self, problem: str | None) -> None:
        if problem is not None and problem != self._problem:
            self._ctx.event("publish_failed", "warning", reason=problem)
        elif problem is None and self._problem is not None:
            self._ctx.event("publish_resumed", unsent=self._unsent)
            self._unsent = 0
        self._problem = problem
