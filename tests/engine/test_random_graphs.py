"""Seeded random graphs, against what evaluating them one frame at a time gives.

FLOWLANE_RANDOM_GRAPHS=4000 tries that many.
"""

import itertools
import os
import random
import time
from dataclasses import dataclass

import anyio
import pytest

import flowlane
from tests.support.runs import lines, our_threads

GRAPHS = int(os.environ.get("FLOWLANE_RANDOM_GRAPHS", "300"))
KINDS = ["plain", "plain", "async", "batched", "ordered", "vectorized"]


def seeds(first, share):
    return range(first, first + round(GRAPHS * share))


@dataclass
class Recipe:
    name: str
    inputs: list[str]
    kind: str
    salt: int
    skips: float
    fails: float
    takes_absent: bool
    is_fusable: bool

    def value(self, inputs):
        dice = random.Random(f"{self.salt} {inputs}")
        if dice.random() < self.fails:
            raise ValueError(self.name)
        return None if dice.random() < self.skips else dice.randrange(10**6)


def as_node(recipe, disorder):
    def work(inputs):
        if random.random() < 0.1:
            time.sleep(random.random() / 1000)
        return recipe.value(inputs)

    def or_error(inputs):
        try:
            return work(inputs)
        except ValueError as error:
            return error

    kind = int | None if recipe.takes_absent else int

    @flowlane.node(fusable=recipe.is_fusable)
    def plain(*inputs: kind):
        return work(inputs)

    async def awaited(*inputs: kind):
        await anyio.sleep(0)
        return recipe.value(inputs)

    @flowlane.node(batched=True, fusable=recipe.is_fusable)
    def batched(*columns: list[kind]):
        return [or_error(inputs) for inputs in zip(*columns, strict=True)]

    @flowlane.node(vectorized=True)
    def vectorized(*columns: list[kind]):
        return [work(inputs) for inputs in zip(*columns, strict=True)]

    @flowlane.node(per_stream=True, fusable=recipe.is_fusable)
    class Ordered:
        last = -1

        def __call__(self, *inputs: kind, ctx: flowlane.Context):
            if ctx.frame <= self.last:
                disorder.append((recipe.name, ctx.stream, ctx.frame))
            self.last = ctx.frame
            return work(inputs)

    nodes = plain, plain, awaited, batched, Ordered, vectorized
    return nodes[KINDS.index(recipe.kind)]


def in_bursts(items):
    for item in items:
        time.sleep(0.002 * (item % 4 == 0))
        yield item


