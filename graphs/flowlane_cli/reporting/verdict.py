"""What limits a run, and which setting to change."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from flowlane import Summary
from flowlane_cli.reporting.digest import Digest
from flowlane_cli.reporting.markup import shortened

_BUSY = 0.75
_SATURATED = 0.85  # of the thread budget
_TOLERATED_LOSS = 0.01
_FEW_FRAMES = 30
_LEAST_FRAMES, _LEAST_SECONDS = 10, 0.5  # for any verdict
_LEAST_GIL_SECONDS = 1.0  # the probe looks only 25 times a second
_GIL_EXHAUSTED = 0.9  # of a core
_COMPUTES, _HAS_ITS_CORE = 0.1, 0.75  # CPU time as a share of work
_FAILING_NODES_NAMED = 3
_STATELESS = ("preprocess", "infer", "postprocess")
_GIL_NOTICED = 0.2  # of the time; a crowded scheduler alone stays below it
_GIL_HELD = 0.4  # of a node's work
_FAR_BEHIND_MS = 250
_GPU_PROVIDERS = ("cuda", "tensorrt", "ort-tensorrt", "tensorrt-rtx")
_FEWER_FRAMES = "skip frames with decode's `every` or `fps`"


class Verdict(NamedTuple):
    cause: str
    node: str | None
    sentence: str
    notes: list[str]


def judge(stats: Summary, header: Mapping[str, Any], digest: Digest) -> Verdict:
    run = _Run(stats, header, digest)
    cause, node, sentence = run.limit()
    return Verdict(cause, node, sentence, list(run.notes(cause)))


class _Run:
    def __init__(self, stats: Summary, header: Mapping[str, Any], digest: Digest) -> None:
        self._digest = digest
        self._stats, self._header, self._facts = stats, header, header["stages"]
        self._is_live = any(stream.live for stream in stats.streams.values())
        stopped = sum(stream.drops.get("stopped", 0) for stream in stats.streams.values())
        self._lost = (stats.frames.dropped - stopped) / max(1, stats.frames.read)
        self._is_saturated = (stats.cores or 0) >= _SATURATED * header["threads"]
        self._one_core = min(1.0, stats.cores or 1.0)  # a crowded machine gives a thread less
        self._is_too_short = stats.frames.done < _LEAST_FRAMES or stats.seconds < _LEAST_SECONDS
        self._gil = 0 if self._is_too_short or stats.seconds < _LEAST_GIL_SECONDS else stats.gil
        self._holder = self._gil_holder()

    def limit(self) -> tuple[str, str | None, str]:
        stats = self._stats
        if not stats.frames.done:
            counts = f"{stats.frames.dropped} dropped and {stats.frames.failed} failed"
            return "nothing", None, f"No frame was done: of {stats.frames.read} read, {counts}."
        if not stats.stages:
            return "outside", None, "The graph has no node that works on frames."
        busiest = max(stats.stages, key=self._busy)
        if self._is_too_short:
            return "too_short", None, self._about_brevity(busiest)
        is_all_live = all(s.live for s in stats.streams.values() if s.frames.read)
        if is_all_live and self._lost <= _TOLERATED_LOSS:
            return self._paced(busiest)
        if self._is_limited_by_the_gil(busiest):
            return "gil", self._holder, f"The run is limited by {self._about_the_gil()}"
        if self._busy(busiest) < _BUSY:
            if batcher := next(filter(self._waits_for_batches, stats.stages), None):
                return (
                    "batch_wait",
                    batcher,
                    f"The run is limited by {self._about_batches(batcher)}",
                )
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
        ran = stage.frames.done + stage.frames.failed
        return (stage.cpu_ms or 0) * ran / 1000 / (self._stats.seconds or 1)

    def _cpu_share(self, node: str) -> float:
        """How much of its time at work it spent on a core."""
        stage = self._stats.stages[node]
        return self._cores(node) / (stage.busy * stage.lanes or 1)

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
        cheaper = "use a smaller model, try other `providers`," if provider else "make it cheaper"
        if self._is_saturated:
            return f"every core is busy too, so {cheaper} or {_FEWER_FRAMES}"
        more = f"raise its `lanes` to {2 * stage.lanes}"
        if facts["kind"] == "class" and facts["use"] not in _STATELESS:
            more += ", unless it keeps state between frames, since each lane has its own instance"
        share, fills_the_cores = self._cpu_share(node), stage.lanes >= self._header["threads"]
        device = str(self._header["models"].get(node, {}).get("device", "cpu"))
        is_cpu_model = provider is not None and device.lower() == "cpu"
        if share < _HAS_ITS_CORE and (is_cpu_model or (fills_the_cores and share >= _COMPUTES)):
            return (
                f"it was on a core for only {share:.0%} of that time, so other processes probably"
                " took the cores; free them, and run it again"
            )
        if share < 0.5:
            return f"it mostly waits and uses little CPU, so {more}"
        if fills_the_cores:
            return f"it has a lane for every core already, so {cheaper} or {_FEWER_FRAMES}"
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
        keeps_up = "The run keeps up with its live streams"
        if batcher := next(filter(self._waits_for_batches, stats.stages), None):
            about = self._about_batches(batcher)
            return "batch_wait", batcher, f"{keeps_up}, but most of its latency is at {about}"
        outcome = "so nothing needs changing"
        if stats.frames.failed:
            outcome = f"but {stats.frames.failed} of {stats.frames.read} frames failed"
        return "pace", None, f"{keeps_up}, {outcome}. The busiest node is {self._load(busiest)}."

    def _about_brevity(self, busiest: str) -> str:
        done, seconds = self._stats.frames.done, self._stats.seconds
        return (
            f"The run is too short to tell what limits it, with {done} frame{'s' * (done > 1)} done"
            f" in {seconds:.2f} s: run it for longer. The busiest node was {self._load(busiest)}."
        )

    def _gil_holder(self) -> str | None:
        """Threads waited whenever it was at work, and it used the CPU time to account for that."""
        stats = self._stats
        suspects = [
            name
            for name, stage in stats.stages.items()
            if stage.gil >= _GIL_HELD
            and self._cores(name) >= stats.gil * self._one_core / 2
            and stats.providers.get(name) in (None, "torch")  # the other runtimes let go of it
        ]
        if self._gil < _GIL_NOTICED or not suspects:
            return None
        return max(suspects, key=lambda n: (round(stats.stages[n].gil, 1), self._cores(n)))

    def _is_limited_by_the_gil(self, busiest: str) -> bool:
        """Not if the holder has time to spare, beside a saturated node that needs no GIL."""
        holder = self._holder
        if holder is None or self._cores(holder) < self._one_core / 2:
            return False
        needs_no_gil = self._cpu_share(busiest) < 0.5 or busiest in self._stats.providers
        is_saturated = self._busy(busiest) >= _BUSY and self._busy(holder) < 0.95 * self._busy(
            busiest
        )
        return not (needs_no_gil and is_saturated and self._cores(holder) < _GIL_EXHAUSTED)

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
            f"'{node}', which waits {facts['batch_wait_ms']:g} ms for batches"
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

    def _failures(self) -> Iterator[str]:
        stats = self._stats
        counts = Counter({name: stage.frames.failed for name, stage in stats.stages.items()})
        for node, count in (+counts).most_common(_FAILING_NODES_NAMED):
            reasons: Counter[str] = Counter()
            for (_, outcome, at, reason), frames in self._digest.losses.items():
                if (outcome, at) == ("failed", node):
                    reasons[reason] += frames
            why = "."  # their lines may have been deleted
            for reason, _ in reasons.most_common(1):
                why = f"{', for example' * (len(reasons) > 1)} with {shortened(reason, 200)}"
            yield f"{count} of {stats.frames.read} frames failed at '{node}'{why}"

    def notes(self, cause: str) -> Iterator[str]:
        stats = self._stats
        if stats.state == "running":
            yield "The run has no end: it is still going, or it was killed."
        if stats.error:
            yield f"The run failed: {stats.error}"
        yield from self._failures()
        if self._digest.event_counts["resumed", "info"]:
            yield (
                "The run was resumed. Its fps and busy figures may count time whose work was"
                " discarded and done again, and so be too low."
            )
        if self._holder and cause != "gil":
            yield f"Latency suffers from {self._about_the_gil()}"
        elif not self._holder and self._gil >= 2 * _GIL_NOTICED:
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
        if stats.frames.done < _FEW_FRAMES and not self._is_too_short:
            yield f"With only {stats.frames.done} frames done, starting up weighs on these figures."
