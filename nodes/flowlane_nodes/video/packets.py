"""Packets that are better left undecoded: those before `start`, and a camera's stale ones."""

import itertools
import time
from array import array
from collections.abc import Iterator

import av
from av.container import InputContainer

from flowlane import Context
from flowlane_nodes.video.container import Packet
from flowlane_nodes.video.network import Unreachable

_FRAME_PER_PACKET = {"h264", "hevc", "vp9", "av1"}
_PROGRESSIVE = (0, 1)  # as AVFieldOrder numbers it, or not stated
_MOST_LAG = 1.0
_SPARE_SHARE = 0.2


class Skip:
    """Passes over whole groups of pictures before a time, and counts the frames in them."""

    def __init__(self, packets: Iterator[Packet], seconds: float, ctx: Context) -> None:
        self.first_stamp: float | None = None
        self._stamps = array("q")
        held: list[Packet] = []
        for packet in packets:
            if packet.pts is None or packet.time_base is None or ctx.stopping:
                held.append(packet)
                break
            stamp = float(packet.pts * packet.time_base)
            if not packet.is_discard:
                self._stamps.append(packet.pts)
                self.first_stamp = (
                    stamp if self.first_stamp is None else min(self.first_stamp, stamp)
                )
            is_past = self.first_stamp is not None and stamp > self.first_stamp + seconds
            if packet.is_keyframe and not is_past:
                held.clear()
            held.append(packet)
            if is_past:
                break
        self.rest = itertools.chain(held, packets)

    def frames_before(self, picture: av.VideoFrame) -> int:
        return sum(picture.pts is not None and stamp < picture.pts for stamp in self._stamps)

    @staticmethod
    def is_safe(container: InputContainer, track: av.VideoStream) -> bool:
        """Return whether each packet is one frame, with a timestamp that can be trusted."""
        codec = track.codec_context
        return (
            container.format.name.startswith(("mov,", "matroska,"))
            and codec.codec.canonical_name in _FRAME_PER_PACKET
            and getattr(codec, "field_order", None) in _PROGRESSIVE
        )


def keeping_up(
    container: InputContainer, track: av.VideoStream, timeout: float, has_times: bool, ctx: Context
) -> Iterator[Packet]:
    """Yield a camera's packets, and skip to a fresh key frame when decoding falls behind.

    The mailbox cannot help there: the lag would build up in the network's buffers.
    """
    lag, skipped, has_keyframes = _Lag(), 0, False
    packets, last = container.demux(), time.monotonic()
    while not ctx.stopping:
        asked = time.monotonic()
        if (packet := next(packets, None)) is None:
            return
        now = time.monotonic()
        lag.idle += now - asked
        if packet.stream.index != track.index:
            if now - last > timeout:
                raise Unreachable(f"no video has come for {timeout:g} s")
            continue
        last, has_keyframes = now, has_keyframes or packet.is_keyframe
        if has_times and packet.dts is not None and packet.time_base is not None:
            lag.measure(now, float(packet.dts * packet.time_base))
        if has_keyframes and (lag.seconds > _MOST_LAG or (skipped and not packet.is_keyframe)):
            skipped += 1
            continue
        if skipped:
            ctx.event("decoder_behind", "warning", skipped=skipped)
            skipped = 0
        yield packet
        last = time.monotonic()


class _Lag:
    """How far reading trails the camera's clock, since there was last time to spare."""

    def __init__(self) -> None:
        self.seconds = self.idle = 0.0
        self._least: float | None = None
        self._since = time.monotonic()

    def measure(self, now: float, stamp: float) -> None:
        offset = now - stamp
        self._least = offset if self._least is None else min(self._least, offset)
        elapsed = now - self._since
        if elapsed > _MOST_LAG / 2:
            # Time spent waiting proves that nothing is queued, whatever a drifting clock says.
            if self.idle > _SPARE_SHARE * elapsed:
                self._least = offset
            self._since, self.idle = now, 0.0
        self.seconds = offset - self._least
