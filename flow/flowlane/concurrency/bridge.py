"""An async iterable, read from a thread."""

from collections.abc import AsyncIterable, Callable
from contextlib import suppress
from typing import Any, Self

import anyio

from flowlane.concurrency.channel import Channel, Closed
from flowlane.concurrency.host import HostLoop


class Bridge:
    """An iterator that pulls one item at a time on the host's loop, so that none is lost."""

    def __init__(
        self, source: AsyncIterable[Any], name: str, host: HostLoop, on_end: Callable[[], None]
    ) -> None:
        self._source = source
        self._requests: Channel[None] = Channel()
        self._items: Channel[Any] = Channel()
        self._error: Exception | None = None
        self._stopped = False
        self.worker = host.spawn(f"pull {name}", self._pull, on_end)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._requests.put(None)
        try:
            return self._items.get()
        except Closed:
            raise self._error or StopIteration from None

    def stop(self) -> None:
        self._stopped = True
        self.worker.cancel()

    async def _pull(self) -> None:
        iterator = None
        try:
            iterator = aiter(self._source)
            with suppress(StopAsyncIteration):
                while True:
                    await self._requests.aget()
                    self._items.put(await anext(iterator))
        except Exception as error:
            self._error = error
        except anyio.get_cancelled_exc_class():
            if not self._stopped:
                self._error = RuntimeError("the iterable awaited something that was cancelled")
            raise
        finally:
            self._items.close()
            if iterator is not None and hasattr(iterator, "aclose"):
                with anyio.CancelScope(shield=True), suppress(Exception):
                    await iterator.aclose()
