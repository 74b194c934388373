"""The policy of a file, or of any other stream that can wait for the graph."""

import math
import threading
from collections.abc import Callable

from flowlane.concurrency.credits import Credits
from flowlane.reports.frames import FrameReport
from flowlane.stages.chunks import chunk_size
from flowlane.stages.packet import Job
from flowlane.stages.pipeline import Pipeline
from flowlane.streams.lossless import LosslessPolicy
from flowlane.streams.policy import Share
from flowlane.streams.results import StreamResults
from flowlane.streams.scheduler import Scheduler
from flowlane.streams.sourcing import SourceTimer
from flowlane.streams.stream import OpenStream

_REVIEW_EVERY = 16  # frames
# A model leaves the caches cold for whatever runs after it, so a few frames at once pay even there.
_LEAST_READ_AHEAD, _LONGEST_HELD = 3, 0.08


class FilePolicy(LosslessPolicy):
    """Each frame takes a credit, which comes back when the caller takes its result.

    While frames are cheap, the stream has credits for whole chunks of them. Where reading cannot
    block, it also reads a chunk before it hands any over, so that a lane is woken once for all.
    """

    def __init__(
        self,
        stream: OpenStream,
        pipeline: Pipeline,
        scheduler: Scheduler,
        results: StreamResults,
        timer: SourceTimer,
        on_drained: Callable[[], None],
    ) -> None:
        super().__init__(stream, scheduler, Share())
        self.credits = Credits(pipeline.in_flight)
        self._pipeline, self._results, self._timer = pipeline, results, timer
        self._now, self._on_drained = scheduler.clock.now, on_drained
        is_fusable = pipeline.source is not None and pipeline.source.step.info.fusable
        takes_chunks = any(segment.takes_chunks for segment in pipeline.segments)
        self._reads_ahead = is_fusable and takes_chunks and stream.source.is_on_disk
        self._held: list[Job] = []  # taken out under the scheduler's lock
        self._most_held, self._held_since = 1, 0.0
        self._is_light = False
        self._turn: threading.Lock | None = None

    def offer(self, job: Job, seconds: float) -> bool:
        """Send on a frame that took this long to read. Return False if the stream has ended."""
        stream, packet = self.stream, job.packet
        with self._scheduler.lock:
            if not stream.count_read():
                return False
            stream.launch(packet)
        if not self.credits.try_take():
            self.flush()
            self.credits.take()
        if is_scheduled := bool(self._scheduler.cameras):
            self.flush()
            self.wait_for_admission(packet)
        elif self._is_light and self._turn is None:
            self._turn = self._pipeline.turns.take()
        job.ready = now = self._now()
        packet.arrived = now - seconds  # a file's latency leaves out its wait to get in
        self._timer.record(job, packet.arrived, seconds)
        if not self._held:
            self._held_since = packet.arrived
        self._held.append(job)
        is_full = len(self._held) >= self._most_held
        if is_full or is_scheduled or now + seconds > self._held_since + _LONGEST_HELD:
            self.flush()
        if packet.position % _REVIEW_EVERY == _REVIEW_EVERY - 1:
            self._review()
        return True

    def flush(self) -> None:
        """Hand over the frames that were read ahead, and end the reader's turn if it has one."""
        self._send_held()
        if self._turn is not None:
            self._turn.release()
            self._turn = None

    def _send_held(self) -> None:
        with self._scheduler.lock:
            jobs = self._held[:]
            del self._held[: len(jobs)]
        for job in jobs:
            job.packet.chunk = len(jobs)
        if jobs:
            self.stream.send(jobs)

    def _review(self) -> None:
        """Fit the chunk, and the credits, to what frames have lately cost."""
        pipeline, reading = self._pipeline, self._timer.cost
        seconds = max(reading.seconds(), pipeline.seconds_per_frame())
        chunk = chunk_size(seconds)
        if self._reads_ahead and seconds:
            chunk = max(chunk, min(_LEAST_READ_AHEAD, int(_LONGEST_HELD / seconds)))
        # There is a chunk for the reader, and one for each lane that works beside it.
        lanes = max((len(s.chunks) for s in pipeline.segments if not s.is_light), default=1)
        if pipeline.has_fixed_credits:
            chunk = max(1, min(chunk, pipeline.in_flight // (lanes + 1)))
        else:
            chunks = math.ceil((lanes + 1) / max(1, self._scheduler.streams()))
            limit = max(pipeline.in_flight + chunk - 1, chunk * chunks + 1)
            self.credits.resize(limit, chunk)
            pipeline.note_demand(credits=limit)
        with self._scheduler.lock:
            self._most_held = chunk if self._reads_ahead and not self.stream.is_stopping else 1
        self._is_light = self._most_held > 1 and reading.is_light()

    def stop(self) -> None:
        super().stop()
        self.credits.close()
        self._most_held = 1
        self._send_held()  # since its reader may be stuck in a read

    def deliver(self, reports: list[FrameReport]) -> None:
        results = [report.result for report in reports if report.result is not None]
        self._results.put_all(results, self._release)
        if len(results) < len(reports):
            self._release(len(reports) - len(results))

    def _release(self, count: int = 1) -> None:
        self.credits.give_back(count)
        if not self.stream.is_reading:
            self._on_drained()
