"""Inside a service: the host loop's lag, 64 clients against a folder, and ten times the load."""

import asyncio
import itertools
import re
import statistics
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import uvloop

import flowlane
from benchmarks.common import arguments, interleave, report, resident_megabytes, spread
from tests.support.serving import serving

CLIENTS, IMAGES, TICK, OVERLOAD_SECONDS = 64, 600, 0.005, 100


def write_images(video: str, folder: Path) -> list[bytes]:
    with av.open(video) as container:
        for number, frame in zip(range(60), container.decode(video=0), strict=False):
            frame.to_image(width=1280, height=720).save(folder / f"{number}.jpg", quality=85)
    for number in range(60, IMAGES):
        (folder / f"{number}.jpg").hardlink_to(folder / f"{number % 60}.jpg")
    return [(folder / f"{number}.jpg").read_bytes() for number in range(60)]


async def loop_lag(model: str, video: str, images: list[bytes]) -> float:
    """The p99 of how late a timer fires, beside a looping file and 64 callers."""

    async def call() -> None:
        for image in itertools.cycle(images):
            await run.submit(image)

    graph, lags = flowlane.load("detect", model=model), []
    with tempfile.TemporaryDirectory() as folder:
        async with graph.run(flowlane.Stream(video, loop=True), out=folder) as run:
            tasks = [
                asyncio.create_task(job) for job in (run.wait(), *(call() for _ in range(CLIENTS)))
            ]
            for _ in range(2000):
                start = time.perf_counter()
                await asyncio.sleep(TICK)
                lags.append(time.perf_counter() - start - TICK)
            for task in tasks:
                task.cancel()
    return 1000 * np.percentile(lags, 99)


class Client:
    """Bare HTTP, since the clients share the server's cores."""

    def __init__(self, port: int, images: list[bytes]) -> None:
        head = b"POST /infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        self._port, self._idle = port, []
        self._requests = itertools.cycle([head % len(image) + image for image in images])

    async def post(self) -> tuple[int, float]:
        start = time.perf_counter()
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        link = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self._port)
        )
        link[1].write(next(self._requests))
        head = await link[0].readuntil(b"\r\n\r\n")
        await link[0].readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        self._idle.append(link)
        return int(head[9:12]), time.perf_counter() - start


async def served(port: int, images: list[bytes]) -> float:
    async def work() -> None:
        for _ in left:
            assert (await client.post())[0] == 200

    client, left, start = Client(port, images), iter(range(IMAGES)), time.perf_counter()
    await asyncio.gather(*(work() for _ in range(CLIENTS)))
    return IMAGES / (time.perf_counter() - start)


def from_a_folder(model: str, images: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return flowlane.load("detect", model=model).run(images, out=folder).wait().fps


async def overload(port: int, pid: int, images: list[bytes], rate: float) -> None:
    client, start, calls, sizes = Client(port, images), time.perf_counter(), [], []
    for number in range(total := int(rate * OVERLOAD_SECONDS)):
        await asyncio.sleep(start + number / rate - time.perf_counter())
        calls.append(asyncio.create_task(client.post()))
        if number % (total // 5) == total // 5 - 1:
            sizes.append(f"{resident_megabytes(pid):.0f}")
    replies = await asyncio.gather(*calls)
    seconds = time.perf_counter() - start
    refused = [1000 * wait for code, wait in replies if code == 503]
    answered = sum(code == 200 for code, _ in replies)
    assert answered + len(refused) == total
    print(f"offered {total / seconds:.0f} a second, and served {answered / seconds:.0f}")
    print(f"503 in {np.median(refused):.1f} ms, p99 {np.percentile(refused, 99):.1f} ms")
    print("MB after each fifth of the time:", *sizes)


if __name__ == "__main__":
    given = arguments(__doc__, detector=True)
    with tempfile.TemporaryDirectory() as scratch:
        (pictures := Path(scratch, "images")).mkdir()
        jpegs = write_images(given.video, pictures)
        lags = [asyncio.run(loop_lag(given.model, given.video, jpegs)) for _ in range(3)]
        print(f"{'loop lag, p99':<28}{spread(lags)} ms")
        with serving("detect", "--model", given.model, "--out", Path(scratch, "run")) as server:
            port = server.base_url.port
            contenders = {
                "folder": lambda: from_a_folder(given.model, pictures),
                "64 clients": lambda: uvloop.run(served(port, jpegs)),
            }
            figures = interleave(contenders, given.rounds)
            report(figures, "images/s", over="64 clients", under="folder")
            capacity = statistics.median(figures["64 clients"])
            uvloop.run(overload(port, server.process.pid, jpegs, 10 * capacity))
