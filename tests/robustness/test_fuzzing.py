"""Each parser gets damaged copies of good input. Only our own errors may come out.

FUZZ_ROUNDS=100 runs a hundred times as many cases.
"""

import json
import os
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import flowlane
import flowlane_graphs
from flowlane import ByteSize, Duration, FlowlaneError, Quantization, Tensor, Transform
from flowlane.config import ConfigError, Text, convert
from tests.support import clips, models
from tests.support.inline import answer, flowlane_command

SEEDS = range(int(os.environ.get("FUZZ_ROUNDS", 1)))
WORDS = [
    *[
        "null",
        "true",
        "0",
        "-1",
        "1e999",
        ".nan",
        "0.5",
        "[]",
        "{}",
        "[[]]",
        "[null]",
        "{a:1}",
        "''",
        "$model",
        "$nope",
        "$$",
        "${env:NOPE}",
    ],
    *[
        "~",
        "*a",
        "&a",
        "!!set",
        "<<",
        "?",
        "é",
        "\ufeff",
        "\x00",
        "../x",
        "a/b",
        "5ms",
        "100%",
        '"\\ud800"',
        '"x"',
        "[1,2,3]",
        "2001-01-01",
        ":",
    ],
    "9" * 30,
    "9" * 5000,
    "[" * 2000,
    "{a: {b: [1]}}",
]
VALUES = [None, True, 0, -1, 0.5, 1e308, 10**30, "", "x", "done", [], [None], [[]], {}, {"a": None}]

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def damaged_bytes(data, dice):
    data, at = bytearray(data), dice.randrange(len(data))
    patch = dice.choice([b"", dice.randbytes(1), dice.randbytes(4), data[at : at + 30] * 2])
    data[at : at + dice.choice([1, 1, 4, len(data)])] = patch
    return bytes(data)


def damaged_text(text, dice):
    """Mostly by swapping words, which gets further into a parser than noise does."""
    if dice.random() < 0.2:
        return damaged_bytes(text.encode(), dice)
    for _ in range(dice.randint(1, 2)):
        words = list(re.finditer(r"[\w$.%/-]+|\[[^\[\]\n]*\]|\{[^{}\n]*\}", text))
        if words:
            old, new = dice.choice(words), dice.choice([dice.choice(WORDS), dice.choice(words)[0]])
            text = text[: old.start()] + new + text[old.end() :]
    return text.encode()


def damaged_json(value, dice):
    if not (isinstance(value, dict | list) and value) or dice.random() < 0.1:
        return dice.choice(VALUES)
    value = value.copy()
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if dice.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_json(value[key], dice)
    return value


def survives(parse, cases, ours=FlowlaneError):
    outcomes = Counter()
    for case in cases:
        try:
            parse(case)
            outcomes["taken"] += 1
        except ours as error:
            outcomes["refused"] += bool(str(error))
        except Exception as error:
            error.add_note(f"the input was {case!r:.3000}")
            raise
    assert outcomes["taken"] > 0 < outcomes["refused"]


@pytest.fixture
def dice(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    models.one_box("model.onnx")
    return random.Random(seed)


def test_graphs(dice):
    def parse(content):
        Path("g.yaml").write_bytes(content)
        json.dumps(flowlane.load("g.yaml", model="model.onnx").to_dict(), default=repr)

    texts = [path.read_text() for path in (flowlane_graphs.DETECT, flowlane_graphs.COUNT)]
    texts += [(Path(__file__).parents[1] / "compatibility/v1/graph.yaml").read_text()]
    survives(parse, (damaged_text(dice.choice(texts), dice) for _ in range(150)))


def test_cards(dice):
    def parse(content):
        name = f"{dice.random()}.yaml"
        Path(name).write_bytes(content)
        flowlane.load("detect", model=name).run([np.zeros((9, 9, 3), "u1")]).wait()

    card = (Path(__file__).parents[1] / "compatibility/v1/card.yaml").read_text()
    survives(parse, (damaged_text(card, dice) for _ in range(150)))


@pytest.mark.parametrize(("kind", "good"), [(Duration, "12.5ms"), (ByteSize, "1.5 GiB")])
def test_durations_and_sizes(dice, kind, good):
    def parse(text):
        assert 0 <= convert(Text(text), kind) < float("inf")

    pieces = [*WORDS, *"0123456789.eE-+_ ", "s", "ms", "h", "kB", "inf", "nan", "٣", "²", good]
    cases = ("".join(dice.choices(pieces, k=dice.randint(0, 4))) for _ in range(3000))
    survives(parse, cases, ConfigError)


def test_tensor_blobs(dice):
    def parse(blob):
        try:
            repr(Tensor.deserialize(blob))
        except ValueError as error:  # which is the documented type; NumPy's own would not do
            assert re.search("tensor|bytes|type of number|shared memory", str(error))  # noqa: PT017
            raise FlowlaneError(error) from None

    def redescribed(blob):
        end = 18 + int.from_bytes(blob[6:10], "little")
        about = json.dumps(damaged_json(json.loads(blob[18:end]), dice)).encode()
        return blob[:6] + len(about).to_bytes(4, "little") + blob[10:18] + about + blob[end:]

    place, shared = Transform((8, 8), (4, 4), (0.5, 0.5), (0, 0)), Tensor.shared((2, 3), "u1")
    full = Tensor(
        np.ones((2, 3), "i1"), transform=place, axes="hw", quantization=Quantization(2, 1)
    )
    blobs = [
        full.serialize(),
        Tensor(np.ones((0, 3))).serialize(),
        shared.serialize(by_handle=True),
    ]
    cases = (
        dice.choice([redescribed, lambda blob: damaged_bytes(blob, dice)])(dice.choice(blobs))
        for _ in range(2000)
    )
    survives(parse, cases)


def test_tegrastats(dice):
    line = "RAM 2100/7620MB (lfb 2x4MB) CPU [9%@729] cpu@47.5C gpu@46C VDD_IN 4890mW/4890mW\n"
    log = b"".join(damaged_text(line, dice) + b"\n" for _ in range(2000))
    Path("tegrastats.log").write_bytes(log)
    flags = "--tegrastats", "tegrastats.log", "--format", "inferedge", "--runs", 1
    text = json.dumps(answer("bench", "model.onnx", *flags), allow_nan=False)
    assert '"status": "parsed"' in text


def test_run_folders(dice):
    def parse(case):
        shutil.rmtree("bad", ignore_errors=True)
        shutil.copytree("good", "bad")
        Path("bad", case[0]).write_bytes(case[1])
        commands = [("report", "bad", "--trace"), ("compare", "good", "bad")]
        commands += [("export", "bad", "--format", kind) for kind in ("csv", "coco", "mot")]
        codes = {flowlane_command(*line).exit_code for line in commands}
        assert codes <= {0, 1, 2}
        graph.run("clip.mp4", out="bad", resume=True).wait()
        if 2 in codes:
            raise FlowlaneError("a command refused it")

    def case():
        name = dice.choice(["evidence.jsonl", "results.jsonl", "summary.json"])
        content = Path("good", name).read_bytes()
        if dice.random() < 0.2:
            return name, damaged_bytes(content, dice)
        rows = [json.loads(row) for row in (content.splitlines() if "jsonl" in name else [content])]
        index = dice.choice([0, dice.randrange(len(rows))])
        rows[index] = damaged_json(rows[index], dice)
        return name, "".join(f"{json.dumps(row)}\n" for row in rows).encode()

    graph = flowlane.load("track", model="model.onnx")
    graph.run(clips.numbered("clip.mp4", 12), out="good").wait()
    survives(parse, (case() for _ in range(60)))
