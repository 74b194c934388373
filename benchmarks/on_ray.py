"""`detect` on a local Ray, with a worker for each core, against a local run of the same files."""

import os
import sys
import tempfile

import flowlane
from benchmarks.common import arguments, interleave, report
from tests.support.isolation import isolated

FILES = 4
answers: list[list[bytes]] = []


def frames_a_second(model: str, video: str, ray: flowlane.Ray | None) -> float:
    streams = [flowlane.Stream(video, name=str(number)) for number in range(FILES)]
    graph = flowlane.load("detect", model=model)
    with tempfile.TemporaryDirectory() as folder:
        summary = graph.run(*streams, out=folder, ray=ray).wait()
        with open(f"{folder}/results.jsonl", "rb") as results:
            answers.append(sorted(results))
    return summary.fps


if __name__ == "__main__":
    given = arguments(__doc__, detector=True)
    if not os.environ.get("ONLY_LOOPBACK"):
        line = isolated(sys.executable, "-m", "benchmarks.on_ray", *sys.argv[1:])
        os.execvpe(line[0], line, {**os.environ, "ONLY_LOOPBACK": "1"})
    spread_out = flowlane.Ray(workers=flowlane.thread_budget())
    contenders = {
        "local": lambda: frames_a_second(given.model, given.video, None),
        "Ray": lambda: frames_a_second(given.model, given.video, spread_out),
    }
    report(interleave(contenders, given.rounds), "fps", over="Ray", under="local")
    same = sum(lines == answers[0] for lines in answers)
    print(f"{same} of {len(answers)} runs wrote the same {len(answers[0])} results, byte for byte")
