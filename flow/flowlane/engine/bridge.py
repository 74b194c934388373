"""An async iterable, read from a stream's thread."""

from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Any, Self

import anyio

from flowlane.engine.channel import Channel, Closed
from flowlane.engine.state import State


class Bridge:
    """Pulls on the host's loop, one item per request, so that none is taken and then lost."""

    def __init__(self, source: AsyncIterable[Any], name: str, state: State) -> None:
        self._source = source
        self._requests: Channel[None] = Channel()
        self._items: Channel[Any] = Channel()
        self._error: Exception | None = None
        self._stopped = False
        self.worker = state.host.spawn(f"pull {name}", self._pull, state.status.nudge)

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
