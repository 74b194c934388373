"""What limits a run, and which setting to change."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from flowlane import Summary

_BUSY = 0.75
_SATURATED = 0.85  # of the thread budget
_TOLERATED_LOSS = 0.01
_FEW_FRAMES = 30
_GIL_NOTICED = 0.2  # of the time; a crowded scheduler alone stays below it
_FAR_BEHIND_MS = 250
_GPU_PROVIDERS = ("cuda", "tensorrt", "ort-tensorrt", "tensorrt-rtx")
_FEWER_FRAMES = "skip frames with decode's `every` or `fps`"


class Verdict(NamedTuple):
    cause: str
    node: str | None
    sentence: str
    notes: list[str]


def judge(stats: Summary, header: Mapping[str, Any]) -> Verdict:
    run = _Run(stats, header)
    cause, node, sentence = run.limit()
    return Verdict(cause, node, sentence, list(run.notes(cause)))


class _Run:
    def __init__(self, stats: Summary, header: Mapping[str, Any]) -> None:
        self._stats, self._header, self._facts = stats, header, header["stages"]
        self._is_live = any(stream.live for stream in stats.streams.values())
        stopped = sum(stream.drops.get("stopped", 0) for stream in stats.streams.values())
        self._lost = (stats.frames.dropped - stopped) / max(1, stats.frames.read)
        self._is_saturated = (stats.cores or 0) >= _SATURATED * header["threads"]
        self._one_core = min(1.0, stats.cores or 1.0)  # a crowded machine gives a thread less
        self._holder = self._gil_holder()

    def limit(self) -> tuple[str, str | None, str]:
        stats = self._stats
        if not stats.frames.done:
            counts = f"{stats.frames.dropped} dropped and {stats.frames.failed} failed"
            return "nothing", None, f"No frame was done: of {stats.frames.read} read, {counts}."
        if not stats.stages:
            return "outside", None, "The graph has no node that works on frames."
        busiest = max(stats.stages, key=self._busy)
        is_all_live = all(s.live for s in stats.streams.values() if s.frames.read)
        if is_all_live and self._lost <= _TOLERATED_LOSS:
            return self._paced(busiest)
        if self._holder and self._cores(self._holder) >= self._one_core / 2:
            return "gil", self._holder, f"The run is limited by {self._about_the_gil()}"
        if self._busy(busiest) < _BUSY:
            if batcher := next(filter(self._waits_for_batches, stats.stages), None):
                return "batch_wait", batcher, self._about_batches(batcher)
            if self._lacks_credits():
                return "in_flight", None, self._about_credits()
            is_ours = sum(map(self._cores, stats.stages)) >= (stats.cores or 0) / 2
            if self._is_saturated and is_ours:
                busiest = max(stats.stages, key=self._cores)
            elif not self._is_live or self._lost <= _TOLERATED_LOSS:
                return "outside", None, self._about_outside(busiest)
        sentence = f"The run is limited by {self._load(busiest)}: {self._advice(busiest)}."
        return "node", busiest, sentence

    def _busy(self, node: str) -> float:
        stage = self._stats.stages[node]
        if self._facts[node]["kind"] == "per_stream":  # a stream never leaves its lane
            return min(1, stage.busy * max(1, stage.lanes / max(1, len(self._stats.streams))))
        return stage.busy

    def _cores(self, node: str) -> float:
        stage = self._stats.stages[node]
        return (stage.cpu_ms or 0) * stage.fps / 1000

    def _load(self, node: str) -> str:
        stage = self._stats.stages[node]
        lanes = f"{stage.lanes} lane{'s' * (stage.lanes > 1)}"
        work = stage.work_ms.mean or 0
        return f"'{node}' ({self._busy(node):.0%} busy on {lanes}, {work:.1f} ms a call)"

    def _advice(self, node: str) -> str:
        stage, facts = self._stats.stages[node], self._facts[node]
        provider = self._stats.providers.get(node)
        if facts["kind"] == "source" and facts["use"] == "decode":
            return "set `hardware: true` to decode on a GPU, or give it video of a smaller size"
        if facts["kind"] == "source":
            return "a source has one thread a stream, so make it quicker or run more streams"
        if provider in _GPU_PROVIDERS:
            faster = "" if "tensorrt" in provider else " or set `providers` to tensorrt"
            return f"raise its `batch`{faster}, or use a smaller model"
        if facts["kind"] == "per_stream" and stage.lanes >= len(self._stats.streams):
            return f"it takes a stream's frames one by one, so make it quicker or {_FEWER_FRAMES}"
        more = f"raise its `lanes` to {2 * stage.lanes}"
        if self._is_saturated:
            cheaper = (
                "use a smaller model, try other `providers`," if provider else "make it cheaper"
            )
            return f"every core is busy too, so {cheaper} or {_FEWER_FRAMES}"
        per_frame = (stage.work_ms.mean or 0) / (stage.mean_batch or 1)
        if provider is None and (stage.cpu_ms or 0) < per_frame / 2:
            return f"it mostly waits and uses little CPU, so {more}"
        return f"there are cores to spare, so {more}"

    def _paced(self, busiest: str) -> tuple[str, str | None, str]:
        stats = self._stats
        inside = sum(stage.latency_ms.mean or 0 for stage in stats.stages.values())
        behind = (stats.latency_ms.mean or 0) - inside
        if behind > max(_FAR_BEHIND_MS, inside):
            source = next((n for n, f in self._facts.items() if f["kind"] == "source"), None)
            advice = self._advice(source) if source else "make the iterable quicker"
            name = f"'{source}'" if source else "its source"
            late = f"whose frames come {behind:.0f} ms late on average"
            return "node", source, f"The run is limited by {name}, {late}: {advice}."
        sentence = (
            "The run keeps up with its live streams, so nothing needs changing."
            f" The busiest node is {self._load(busiest)}."
        )
        return "pace", None, sentence

    def _gil_holder(self) -> str | None:
        """Threads waited whenever it was at work, and it used the CPU time to account for that."""
        stats = self._stats
        suspects = [
            name
            for name, stage in stats.stages.items()
            if stage.gil >= 2 * _GIL_NOTICED
            and self._cores(name) >= stats.gil * self._one_core / 2
            and stats.providers.get(name) in (None, "torch")  # the other runtimes let go of it
        ]
        if stats.gil < _GIL_NOTICED or not suspects:
            return None
        return max(suspects, key=lambda n: (round(stats.stages[n].gil, 1), self._cores(n)))

    def _about_the_gil(self) -> str:
        return (
            f"'{self._holder}', which holds Python's GIL, so that other threads had to wait"
            f" {self._stats.gil:.0%} of the time. More `lanes` will not help: move its loops into"
            f" NumPy or native code, or {_FEWER_FRAMES}."
        )

    def _waits_for_batches(self, node: str) -> bool:
        stage, facts = self._stats.stages[node], self._facts[node]
        waited = stage.wait_ms.mean or 0
        is_felt = waited >= max(facts["batch_wait_ms"], self._stats.latency_ms.mean or 0) / 2
        return facts["batch_wait_ms"] > 0 and (stage.mean_batch or 0) < facts["batch"] and is_felt

    def _about_batches(self, node: str) -> str:
        facts, filled = self._facts[node], self._stats.stages[node].mean_batch
        return (
            f"The run is limited by '{node}', which waits {facts['batch_wait_ms']:g} ms for batches"
            f" of {facts['batch']} and gets {filled:g} frames: lower its batch's `wait` or `size`."
        )

    def _lacks_credits(self) -> bool:
        inside = self._stats.fps * (self._stats.latency_ms.mean or 0) / 1000  # Little's law
        is_set = self._header["graph"].get("in_flight") is not None
        return is_set and inside >= _BUSY * self._header["in_flight"]

    def _about_credits(self) -> str:
        return (
            f"The run is limited by `in_flight: {self._header['in_flight']}`, which leaves every"
            " node idle for a part of the time: raise it, or leave it out."
        )

    def _about_outside(self, busiest: str) -> str:
        has_source = any(facts["kind"] == "source" for facts in self._facts.values())
        feeding = "" if has_source else "the iterable that feeds it, "
        return (
            f"The run is limited by something outside its nodes, since even {self._load(busiest)}"
            f" has time to spare: look at {feeding}the loop that reads its results, or an observer."
        )

    def notes(self, cause: str) -> Iterator[str]:
        stats = self._stats
        if stats.state == "running":
            yield "The run has no end: it is still going, or it was killed."
        if stats.error:
            yield f"The run failed: {stats.error}"
        if self._holder and cause != "gil":
            yield f"Latency suffers from {self._about_the_gil()}"
        elif not self._holder and stats.gil >= 2 * _GIL_NOTICED:
            yield (
                f"Threads woke late {stats.gil:.0%} of the time, and no node accounts for it. Other"
                " Python code in the process holds the GIL, or the machine is overloaded."
            )
        if self._lost > _TOLERATED_LOSS:
            yield f"{self._lost:.0%} of the frames were dropped to stay fresh."
        saved = {n: s.skipped * (s.work_ms.mean or 0) / 1000 for n, s in stats.stages.items()}
        if saved and saved[node := max(saved, key=saved.__getitem__)]:
            share = stats.stages[node].skipped / max(1, stats.frames.done)
            yield f"'{node}' skipped {share:.0%} of the frames, saving about {saved[node]:.1f} s."
        if 0 < stats.frames.done < _FEW_FRAMES:
            yield f"With only {stats.frames.done} frames done, starting up weighs on these figures."
