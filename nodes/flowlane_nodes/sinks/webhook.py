"""The `webhook` node."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import flowlane
from flowlane import Context, Duration, GraphError
from flowlane_nodes.sinks.outbox import Message, Rejected, Send
from flowlane_nodes.sinks.sink import QueueSize, Sink, check_receiver, split

_WORTH_RETRYING = (408, 429)  # and every 5xx


def _check(url: str, headers: dict[str, str] | None = None, timeout: float = 5.0, **_: Any) -> None:
    check_receiver(url, ("http", "https"), timeout)
    for name, value in (headers or {}).items():
        if not (
            re.fullmatch(r"[\w-]+", name, re.ASCII) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", value)
        ):
            raise GraphError(f"option 'headers': {name!r} must be one line of plain ASCII")


@flowlane.node(observer=True, batched=True, check=_check)
class Webhook(Sink):
    """POST results to a URL, as {"results": [...]}, with as many as have gathered."""

    def __init__(
        self,
        ctx: Context,
        *,
        url: str,
        headers: dict[str, str] | None = None,
        changes: bool = False,
        queue: QueueSize = 10_000,
        timeout: Duration = 5.0,
    ) -> None:
        super().__init__(ctx, split(url), queue, timeout, changes)
        self._headers = {"Content-Type": "application/json", **(headers or {})}

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Send]:
        import httpx

        async def send(messages: Sequence[Message]) -> None:
            body = b'{"results":[%b]}' % b",".join(message.payload for message in messages)
            async with (
                asyncio.timeout(self._timeout),
                client.stream("POST", self._url.geturl(), content=body) as reply,
            ):
                async for _ in reply.aiter_raw():  # so that the connection can be used again
                    pass
            problem = f"the server answered {reply.status_code}"
            if reply.is_server_error or reply.status_code in _WORTH_RETRYING:
                raise ConnectionError(problem)
            if not reply.is_success:
                raise Rejected(problem)

        async with httpx.AsyncClient(headers=self._headers, timeout=None) as client:
            yield send
