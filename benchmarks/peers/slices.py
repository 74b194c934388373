"""Contenders that take short turns at the machine, so that its changes of pace hit all alike."""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from benchmarks.peers.contenders import Job
from flowlane import thread_budget

SLICES, SLICE_SECONDS = 12, 0.4


class Contender:
    """A contender's processes, warmed up and paused. The ceiling has one for every core."""

    def __init__(self, name: str, job: Job, skipped: int, stack: ExitStack) -> None:
        count = thread_budget() if name == "ceiling" else 1
        job = job._replace(folder=stack.enter_context(tempfile.TemporaryDirectory()))
        line = [sys.executable, "-m", "benchmarks.peers.turn", name, json.dumps(job), str(skipped)]
        self._name, self._started, self._slices, self._processes = name, time.time(), [], []
        for _ in range(count):
            process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in self._processes:
            assert b"ready\n" in process.stdout, f"{name} failed"
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def run_a_slice(self) -> None:
        start = time.time()
        self._signal(signal.SIGCONT)
        time.sleep(SLICE_SECONDS)
        self._signal(signal.SIGSTOP)
        self._slices.append((start, time.time()))

    def finish(self) -> dict:
        """Return its frame rate, its first boxes, and the time and memory to its first result."""
        self._signal(signal.SIGCONT)
        printed = [process.communicate()[0] for process in self._processes]
        assert not any(process.returncode for process in self._processes), f"{self._name} failed"
        parts = [json.loads(output.splitlines()[-1]) for output in printed]
        facts = parts[0] | {"seconds": parts[0]["moments"][0] - self._started}
        if self._slices:
            start, end = self._slices[0][0], self._slices[-1][1]
            count = sum(start <= moment <= end for part in parts for moment in part["moments"])
            facts["fps"] = count / sum(stop - start for start, stop in self._slices)
        return facts


def race(entries: dict, skipped: int, slices: int = SLICES) -> dict:
    """Run each (name, job) for as many slices, in a shuffled order, and return its facts."""
    with ExitStack() as stack:
        contenders = {key: Contender(*entry, skipped, stack) for key, entry in entries.items()}
        for _ in range(slices):
            for contender in random.sample(list(contenders.values()), len(contenders)):
                contender.run_a_slice()
        return {key: contender.finish() for key, contender in contenders.items()}
