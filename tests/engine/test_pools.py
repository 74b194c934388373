import numpy as np

from flowlane import Context, Tensor
from tests.support.runs import chain, values


def filled(item, ctx: Context) -> Tensor:
    tensor = ctx.empty((4, 4), "float32")
    tensor[...] = item
    return tensor


def test_buffers_are_reused():
    graph = chain(filled, lambda tensor: float(tensor.numpy().sum()), in_flight=3)
    with graph.run(range(300)) as run:
        assert [result["n1"] for result in run] == [16.0 * n for n in range(300)]
    pool = run.stats().pools["n0"]
    assert (pool.requests, pool.misses) == (300, 0)
    assert pool.allocations <= 6


def test_a_kept_view_is_never_overwritten_and_the_misses_are_counted():
    graph = chain(filled, lambda tensor: np.from_dlpack(tensor)[1:, ::2][0], in_flight=2)
    with graph.run(range(50)) as run:
        kept = [result["n1"] for result in run]
    assert [view.tolist() for view in kept] == [[n, n] for n in range(50)]
    pool = run.stats().pools["n0"]
    assert (pool.allocations, pool.misses) == (50, 50 - 2 * 2)


def test_a_producer_draws_on_the_memory_that_its_consumer_prefers():
    class Arena:
        name = "arena"

        def __init__(self):
            self.blocks = {}

        def allocate(self, size):
            block = np.empty(size, np.uint8)
            self.blocks[block.ctypes.data] = block
            return block.ctypes.data

        def free(self, address):
            del self.blocks[address]

        def collect(self): ...

    arena = Arena()

    class Consumer:
        def __init__(self, ctx: Context):
            ctx.prefer_memory(arena)

        def __call__(self, tensor: Tensor):
            return tensor.memory, tensor.numpy().ctypes.data in arena.blocks

    assert values(chain(filled, Consumer), range(3)) == [("arena", True)] * 3
    assert arena.blocks == {}
