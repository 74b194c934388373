"""The `record` node."""

import time
from contextlib import ExitStack, suppress
from typing import Annotated, Self

import msgspec
from msgspec import Meta

import flowlane
from flowlane import ByteSize, Context, Event, FrameReport, GraphError, OutputError, Summary
from flowlane_nodes.recording.encode import event_line, frame_line, typed_line
from flowlane_nodes.recording.files import RotatingFile, replace_file

_SUMMARY_EVERY = 1.0
_SUMMARY_SHARE = 0.01  # of the time at most, however many streams it has to list
_SMALLEST_FILE = 10_000  # since each file of evidence repeats the header
_NEWS = ("reconnecting", "reconnected")  # no frame may follow to have the summary written


def _check(max_file_size: int | None = None, keep_files: int | None = None) -> None:
    if max_file_size is not None and max_file_size < _SMALLEST_FILE:
        raise GraphError("option 'max_file_size': the least size is 10kB; write it like 100MB")
    if keep_files is not None and max_file_size is None:
        raise GraphError("option 'keep_files' needs 'max_file_size', the size of each file")


@flowlane.node(observer=True, batched=True, check=_check)
class Record:
    """Write results.jsonl, evidence.jsonl and summary.json, if the run has a folder."""

    def __init__(
        self,
        ctx: Context,
        *,
        max_file_size: ByteSize | None = None,
        keep_files: Annotated[int, Meta(ge=1)] | None = None,
    ) -> None:
        self._ctx, self._limits = ctx, (max_file_size, keep_files)
        self._files = ExitStack()
        self._summary_due = 0.0
        self._is_broken = False

    def __enter__(self) -> Self:
        ctx = self._ctx
        if ctx.out is not None:
            header = ctx.provenance()
            with ExitStack() as files:
                self._evidence = RotatingFile(
                    ctx.path("evidence.jsonl"),
                    *self._limits,
                    lambda part: typed_line("run", {**header, "part": part}),
                )
                files.callback(self._evidence.close)
                self._results = RotatingFile(ctx.path("results.jsonl"), *self._limits)
                files.callback(self._results.close)
                self._write_summary()
                self._files = files.pop_all()
        return self

    def __call__(self, reports: list[FrameReport | Event]) -> None:
        if self._ctx.out is None or self._is_broken:
            return
        evidence, results, failure = [], [], None
        for report in reports:
            if isinstance(report, Event):
                evidence.append(event_line(report))
                if report.name in _NEWS:
                    self._summary_due = 0.0
                continue
            evidence.append(frame_line(report))
            try:
                if report.result is not None:
                    results.append(report.result.to_line())
            except OutputError as error:  # the other frames are still written
                failure = failure or error
        self._is_broken = True  # lines after a failed write would leave a gap that nothing marks
        self._results.append(results)  # first, so that evidence never tells of a missing result
        self._evidence.append(evidence)
        self._is_broken = False
        if time.monotonic() >= self._summary_due:
            self._write_summary()
        if failure is not None:
            raise failure

    def __exit__(self, *exception: object) -> None:
        if self._ctx.out is None:
            return
        with self._files:
            if self._is_broken:
                with suppress(OutputError):
                    self._write_summary()
                return
            summary = self._write_summary()
            end = {key: getattr(summary, key) for key in ("state", "error", "seconds", "frames")}
            self._evidence.append([typed_line("end", end)])

    def _write_summary(self) -> Summary:
        start = time.thread_time()
        summary = self._ctx.stats()
        content = msgspec.json.format(msgspec.json.encode(summary.to_dict())) + b"\n"
        replace_file(self._ctx.path("summary.json"), content)
        pause = max(_SUMMARY_EVERY, (time.thread_time() - start) / _SUMMARY_SHARE)
        self._summary_due = time.monotonic() + pause
        return summary
