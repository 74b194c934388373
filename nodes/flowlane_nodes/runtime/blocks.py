"""One pooled buffer for the tensors of several frames, so that a chunk pays for it once."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from flowlane import Tensor
from flowlane_nodes.runtime.session import Host

_MOST_BYTES = 2_000_000  # since a frame that is kept holds its whole block


def frames_in_a_block(bytes_each: int) -> int:
    """Return how many frames' tensors may share a buffer, which is a power of two."""
    return 1 << max(0, (_MOST_BYTES // max(1, bytes_each)).bit_length() - 1)


def empty_block(host: Host, frames: int, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
    """Return room for this many tensors of `shape`, one after the other along the first axis.

    It is rounded up to a power of two of them, so that the pool has few sizes to keep.
    """
    return host.empty((shape[0] << (frames - 1).bit_length(), *shape[1:]), dtype)
