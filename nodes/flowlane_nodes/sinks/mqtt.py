"""The `mqtt` node."""

import asyncio
import importlib.util
import logging
import re
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal
from urllib.parse import quote, unquote

import flowlane
from flowlane import Context, Duration, GraphError
from flowlane_nodes.sinks.outbox import Message, Send
from flowlane_nodes.sinks.sink import QueueSize, Sink, check_receiver, split

_TOPIC = "flowlane/{stream}"
_LONGEST_LEVEL = 4096  # characters, which stays far below the protocol's limit when escaped


def _check(url: str, topic: str = _TOPIC, timeout: float = 5.0, **_: Any) -> None:
    check_receiver(url, ("mqtt", "mqtts"), timeout)
    if split(url).path.strip("/"):
        raise GraphError("option 'url' takes no path; give that as 'topic'")
    if not topic or not topic.isprintable() or re.search(r"[+#{}]", topic.replace("{stream}", "")):
        raise GraphError("option 'topic' needs text without + or #, and only {stream} in braces")
    if importlib.util.find_spec("aiomqtt") is None:
        raise GraphError("it needs the `mqtt` extra: pip install aiomqtt")


def _level(stream: str) -> str:
    """Quote a stream's name as one level of a topic. Unquoting gives the name back."""
    return "".join(
        char if char.isprintable() and char not in "/+#$%" else quote(char, safe="")
        for char in stream[:_LONGEST_LEVEL]
    )


@flowlane.node(observer=True, batched=True, check=_check)
class Mqtt(Sink):
    """Publish each result as JSON to an MQTT broker."""

    def __init__(
        self,
        ctx: Context,
        *,
        url: str,
        topic: str = _TOPIC,
        qos: Literal[0, 1, 2] = 1,
        retain: bool = False,
        user: str | None = None,
        password: str | None = None,
        changes: bool = False,
        queue: QueueSize = 10_000,
        timeout: Duration = 5.0,
    ) -> None:
        super().__init__(ctx, split(url, user, password), queue, timeout, changes)
        self._topic, self._qos, self._retain = topic, qos, retain

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Send]:
        import aiomqtt

        url, is_secure = self._url, self._url.scheme == "mqtts"
        client = aiomqtt.Client(
            url.hostname or "",
            url.port or (8883 if is_secure else 1883),
            username=unquote(url.username or "") or None,
            password=unquote(url.password or "") or None,
            tls_context=ssl.create_default_context() if is_secure else None,
            timeout=self._timeout,
            logger=logging.Logger("mqtt", logging.CRITICAL),  # its troubles become our events
        )

        async def send(messages: Sequence[Message]) -> None:
            topics = (self._topic.replace("{stream}", _level(m.stream)) for m in messages)
            calls = (
                client.publish(topic, message.payload, self._qos, self._retain)
                for topic, message in zip(topics, messages, strict=True)
            )
            for outcome in await asyncio.gather(*calls, return_exceptions=True):
                if outcome is not None:
                    raise outcome

        async with client:
            yield send
