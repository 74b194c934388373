"""The `record` node."""

import time
from contextlib import ExitStack
from typing import Self

import msgspec

import flowlane
from flowlane import Context, Event, FrameReport, OutputError, Summary
from flowlane_nodes.recording.encode import event_line, frame_line, result_line, typed_line
from flowlane_nodes.recording.files import LineFile, replace_file

_SUMMARY_EVERY = 1.0
_SUMMARY_SHARE = 0.01  # of the time at most, however many streams it has to list


@flowlane.node(observer=True, batched=True)
class Record:
    """Write results.jsonl, evidence.jsonl and summary.json, if the run has a folder."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._files = ExitStack()
        self._summary_due = 0.0

    def __enter__(self) -> Self:
        if self._ctx.out is not None:
            with ExitStack() as files:
                self._evidence = LineFile(self._ctx.path("evidence.jsonl"))
                files.callback(self._evidence.close)
                self._results = LineFile(self._ctx.path("results.jsonl"))
                files.callback(self._results.close)
                self._evidence.append([typed_line("run", self._ctx.provenance())])
                self._write_summary()
                self._files = files.pop_all()
        return self

    def __call__(self, reports: list[FrameReport | Event]) -> None:
        if self._ctx.out is None:
            return
        evidence, results, failure = [], [], None
        for report in reports:
            if isinstance(report, Event):
                evidence.append(event_line(report))
                continue
            evidence.append(frame_line(report))
            try:
                if report.result is not None:
                    results.append(result_line(report.result))
            except OutputError as error:  # the other frames are still written
                failure = failure or error
        self._results.append(results)  # first, so that evidence never tells of a missing result
        self._evidence.append(evidence)
        if time.monotonic() >= self._summary_due:
            self._write_summary()
        if failure is not None:
            raise failure

    def __exit__(self, *exception: object) -> None:
        if self._ctx.out is not None:
            with self._files:
                summary = self._write_summary()
                end = {
                    key: getattr(summary, key) for key in ("state", "error", "seconds", "frames")
                }
                self._evidence.append([typed_line("end", end)])

    def _write_summary(self) -> Summary:
        start = time.thread_time()
        summary = self._ctx.stats()
        content = msgspec.json.format(msgspec.json.encode(summary.to_dict())) + b"\n"
        replace_file(self._ctx.path("summary.json"), content)
        pause = max(_SUMMARY_EVERY, (time.thread_time() - start) / _SUMMARY_SHARE)
        self._summary_due = time.monotonic() + pause
        return summary
