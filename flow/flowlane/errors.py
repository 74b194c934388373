"""The errors that Flowlane raises on purpose. Each message names the cause and the place."""

from collections.abc import Mapping

from flowlane.credentials import redact


class FlowlaneError(Exception):
    """Base of every error below."""


class GraphError(FlowlaneError):
    """A graph, a param or a stream's settings are wrong."""


class ModelError(FlowlaneError):
    """A model or its card cannot be read, or does not fit what it was given."""


class ProviderError(FlowlaneError):
    """None of the requested providers can run the model."""


class DeviceError(FlowlaneError):
    """There is no usable GPU, or it has failed or run out of memory."""


class ClusterError(FlowlaneError):
    """Ray cannot be reached, or its workers cannot run the graph."""


class OutputError(FlowlaneError):
    """The run's folder, or a file in it, cannot be written or read."""


class StreamError(FlowlaneError):
    """A source cannot be read. When a run raises it, `failures` maps streams to reasons."""

    def __init__(self, message: str, failures: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})


class BadInput(FlowlaneError):
    """What was submitted cannot be made into a frame."""


class TooLarge(BadInput):
    """An image has more pixels than the graph allows. It was not decoded."""


class Overloaded(FlowlaneError):
    """The run has all the requests that it may hold, and the caller would not wait."""


class NodeError(FlowlaneError):
    """A node raised; its exception is `__cause__`. `frame` is None outside a frame's work."""

    def __init__(
        self, reason: str, node: str, stream: str | None = None, frame: int | None = None
    ) -> None:
        super().__init__(reason, node, stream, frame)
        self.reason, self.node, self.stream, self.frame = reason, node, stream, frame

    def __str__(self) -> str:
        frame = "" if self.frame is None else f" on frame {self.frame}"
        stream = "" if self.stream is None else f" of stream '{self.stream}'"
        return f"node '{self.node}' failed{frame}{stream}: {self.reason}"


def printable(text: str) -> str:
    """Escape what UTF-8 cannot hold, such as the stray bytes of an old file name."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    """Return an exception as text. Ours explain themselves, and others need their type."""
    text = printable(redact(str(error)))
    if isinstance(error, FlowlaneError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
