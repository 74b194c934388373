"""What the engine offers a node."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike

from flowlane.engine.cores import CORES
from flowlane.engine.packet import UNTIMED_RATE
from flowlane.errors import OutputError
from flowlane.evidence.summary import Summary
from flowlane.memory.pool import Memory
from flowlane.memory.tensor import Tensor

if TYPE_CHECKING:
    from flowlane.engine.feed import Feed
    from flowlane.engine.packet import Packet
    from flowlane.engine.stage import Stage
    from flowlane.graph.stream import Stream


class Context:
    """Supplied to any parameter annotated with it, in a call or in `__init__`."""

    __slots__ = ("_feed", "_packet", "_stage")

    def __init__(
        self, stage: "Stage", feed: "Feed | None" = None, packet: "Packet | None" = None
    ) -> None:
        self._stage, self._feed, self._packet = stage, feed, packet

    @property
    def node(self) -> str:
        return self._stage.name

    @property
    def stream(self) -> str:
        return self._own_feed().name

    @property
    def source(self) -> Any:
        """The stream's location, with any credentials in it, or its iterable."""
        return self._own_feed().source.target

    @property
    def settings(self) -> "Stream":
        """The stream as it was given, for what its user said of `live` and the like."""
        return self._own_feed().source.stream

    @property
    def live(self) -> bool:
        return self._own_feed().is_live

    @property
    def is_request(self) -> bool:
        """Whether the frame came by `submit`, which makes it a stream of its own."""
        return self._own_feed().is_request

    @property
    def stopping(self) -> bool:
        """For a source that may go long without yielding: True once it should return."""
        return bool(self._own_feed().link.stopped)

    @property
    def frame(self) -> int:
        return self._own_packet().frame

    @property
    def time(self) -> float | None:
        """Seconds since the stream's first frame, or None if its items have no times."""
        return self._own_packet().time

    @property
    def seconds(self) -> float:
        """As `time`, but items without times count as 30 a second."""
        packet = self._own_packet()
        return packet.frame / UNTIMED_RATE if packet.time is None else packet.time

    @property
    def size(self) -> tuple[int, int] | None:
        """The frame's width and height, or None if the stream's items are not pictures."""
        return self._own_packet().size

    @property
    def threads(self) -> int:
        """This lane's share of the thread budget, for libraries that start threads."""
        return self._stage.threads()

    @property
    def batch_size(self) -> int:
        """The most frames that one call can get."""
        return self._stage.step.batch.size

    @property
    def shared(self) -> dict[str, Any]:
        """One dict for all of this node's lanes. The first lane opens before the others."""
        return self._stage.shared

    @property
    def out(self) -> Path | None:
        """The run's folder, if it has one."""
        folder = self._stage.state.folder
        return None if folder is None else folder.path

    @property
    def resumed(self) -> bool:
        """Whether the folder holds an earlier run, whose unfinished streams this one redoes."""
        folder = self._stage.state.folder
        return folder is not None and folder.is_resumed

    def path(self, name: str) -> Path:
        """A file in the run's folder. With several streams, each gets a name of its own."""
        folder = self._stage.state.folder
        if folder is None:
            raise OutputError(f"there is no folder to write '{name}' in; pass out= to run()")
        return folder.file(name, self._feed.file_tag if self._feed else None)

    def empty(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        memory: Memory | None = None,
        *,
        cpu_access: bool | None = None,
    ) -> Tensor:
        """An uninitialised pooled tensor, by default in the memory that the consumer prefers.

        `cpu_access` declares whether the CPU is to touch it; by default, unless it is on a GPU.
        """
        return self._stage.pool(memory).empty(shape, dtype, cpu_access=cpu_access)

    def event(
        self,
        name: str,
        /,
        level: Literal["debug", "info", "warning", "error"] = "info",
        **fields: Any,
    ) -> None:
        """Log something that happened, and put it in the evidence."""
        stream = self._feed.name if self._feed else None
        frame = self._packet.frame if self._packet else None
        self._stage.state.ledger.event(name, level, fields, self.node, stream, frame)

    def cores(self) -> AbstractContextManager[None]:
        """Hold this lane's `threads` around heavy work, so that other runs take turns with it."""
        if self._stage.step.info.is_async:
            raise RuntimeError("ctx.cores() would block the event loop; use it in a plain function")
        return CORES.holding(self._stage.state, self.threads)

    def prefer_lanes(self, lanes: int) -> None:
        """While opening: run on this many lanes, unless the graph sets `lanes`."""
        self._stage.prefer_lanes(lanes)

    def prefer_memory(self, memory: Memory | None) -> None:
        """While opening: have the nodes that feed this one draw `empty` from `memory`."""
        self._stage.preferred_memory = memory

    def ask(self, **wishes: Any) -> None:
        """While opening: say what would suit this node, to those that feed it."""
        self._stage.wishes.update(wishes)

    def asked(self, name: str) -> Any:
        """While opening: what all consumers asked for, unless they differ or it is an output."""
        wishes = [stage.wishes.get(name) for stage, _ in self._stage.outlet.consumers]
        is_output = self.node in self._stage.state.plan.outputs
        return (
            wishes[0]
            if wishes and not is_output and wishes.count(wishes[0]) == len(wishes)
            else None
        )

    def report_model(self, *, provider: str, **facts: Any) -> None:
        """While opening: say which model this node runs and on what, for the evidence."""
        self._stage.state.ledger.models[self.node] = {"provider": provider, **facts}

    def prefer_live(self) -> bool:
        """In a source, before its first item: this is a camera. False if the stream denies it."""
        feed = self._own_feed()
        if feed.source.stream.live is not False and not feed.read:
            feed.is_paced = False
            feed.go_live()
        return feed.is_live

    def retry(self, reason: str) -> bool:
        """In a source: record a lost connection, and back off. False if the stream is stopping."""
        return self._own_feed().link.retry(reason, self._stage.state.status.nudge)

    def expect_frames(self, count: int) -> None:
        """In a source: say about how many frames this stream has, for progress."""
        self._own_feed().account.expected_frames = None if self.settings.loop else count

    def stats(self) -> Summary:
        """The run's summary so far. It is final by the time an observer is left."""
        return self._stage.state.summary()

    def provenance(self) -> dict[str, Any]:
        """The start time, graph, models, machine and library versions: the evidence's header."""
        return self._stage.state.provenance()

    def _own_feed(self) -> "Feed":
        if self._feed is None:
            raise AttributeError("this Context is for no single stream; see list[Context]")
        return self._feed

    def _own_packet(self) -> "Packet":
        if self._packet is None:
            raise AttributeError("this Context is for no single frame; see list[Context]")
        return self._packet
