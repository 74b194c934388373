"""The policy of a camera, or of any other live stream, which cannot wait for the graph."""

from datetime import UTC, datetime, timedelta

from flowlane.concurrency.credits import Credits
from flowlane.reports.frames import FrameReport
from flowlane.stages.packet import UNTIMED_RATE, Job, Packet
from flowlane.streams.policy import Policy, Share
from flowlane.streams.results import StreamResults
from flowlane.streams.scheduler import Scheduler
from flowlane.streams.sourcing import Read, SourceTimer
from flowlane.streams.stream import OpenStream


class CameraPolicy(Policy):
    """One frame waits in a mailbox, where a newer one replaces it. So do unread results."""

    stream: OpenStream

    def __init__(
        self,
        stream: OpenStream,
        in_flight: int,
        scheduler: Scheduler,
        results: StreamResults,
        timer: SourceTimer,
    ) -> None:
        self.stream, self.share = stream, Share()
        self._in_flight, self._credits = in_flight, Credits(in_flight)
        self._scheduler, self._results, self._timer = scheduler, results, timer
        self._now = scheduler.clock.now
        self._mailbox: Job | None = None
        self._zero: float | None = None  # when the stream's time was 0

    def offer(self, job: Job, read: Read, first_frame: int, first_time: float) -> None:
        """Time a frame that was just read, wait until it is due, and post it."""
        stream, packet, now = self.stream, job.packet, job.packet.arrived
        if stream.is_paced and packet.time is None:
            packet.time = round((packet.frame - first_frame) / UNTIMED_RATE, 6) + first_time
        if self._zero is None:
            self._zero = now - (first_time if packet.time is None else packet.time)
        if packet.time is None:
            packet.time = round(now - self._zero, 6)
        stream.status.last_time = packet.time
        self._timer.record(job, read)
        if stream.is_paced:  # it arrives when it is due, so a reader that stalls cannot hide it
            packet.arrived = self._zero + packet.time
            stream.sleep_until(packet.arrived)
            stream.status.last_frame_at = self._now()
        packet.utc = datetime.now(UTC) - timedelta(seconds=self._now() - packet.arrived)
        if (max_latency := stream.source.stream.max_latency) is not None:
            packet.deadline = packet.arrived + float(max_latency)
        with self._scheduler.lock:
            if not stream.is_stopping and stream.count_read():
                self._drop_waiting("superseded")
                self._mailbox = job
                self._scheduler.cameras.add(self)
                self._scheduler.ask(self)

    def admit(self, now: float) -> bool:
        if self._mailbox is not None:
            if not self._credits.try_take():
                return False
            job, self._mailbox = self._mailbox, None
            job.ready = now
            self.stream.launch(job.packet)
            self.stream.send([job])
        return True

    def inside(self) -> list[Packet]:
        return self.stream.inside()

    def drop_stale(self, before: float) -> None:
        job = self._mailbox
        if (
            job
            and not self.stream.is_reading
            and self.share.admitted_at < job.packet.arrived < before
        ):
            self._drop_waiting("stale")

    def stop(self) -> None:
        self._drop_waiting("stopped")

    def _drop_waiting(self, reason: str) -> None:
        if self._mailbox is not None:
            job, self._mailbox = self._mailbox, None
            self.stream.reject(job.packet, reason)

    def deliver(self, reports: list[FrameReport]) -> None:
        for report in reports:
            if report.result is not None:
                self._results.put_latest(report.result, self._in_flight)
        self._credits.give_back(len(reports))
        self._scheduler.wake()
