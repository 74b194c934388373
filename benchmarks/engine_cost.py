"""The engine's cost per item and stage, evidence on, against anyio streams with to_thread."""

import tempfile
import time
from pathlib import Path

import anyio

import flowlane
from benchmarks.common import arguments, interleave, report

STAGES = 5
ITEMS = 5000
CAPACITY = 8  # for each of anyio's streams


def step(item: int) -> int:
    return item + 1


def cost(start: float, total: int) -> float:
    seconds = time.perf_counter() - start
    assert total == sum(range(STAGES, ITEMS + STAGES))
    return seconds / ITEMS / STAGES * 1e6


async def with_anyio() -> float:
    async def feed(send):
        async with send:
            for item in range(ITEMS):
                await send.send(item)

    async def stage(receive, send):
        async with receive, send:
            async for item in receive:
                await send.send(await anyio.to_thread.run_sync(step, item))

    pipes = [anyio.create_memory_object_stream(CAPACITY) for _ in range(STAGES + 1)]
    start = time.perf_counter()
    async with anyio.create_task_group() as group:
        group.start_soon(feed, pipes[0][0])
        for index in range(STAGES):
            group.start_soon(stage, pipes[index][1], pipes[index + 1][0])
        total = sum([item async for item in pipes[-1][1]])
    return cost(start, total)


async def with_flowlane() -> float:
    graph, inputs = flowlane.Graph(), []
    for index in range(STAGES):
        inputs = [graph.add(f"step{index}", step, *inputs)]
    with tempfile.TemporaryDirectory() as folder:
        async with graph.run(range(ITEMS), out=Path(folder, "run")) as run:
            start = time.perf_counter()
            return cost(start, sum([result[inputs[0]] async for result in run]))


if __name__ == "__main__":
    given = arguments(__doc__, detector=False, rounds=7)
    for loop in ("asyncio", "uvloop"):
        options = {"use_uvloop": loop == "uvloop"}
        contenders = {
            "anyio": lambda o=options: anyio.run(with_anyio, backend_options=o),
            "Flowlane": lambda o=options: anyio.run(with_flowlane, backend_options=o),
        }
        print(f"on {loop}")
        report(interleave(contenders, given.rounds), "µs", over="anyio", under="Flowlane")
