"""Joining a cluster or starting one, and dividing what it has."""

import logging
import math
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import ray
from ray._private import ray_constants

from flowlane.cluster.settings import Ray
from flowlane.concurrency.budget import thread_budget
from flowlane.errors import ClusterError, describe

_CONNECT_SECONDS = 10


class Share(NamedTuple):
    cpus: int
    gpus: float


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    if ray.is_initialized():
        if address is not None:
            raise ClusterError("this process has joined a Ray already; leave the address out")
        yield
        return
    with ExitStack() as stack:
        quiet = {"logging_level": logging.ERROR}  # of Ray's own logger
        # Its handler would abort the process three seconds after a SIGTERM, while we drain.
        stack.enter_context(patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        try:
            if address is None:
                _keep_to_this_machine(stack)
                ray.init("local", num_cpus=thread_budget(), include_dashboard=False, **quiet)
            else:
                _check_reachable(address)
                ray.init(address, **quiet)
        except Exception as error:
            where = "start a local Ray" if address is None else f"join the Ray at '{address}'"
            raise ClusterError(f"cannot {where}: {describe(error)}") from None
        stack.callback(ray.shutdown)
        yield


def _keep_to_this_machine(stack: ExitStack) -> None:
    """Ray would listen on the network's address. Its processes take these from our environment."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    stack.enter_context(patch.dict(os.environ, settings))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, colon, port = address.removeprefix("ray://").rpartition(":")
    if colon and port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()


def shares(settings: Ray, threads: int | None, most: float) -> list[Share]:
    """One for each worker, of which there are at most `most`. Ray decides where each runs."""
    has = (node["Resources"] for node in ray.nodes() if node["Alive"])
    machines = [(int(r["CPU"]), r.get("GPU", 0.0)) for r in has if r.get("CPU", 0) >= 1]
    machines = [m for m in machines if m[0] >= (threads or 1) and m[1] >= (settings.gpus or 0)]
    if not machines:
        wanted = f"{threads or 1} CPUs and {settings.gpus or 0:g} GPUs"
        raise ClusterError(f"no machine of the cluster has {wanted} for a worker")
    room = [_room(*machine, threads or 1, settings.gpus) for machine in machines]
    usual = [
        fits if threads or settings.gpus else min(fits, max(1, int(gpus)))
        for fits, (_, gpus) in zip(room, machines, strict=True)
    ]
    if (settings.workers or 0) > sum(room):
        raise ClusterError(f"the cluster has room for {sum(room)} workers, not {settings.workers}")
    room = room if settings.workers else usual
    counts = [0] * len(machines)
    for _ in range(int(min(settings.workers or sum(usual), most))):
        counts[min(range(len(room)), key=lambda i: (counts[i] / room[i], -machines[i][0]))] += 1
    return [
        Share(
            threads or cpus // count, _part(gpus, count) if settings.gpus is None else settings.gpus
        )
        for count, (cpus, gpus) in zip(counts, machines, strict=True)
        for _ in range(count)
    ]


def _room(cpus: int, gpus: float, threads: int, wanted: float | None) -> int:
    if not wanted:
        return cpus // threads
    by_gpus = gpus // wanted if wanted >= 1 else int(gpus) * math.floor(1 / wanted)
    return max(1, min(cpus // threads, int(by_gpus)))


def _part(gpus: float, workers: int) -> float:
    """Ray takes a whole number of GPUs, or a part of one."""
    if not gpus or gpus >= workers:
        return gpus // workers
    return math.floor(100 / math.ceil(workers / gpus)) / 100
