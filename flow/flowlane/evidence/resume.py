"""Carrying on an earlier run in its own folder."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from flowlane.errors import OutputError
from flowlane.evidence.files import all_lines, whole_lines
from flowlane.evidence.format import ANY_LINE, EVIDENCE, FORMAT_VERSION, RESULTS, FrameLine, parts
from flowlane.evidence.ledger import Ledger
from flowlane.files import atomic_write
from flowlane.graph.sources import Source

_MODEL_FACTS = ("sha256", "weights_sha256", "card_sha256")


class EarlierRun:
    """What a folder holds. Nothing in it is changed before `take_over`."""

    def __init__(self, folder: Path, shown: str, sources: Sequence[Source]) -> None:
        self._folder, self._shown = folder, shown
        self._header: dict[str, Any] | None = None
        self._ends: dict[str, dict[str, Any]] = {}
        self._frames: Counter[str] = Counter()
        self._unwritten: Counter[str] = Counter()  # done frames less their results
        self.last_ms = 0.0
        with self._refusing():
            for source in sources:
                is_repeatable = source.error or source.fingerprint()
                if not is_repeatable or source.stream.live or source.stream.realtime:
                    raise ValueError(f"the stream '{source.name}' is not a file")
                if source.stream.loop:
                    raise ValueError(f"the stream '{source.name}' loops, and has no end")
            self._scan()
            names, earlier = {s.name for s in sources}, self._frames.keys() | self._ends.keys()
            if earlier and not earlier & names:
                raise ValueError(
                    f"it read other sources, such as '{min(earlier)}'; give the paths as before"
                )
        self.finished = {source.name for source in sources if self._is_finished(source)}
        missing = {source.name for source in sources if source.error}  # their lines all stay
        self._redone = (names & earlier) - self.finished - missing

    def _scan(self) -> None:
        for line in self._lines(EVIDENCE):
            if line["type"] == "run" and self._header is None:
                self._header = line
                if line["version"] != FORMAT_VERSION:
                    raise ValueError(f"its files are of version {line['version']}")
                if line.get("part", 1) != 1:
                    raise ValueError("its oldest files were deleted")
            elif line["type"] == "frame":
                self._frames[line["stream"]] += 1
                self._unwritten[line["stream"]] += line["outcome"] == "done"
                self.last_ms = max(self.last_ms, line["arrived_ms"] + line["latency_ms"])
            elif line["type"] == "event":
                self.last_ms = max(self.last_ms, line["at_ms"])
                if line["event"] == "stream_end":
                    self._ends[line["stream"]] = line
        if 1 < min(parts(self._folder / RESULTS), default=1) < math.inf:
            raise ValueError("its oldest files were deleted")
        for line in self._lines(RESULTS):
            self._unwritten[line["stream"]] -= 1
            self._frames[line["stream"]] += 0
            if "utc" in line:
                raise ValueError(f"the stream '{line['stream']}' was live, and cannot be redone")
        if self._header is None and self._frames:
            raise ValueError("its evidence is missing")

    def _is_finished(self, source: Source) -> bool:
        """Tell by the lines that are really there, and not by its last event alone."""
        end = self._ends.get(source.name, {})
        then = end.get("fingerprint"), end.get("params")
        return (
            end.get("state") == "finished"
            and (end["frames"], 0) == (self._frames[source.name], self._unwritten[source.name])
            and (source.error is not None or then == (source.fingerprint(), source.params_digest()))
        )

    def check_same(self, provenance: Mapping[str, Any]) -> None:
        if self._header is None:  # it was killed before it began
            return
        with self._refusing():
            now = msgspec.json.decode(msgspec.json.encode(provenance))
            if changed := _difference(self._header["graph"], now["graph"], "graph"):
                raise ValueError(f"the graph has changed: {changed}")
            for node, facts in self._header["models"].items():
                if not is_same_model(facts, now["models"][node]):
                    raise ValueError(f"the model of node '{node}' has changed")

    def take_over(self, ledger: Ledger) -> None:
        """Remove the lines of the streams to be redone, and count the rest."""
        with self._refusing():
            for name in (EVIDENCE, RESULTS):
                for path in parts(self._folder / name).values():
                    self._prune(path)
            for line in self._lines(EVIDENCE):
                if line["type"] == "frame":
                    ledger.restore(msgspec.convert(line, FrameLine))
        for name in self._ends.keys() - self._redone:
            ledger.restore_end(name, self._ends[name])

    def _prune(self, path: Path) -> None:
        """Rewrite a file without those lines. It is harmless to repeat, should we be killed."""
        with atomic_write(path) as draft, draft.open("wb") as file, path.open("rb") as old:
            for text, line in whole_lines(old, ANY_LINE):
                if line.get("type") != "end" and line.get("stream") not in self._redone:
                    file.write(text)
            file.flush()
            os.fsync(file.fileno())

    def _lines(self, name: str) -> Iterator[dict[str, Any]]:
        return (line for _, line in all_lines(self._folder / name, ANY_LINE))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError) as error:
            reason = error.strerror if isinstance(error, OSError) else str(error)
            if isinstance(error, KeyError | TypeError):
                reason = f"its files are not as Flowlane writes them ({error!r})"
            raise OutputError(f"cannot resume '{self._shown}': {reason}") from None


def is_same_model(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Tell whether two models are the same, by what the evidence says of each."""
    return all(first.get(key) == second.get(key) for key in _MODEL_FACTS)


def _difference(old: Any, new: Any, path: str) -> str | None:
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        inner = (_difference(old.get(key), new.get(key), f"{path}.{key}") for key in {**old, **new})
        return next(filter(None, inner), None)
    return f"{path.removeprefix('graph.')} was {old!r}, and is now {new!r}"
