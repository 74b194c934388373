"""Results as server-sent events. A client that falls behind is dropped, and holds nothing up."""

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from flowlane import Result

_MOST_BEHIND = 4_000_000  # bytes
_QUIET_SECONDS = 15.0  # then a comment is sent, or proxies would hang up
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class Listeners:
    """The clients of /results, to which each result is published."""

    MOST = 256

    def __init__(self) -> None:
        self.all: set[Listener] = set()
        self.dropped = 0
        self.is_closed = False

    def publish(self, result: Result) -> None:
        if wanting := [each for each in self.all if each.stream in (None, result.stream)]:
            event = b"data: %b\n\n" % result.to_line()
            for listener in wanting:
                if not listener.offer(event):
                    self.all.remove(listener)
                    self.dropped += 1

    def close(self) -> None:
        self.is_closed = True
        for listener in self.all:
            listener.has_events.set()


class Listener(Response):
    """The response that streams results to one client."""

    media_type = "text/event-stream"

    def __init__(self, listeners: Listeners, stream: str | None) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(_HEADERS)
        self.stream, self.has_events = stream, anyio.Event()
        self._listeners, self._cancel_scope = listeners, anyio.CancelScope()
        self._events: list[bytes] = []
        self._behind = 0

    def offer(self, event: bytes) -> bool:
        """Queue an event. Return False, and disconnect, if the client is too far behind."""
        if self._behind > _MOST_BEHIND:
            self._cancel_scope.cancel()
            return False
        self._events.append(event)
        self._behind += len(event)
        self.has_events.set()
        return True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._listeners.all.add(self)
        try:
            with self._cancel_scope:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._send_events, send)
                    await wait_for_disconnect(receive)
                    group.cancel_scope.cancel()
        finally:
            self._listeners.all.discard(self)

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while True:
            is_last = self._listeners.is_closed
            body = b"".join(self._events) or b":\n\n"
            self._events, self._behind, self.has_events = [], 0, anyio.Event()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})
            if is_last:
                return
            with anyio.move_on_after(_QUIET_SECONDS):
                await self.has_events.wait()


async def wait_for_disconnect(receive: Receive) -> None:
    """Wait until the client has gone, or the response is complete."""
    while (await receive())["type"] != "http.disconnect":
        pass
