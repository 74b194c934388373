"""The `record` node."""

import time
from typing import Annotated, Self

from msgspec import Meta

import flowlane
from flowlane import ByteSize, Context, Event, FrameReport, GraphError, RunWriter

_SUMMARY_EVERY = 1.0
_SUMMARY_SHARE = 0.01  # of the time at most, however many streams it has to list
_SMALLEST_FILE = 10_000  # since each file of evidence repeats the header
_URGENT = ("reconnecting", "reconnected")  # no frame may follow to have the summary written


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
        self._ctx = ctx
        self._limits = {"max_file_size": max_file_size, "keep_files": keep_files}
        self._writer: RunWriter | None = None
        self._summary_due = 0.0

    def __enter__(self) -> Self:
        if self._ctx.out is not None:
            self._writer = RunWriter(self._ctx.out, self._ctx.provenance(), **self._limits)
            try:
                self._write_summary(self._writer)
            except BaseException:
                self._writer.close()
                raise
        return self

    def __call__(self, reports: list[FrameReport | Event]) -> None:
        if self._writer is None:
            return
        self._writer.write(reports)
        is_urgent = any(isinstance(each, Event) and each.name in _URGENT for each in reports)
        if is_urgent or time.monotonic() >= self._summary_due:
            self._write_summary(self._writer)

    def __exit__(self, *exception: object) -> None:
        if self._writer is not None:
            self._writer.close(self._ctx.stats())

    def _write_summary(self, writer: RunWriter) -> None:
        start = time.thread_time()
        writer.write_summary(self._ctx.stats())
        pause = max(_SUMMARY_EVERY, (time.thread_time() - start) / _SUMMARY_SHARE)
        self._summary_due = time.monotonic() + pause
