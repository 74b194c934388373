"""How many threads this process can really run at once."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def thread_budget(root: Path = Path("/")) -> int:
    """Return the cores in the affinity mask, capped by any cgroup quota. Libraries see neither."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """Yield each quota, in cores, on this process's cgroups (v1 and v2) and those above them."""
    groups = {PurePosixPath("/")}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {PurePosixPath(path), *PurePosixPath(path).parents}
    for group in groups:
        v2 = root / "sys/fs/cgroup" / group.relative_to("/")
        v1 = root / "sys/fs/cgroup/cpu" / group.relative_to("/")
        for files in ([v2 / "cpu.max"], [v1 / "cpu.cfs_quota_us", v1 / "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield quota / period
