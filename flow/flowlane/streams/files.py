"""The policy of a file, or of any other stream that can wait for the graph."""

import math
from collections.abc import Callable

from flowlane.concurrency.channel import Channel
from flowlane.concurrency.credits import Credits
from flowlane.reports.frames import FrameReport
from flowlane.stages.chunks import CHUNK_SECONDS, MovingAverage, chunk_size
from flowlane.stages.packet import Job
from flowlane.stages.pipeline import Pipeline
from flowlane.streams.lossless import LosslessPolicy
from flowlane.streams.policy import Share
from flowlane.streams.results import StreamResults
from flowlane.streams.scheduler import Scheduler
from flowlane.streams.sourcing import SourceTimer
from flowlane.streams.stream import OpenStream

_REVIEW_EVERY = 8  # frames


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
        self._reads_ahead = is_fusable and stream.source.is_on_disk
        self._held: Channel[Job] = Channel()
        self._most_held, self._held_since = 1, 0.0
        self._reading = MovingAverage()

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
        if takes_turns := bool(self._scheduler.cameras):
            self.flush()
            self.wait_for_turn(packet)
        job.ready = now = self._now()
        packet.arrived = now - seconds  # a file's latency leaves out its wait to get in
        self._timer.record(job, packet.arrived, seconds)
        if not self._held:
            self._held_since = packet.arrived
        self._held.put(job)
        is_full = len(self._held) >= self._most_held
        if is_full or takes_turns or now + seconds > self._held_since + CHUNK_SECONDS:
            self.flush()
        if packet.position % _REVIEW_EVERY == _REVIEW_EVERY - 1:
            self._review(seconds)
        return True

    def flush(self) -> None:
        """Hand over the frames that were read ahead."""
        if jobs := self._held.take_all():
            self.stream.send(jobs)

    def _review(self, seconds: float) -> None:
        """Fit the chunk, and the credits, to the work that frames have lately taken."""
        pipeline = self._pipeline
        self._reading.add(seconds)
        chunk = chunk_size(self._reading.value + pipeline.seconds_per_frame())
        with self._scheduler.lock:
            self._most_held = chunk if self._reads_ahead and not self.stream.stopped else 1
        if not pipeline.has_fixed_credits:
            # A chunk for each lane, one being read and one being taken; streams share those.
            lanes = max((len(segment.chunks) for segment in pipeline.segments), default=0)
            chunks = math.ceil((lanes + 2) / max(1, self._scheduler.streams()))
            limit = pipeline.in_flight + (chunk - 1) * chunks
            self.credits.resize(limit, chunk)
            pipeline.note_demand(credits=limit)

    def stop(self) -> None:
        super().stop()
        self.credits.close()
        self._most_held = 1
        self.flush()  # since its reader may be stuck in a read

    def deliver(self, reports: list[FrameReport]) -> None:
        results = [report.result for report in reports if report.result is not None]
        self._results.put_all(results, self._release)
        if len(results) < len(reports):
            self._release(len(reports) - len(results))

    def _release(self, count: int = 1) -> None:
        self.credits.give_back(count)
        if not self.stream.is_reading:
            self._on_drained()
