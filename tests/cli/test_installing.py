"""The package as users get it: in an environment of its own, away from the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]


def run(*line, **settings):
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_and_a_git_url_run_the_same_job(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "dist")
    )
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *step)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, flowlane = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/flowlane"

    results = []
    for requirement in (f"{wheel}[cpu]", f"flowlane[cpu] @ git+file://localhost{source}"):
        run(pip, "install", "--no-compile", requirement)
        summary = json.loads(run(flowlane, "run", "classify", "--json", cwd=tmp_path))
        assert summary["frames"]["done"] == 30
        assert "is valid" in run(flowlane, "check", "detect", cwd=tmp_path)
        results.append((tmp_path / summary["out"] / "results.jsonl").read_text())
        run(pip, "uninstall", "--yes", "flowlane")
    assert results[0] == results[1]
