"""Each stream's latest frame as an annotated JPEG, drawn only when somebody asks."""

import io
from collections.abc import Container

import anyio
import anyio.to_thread

from flowlane import Result

_LONGEST_SIDE = 960
_DRAWING_SHARE = 0.2  # of one core at most, however many are watching


class Views:
    """Keeps each stream's latest result, and draws it on request within a share of one core."""

    def __init__(self) -> None:
        self._latest: dict[str, Result] = {}
        self._drawn: dict[str, tuple[int, bytes]] = {}
        self._lock, self._next_at = anyio.Lock(), 0.0

    def keep(self, result: Result) -> None:
        self._latest[result.stream] = result

    def keep_only(self, streams: Container[str]) -> None:
        for name in [name for name in self._latest if name not in streams]:
            del self._latest[name]
            self._drawn.pop(name, None)

    async def jpeg(self, stream: str) -> bytes | None:
        async with self._lock:
            if self._is_stale(stream):
                await anyio.sleep_until(self._next_at)
            if self._is_stale(stream):
                result, start = self._latest[stream], anyio.current_time()
                picture = await anyio.to_thread.run_sync(_draw, result)
                self._next_at = start + (anyio.current_time() - start) / _DRAWING_SHARE
                if picture is not None and stream in self._latest:
                    self._drawn[stream] = result.frame, picture
            return self._drawn[stream][1] if stream in self._drawn else None

    def _is_stale(self, stream: str) -> bool:
        latest = self._latest.get(stream)
        return latest is not None and latest.frame != self._drawn.get(stream, (None,))[0]


def _draw(result: Result) -> bytes | None:
    if result.image is None:
        return None
    picture, file = result.plot(), io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), reducing_gap=1)
    picture.save(file, "JPEG", quality=80)
    return file.getvalue()
