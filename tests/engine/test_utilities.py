"""`atomic_write` and `percentiles`."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flowlane import atomic_write, percentiles

PERCENTS = [0, 0.1, 25, 50, 90, 99, 99.9, 100]


@pytest.mark.parametrize("name", ["a.onnx", "plain", "n" * 250 + ".json", "a." + "n" * 250])
def test_a_file_is_replaced_only_when_the_block_ends(tmp_path, name):
    (path := tmp_path / name).write_text("old")
    mode = path.stat().st_mode
    with atomic_write(str(path)) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), path.stat().st_mode) == ("new", mode)
    assert list(tmp_path.iterdir()) == [path]


def test_a_draft_is_hidden_beside_its_file_and_has_its_suffix(tmp_path):
    with atomic_write(tmp_path / "model.cpu.onnx") as draft:
        draft.touch()
    assert (draft.parent, draft.name[0], draft.suffix) == (tmp_path, ".", ".onnx")


@pytest.mark.parametrize("kind", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, kind):
    (path := tmp_path / "a.txt").write_text("old")
    with pytest.raises(kind, match="stopped"), atomic_write(path) as draft:  # noqa: PT012
        draft.write_text("half")
        raise kind("stopped")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_replacement_leaves_no_draft(tmp_path):
    (folder := tmp_path / "taken").mkdir()
    with pytest.raises(IsADirectoryError), atomic_write(folder) as draft:
        draft.write_text("new")
    assert list(tmp_path.iterdir()) == [folder]


def test_threads_that_write_one_path_do_not_mix(tmp_path):
    path, halfway = tmp_path / "a.txt", threading.Barrier(4)

    def write(letter):
        with atomic_write(path) as draft, draft.open("ab", buffering=0) as file:
            file.write(letter)
            halfway.wait(60)
            file.write(letter)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [b"a", b"b", b"c", b"d"]))
    assert path.read_text() in ("aa", "bb", "cc", "dd")
    assert list(tmp_path.iterdir()) == [path]


def test_of_two_processes_the_last_to_finish_wins(tmp_path):
    path = tmp_path / "a.txt"
    code = "import flowlane, sys\nwith flowlane.atomic_write(sys.argv[1]) as d: d.write_text('its')"
    with atomic_write(path) as draft:
        draft.write_text("ours")
        subprocess.run([sys.executable, "-c", code, path], check=True)
        assert path.read_text() == "its"
    assert path.read_text() == "ours"


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_percentiles_are_numpys(size):
    values = np.random.default_rng(size).normal(size=size)
    assert percentiles(values, PERCENTS) == pytest.approx(np.percentile(values, PERCENTS), 1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_counts_stand_for_repeated_values(seed):
    random = np.random.default_rng(seed)
    values, counts = [-9, *random.normal(size=20), 9], [0, *random.integers(0, 4, 20), 0]
    expected = np.percentile(np.repeat(values, counts), PERCENTS)
    assert percentiles(values, PERCENTS, counts) == pytest.approx(expected, 1e-12)


def test_counts_may_be_far_too_many_to_repeat():
    assert percentiles([20, 10], [25, 50, 75], counts=[10**12, 10**12]) == [10, 15, 20]


@pytest.mark.parametrize(
    ("values", "percents", "counts", "message"),
    [
        ([], [50], None, "no values"),
        ([1, 2], [50], [0, 0], "no values"),
        ([1, np.nan], [50], None, "finite"),
        ([[1, 2]], [50], None, "flat"),
        ([1], [101], None, "from 0 to 100"),
        ([1], [-1], None, "from 0 to 100"),
        ([1], 50, None, "a list"),
        ([1, 2], [50], [1], "one for each"),
        ([1, 2], [50], [2, -1], "0 or more"),
        ([1, 2], [50], [1, 0.5], "whole"),
    ],
)
def test_percentiles_refuse_what_has_none(values, percents, counts, message):
    with pytest.raises(ValueError, match=message):
        percentiles(values, percents, counts)