class Case:
    def __init__(self, seed, on_error="continue", cameras=0.0):
        self.dice = dice = random.Random(seed)
        self.recipes, self.disorder = [], []
        self.graph = flowlane.Graph(in_flight=dice.choice([None, None, 1, 2, 5]))
        chained = dice.choice([0, 0.5, 0.9])
        for index in range(dice.randint(1, 8)):
            earlier = [recipe.name for recipe in self.recipes]
            any_inputs = dice.sample(earlier, dice.randint(0, min(3, index)))
            recipe = Recipe(
                f"n{index}",
                earlier[-1:] if dice.random() < chained else any_inputs,
                dice.choice(KINDS),
                dice.randrange(10**6),
                skips=dice.choice([0, 0, 0.3]),
                fails=dice.choice([0, 0, 0.1]),
                takes_absent=dice.random() < 0.3,
                is_fusable=dice.random() < 0.7,
            )
            batch = {"size": dice.randint(1, 8), "wait": dice.choice([0, "1ms"])}
            self.recipes.append(recipe)
            self.graph.add(
                recipe.name,
                as_node(recipe, self.disorder),
                *recipe.inputs,
                lanes=dice.choice([None, None, None, 1, 2, 3]),
                batch=batch if recipe.kind == "batched" else None,
                on_error=on_error,
            )
        self.graph.outputs = [recipe.name for recipe in self.recipes]
        lengths = [dice.randint(0, 40) for _ in range(dice.randint(1, 4))]
        self.items = {f"s{i}": range(i * 100, i * 100 + n) for i, n in enumerate(lengths)}
        self.cameras = {name for name in self.items if dice.random() < cameras}

    def run(self, out):
        streams = [
            flowlane.Stream(in_bursts(items), name=name, live=True, max_latency="2ms")
            if name in self.cameras
            else flowlane.Stream(items, name=name)
            for name, items in self.items.items()
        ]
        return self.graph.run(*streams, out=out)

    def expected(self, stream, frame):
        """The frame's outputs, or None if it fails."""
        known = {}
        for recipe in self.recipes:
            inputs = tuple(known[name] for name in recipe.inputs) or (self.items[stream][frame],)
            try:
                is_skipped = None in inputs and not recipe.takes_absent
                known[recipe.name] = None if is_skipped else recipe.value(inputs)
            except ValueError:
                return None
        return known

    def has_a_failing_frame(self):
        frames = ((name, n) for name, items in self.items.items() for n in range(len(items)))
        return any(self.expected(*frame) is None for frame in frames)

    def check(self, results, summary, out, *, is_whole):
        assert our_threads() == []
        assert self.disorder == []
        evidence = lines(out / "evidence.jsonl", "frame")
        for name, items in self.items.items():
            own = [line for line in evidence if line["stream"] == name]
            if name in self.cameras:  # a frame that never got in is on record at once
                own.sort(key=lambda line: line["frame"])
            assert [line["frame"] for line in own] == list(range(summary.streams[name].frames.read))
            is_lossless = is_whole and name not in self.cameras
            for line in own:
                outcome = "failed" if self.expected(name, line["frame"]) is None else "done"
                assert line["outcome"] in ([outcome] if is_lossless else [outcome, "dropped"])
            done = [line["frame"] for line in own if line["outcome"] == "done"]
            got = [(r.frame, r.outputs) for r in results if r.stream == name]
            if name in self.cameras:  # whose unread results are displaced
                assert len(got) == len(done) - summary.streams[name].displaced
                done = [frame for frame in done if frame in dict(got)]
            assert got == [(n, self.expected(name, n)) for n in done[: len(got)]]
            assert not is_whole or (len(own), len(got)) == (len(items), len(done))
        outcomes = [line["outcome"] for line in evidence]
        assert summary.to_dict()["frames"] == {
            "read": len(outcomes),
            **{outcome: outcomes.count(outcome) for outcome in ("done", "dropped", "failed")},
        }
        assert len(lines(out / "results.jsonl")) == outcomes.count("done")


@pytest.mark.parametrize("seed", seeds(0, 0.5))
def test_a_whole_run(seed, tmp_path):
    case = Case(seed, cameras=seed % 2 / 2)
    with case.run(tmp_path) as run:
        results = list(run)
    case.check(results, run.stats(), tmp_path, is_whole=True)


@pytest.mark.parametrize("seed", seeds(100_000, 0.2))
def test_a_run_that_is_left_or_closed(seed, tmp_path):
    case = Case(seed)
    results, enough = [], case.dice.randint(1, 30)
    with case.run(tmp_path) as run:
        for result in run:
            results.append(result)
            if len(results) == enough and seed % 2:
                break
            if len(results) == enough:
                run.close()
    case.check(results, run.stats(), tmp_path, is_whole=False)


@pytest.mark.parametrize("seed", seeds(200_000, 0.2))
def test_a_run_that_fails(seed, tmp_path):
    cases = (Case(f"{seed} {attempt}", on_error="fail") for attempt in itertools.count())
    case, results = next(case for case in cases if case.has_a_failing_frame()), []
    with pytest.raises(flowlane.NodeError) as caught, case.run(tmp_path) as run:
        results.extend(run)
    error = caught.value
    assert case.expected(error.stream, error.frame) is None
    assert error.__cause__.args == (error.node,)
    assert run.stats().state == "failed"
    case.check(results, run.stats(), tmp_path, is_whole=False)


@pytest.mark.anyio
@pytest.mark.parametrize("seed", seeds(300_000, 0.1))
async def test_a_run_that_is_cancelled(seed, tmp_path):
    case, results = Case(seed), []
    with anyio.CancelScope() as scope:
        async with case.run(tmp_path) as run:
            scope.deadline = anyio.current_time() + case.dice.random() / 100
            async for result in run:
                results.append(result)
    case.check(results, run.stats(), tmp_path, is_whole=False)
