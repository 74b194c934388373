"""Run beside other tasks on your own loop: python async_service.py [VIDEO [MODEL]]"""

import asyncio
import sys

import flowlane
from flowlane_graphs import SAMPLE_CLIP


async def report_health(run: flowlane.AsyncRun) -> None:
    while True:
        print(f"health: {run.stats().frames.done} frames so far")
        await asyncio.sleep(1)


async def main(video: str = str(SAMPLE_CLIP), model: str = "detr-resnet-50") -> None:
    async with flowlane.load("detect", model=model).run(video) as run:
        health = asyncio.create_task(report_health(run))
        async for result in run:
            print(f"frame {result.frame}: {result['detections']}")
        health.cancel()


asyncio.run(main(*sys.argv[1:]))
