"""`providers: auto`: the providers that run a model rightly on this machine, fastest first."""

import json
import statistics
import time
from contextlib import suppress
from importlib import metadata
from typing import Any

from flowlane import DeviceError, ProviderError, describe_machine
from flowlane.config import ConfigError, plugin_names
from flowlane.device import CudaDevice
from flowlane_nodes.inference.agreement import TOLERANCE, Reference
from flowlane_nodes.inference.choosing import candidate
from flowlane_nodes.inference.inputs import InputChecker
from flowlane_nodes.inference.standalone import session_of
from flowlane_nodes.models.model import Model
from flowlane_nodes.providers.cache import cache_path, read_cached, write_cached
from flowlane_nodes.runtime.session import Host

_SECONDS, _LEAST_RUNS = 0.3, 3
_RUNTIMES = ("flowlane", "onnx", "cupy", "tensorrt", "openvino", "torch", "nvidia")


def ranked(
    model: Model, checker: InputChecker, batch: int, device: int | None, host: Host
) -> list[str]:
    if model.header.format != "onnx":
        return [model.header.format]
    shapes = {name: tensor.shape for name, tensor in checker.example.items()}
    path = cache_path("rankings", {**model.hashes(), "shapes": shapes, "batch": batch})
    machine, stored = _fingerprint(device, host.threads), read_cached(path)
    kept = json.loads(stored) if stored else {}
    is_kept = kept.get("machine") == machine
    times = kept["ms"] if is_kept else _measure(model, checker, batch, device, host.threads)
    content = json.dumps({"machine": machine, "ms": times}).encode()
    if not is_kept and (problem := write_cached(path, content)):
        host.event("cache_failed", "warning", reason=problem)
    host.event("providers_ranked", ms=times, measured=not is_kept)
    return sorted(times, key=lambda name: times[name])


def _fingerprint(device: int | None, threads: int) -> dict[str, Any]:
    installed = ((found.name or "", found.version) for found in metadata.distributions())
    facts = {
        **describe_machine(),
        "threads": threads,
        "providers": plugin_names("provider"),
        "libraries": sorted({f"{n} {v}" for n, v in installed if n.startswith(_RUNTIMES)}),
    }
    with suppress(DeviceError):
        gpu = CudaDevice(device or 0)
        facts["gpu"] = f"{gpu.name}, driver {gpu.driver}"
    return facts


def _measure(
    model: Model, checker: InputChecker, batch: int, device: int | None, threads: int
) -> dict[str, float]:
    reference, times = Reference(model, checker), {}
    for name in plugin_names("provider"):
        with (
            suppress(ProviderError, DeviceError, ConfigError),
            session_of(candidate(name, device), model, checker, batch, threads) as session,
        ):
            if reference.difference(session) > TOLERANCE:
                continue
            runs: list[float] = []
            while len(runs) < _LEAST_RUNS or sum(runs) < _SECONDS:
                start = time.perf_counter()
                session.run([checker.example] * batch)
                runs.append(time.perf_counter() - start)
            times[name] = round(statistics.median(runs) * 1000, 4)
    return times
