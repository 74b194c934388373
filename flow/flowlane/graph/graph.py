"""The graph: plain data, the same whether it came from YAML or from Python."""

import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from flowlane.cluster.settings import Ray
from flowlane.config.conversion import Duration, convert
from flowlane.config.text import plain, unknown
from flowlane.engine.folder import Folder
from flowlane.engine.run import Run
from flowlane.engine.supervisor import Supervisor
from flowlane.errors import ClusterError, GraphError
from flowlane.graph.disclosure import without_secrets
from flowlane.graph.embedding import embedded
from flowlane.graph.plan import MAX_NODES, Plan, make_plan
from flowlane.graph.sources import check_streams
from flowlane.graph.spec import NodeSpec, Place, fill
from flowlane.graph.step import check_node
from flowlane.graph.stream import Stream

FORMAT_VERSION = 1


class _Limits(Struct):
    in_flight: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    grace: Duration = 0.0
    max_requests: Annotated[int, Meta(ge=1, le=100_000)] = 1


class Graph:
    """Nodes, their wiring, and the params that they refer to as `$name`."""

    def __init__(
        self,
        *,
        params: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
        streams: Iterable[Stream] = (),
        in_flight: int | None = None,
        threads: int | None = None,
    ) -> None:
        self.outputs = outputs
        self.streams = list(streams)
        self.in_flight = in_flight
        self.threads = threads
        self._params = dict(params or {})
        self._nodes: dict[str, NodeSpec] = {}
        self._places: dict[str, Place] = {}  # of what is not a node, in a loaded file
        self._secret_params: set[str] = set()

    @property
    def params(self) -> Mapping[str, Any]:
        return {name: plain(value) for name, value in self._params.items()}

    def add(
        self,
        name: str,
        use: "str | Callable[..., Any] | Graph",
        *inputs: str,
        options: Mapping[str, Any] | None = None,
        lanes: int | str | None = None,
        batch: int | str | Mapping[str, Any] | None = None,
        each: bool | str | None = None,
        on_error: Literal["fail", "continue"] | None = None,
        enabled: bool | str | None = None,
    ) -> str:
        """Add a node and return its name. With no inputs it takes the stream's items."""
        if not (isinstance(name, str) and name and all(isinstance(i, str) for i in inputs)):
            raise GraphError("add() takes a name, then the node, then the names of its inputs")
        wiring = {"lanes": lanes, "batch": batch, "on_error": on_error, "enabled": enabled}
        given = _given(**wiring, each=each)
        spec = NodeSpec(name, "", inputs, dict(options or {}), given, Place(f"node '{name}'"))
        if isinstance(use, Graph):
            self._embed(spec, use)
        else:
            self._put(replace(spec, use=use))
        return name

    def configure(
        self,
        name: str,
        *,
        options: Mapping[str, Any] | None = None,
        lanes: int | str | None = None,
        batch: int | str | Mapping[str, Any] | None = None,
        on_error: Literal["fail", "continue"] | None = None,
        enabled: bool | str | None = None,
    ) -> None:
        """Change a node that is already there, such as one of a loaded or an embedded graph."""
        if name not in self._nodes:
            raise GraphError(unknown("node", name, self._nodes))
        spec = self._nodes[name]
        wiring = _given(lanes=lanes, batch=batch, on_error=on_error, enabled=enabled)
        self._nodes[name] = replace(
            spec, options={**spec.options, **(options or {})}, wiring={**spec.wiring, **wiring}
        )

    def _put(self, spec: NodeSpec) -> None:
        if spec.name in self._nodes:
            hint = "; give the embedded graph an input" if self._has_two_sources(spec) else ""
            problem = f"the graph already has a node named '{spec.name}'{hint}"
            raise GraphError(spec.place.message(problem))
        if len(self._nodes) >= MAX_NODES:
            raise GraphError(spec.place.message(f"more than the limit of {MAX_NODES} nodes"))
        if spec.use == "record":  # a run has one: the graph's own, or else the first embedded
            others = [other for other in self._nodes.values() if other.use == "record"]
            if others and spec.place.is_embedded:
                return
            for other in (other for other in others if other.place.is_embedded):
                del self._nodes[other.name]
        self._nodes[spec.name] = spec

    def _has_two_sources(self, spec: NodeSpec) -> bool:
        return any(s.place.is_embedded and not s.inputs for s in (spec, self._nodes[spec.name]))

    def _embed(self, entry: NodeSpec, inner: "Graph") -> None:
        with entry.place.blamed():
            specs = list(embedded(entry, inner._nodes, inner._params, inner._output_names()))
        for spec in specs:
            self._put(spec)

    def check(self) -> None:
        """Raise what `run` would for a wrong graph or model, without opening any node."""
        plan = self._plan()
        self._limits()
        for stream in (s if isinstance(s, Stream) else Stream(s) for s in self.streams):
            plan.options_for(stream, self._place(f"stream '{stream.name}'"))

    def run(
        self,
        *streams: Any,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        threads: int | None = None,
        keep_frames: bool = False,
        grace: float | str = 5.0,
        max_requests: int = 64,
        ray: Ray | None = None,
    ) -> Run:
        """A run over these streams, or else the graph's own, to enter with `with` or `async with`.

        out: the folder for results, evidence and summary. Nothing is written without it.
        resume: carry on the run in `out`, skipping the files that it finished.
        threads: the thread budget; by default the graph's, or else the cores at hand.
        keep_frames: give each result its `image`.
        grace: how long a stop waits for a busy node before it abandons that thread.
        max_requests: how many calls of `submit` may be unanswered at once.
        ray: share the streams out over Ray's actors. `threads` is then each one's.
        """
        if resume and out is None:
            raise GraphError("resume=True needs the earlier run's folder as out=")
        plan = self._plan() if out is None else _recorded(self._plan())
        limits = self._limits(threads=threads, grace=grace, max_requests=max_requests)
        supervisor = (Supervisor if ray is None else _driver(ray))(
            plan,
            self.to_dict(),
            check_streams(streams or self.streams, plan),
            folder=None if out is None else Folder(out, resume=resume),
            threads=limits.threads,
            in_flight=limits.in_flight,
            keep_frames=keep_frames,
            grace=limits.grace,
            max_requests=limits.max_requests,
        )
        return Run(supervisor)

    def to_dict(self) -> dict[str, Any]:
        """The graph as the evidence records it: as in YAML, less its streams and credentials."""
        data = {
            "version": FORMAT_VERSION,
            "params": self.params or None,
            "in_flight": plain(self.in_flight),
            "threads": plain(self.threads),
            "nodes": {name: spec.to_dict() for name, spec in self._nodes.items()},
            "outputs": self._output_names(),
        }
        return without_secrets(_given(**data), self._secret_params)

    def __repr__(self) -> str:
        return f"Graph({', '.join(self._nodes)})"

    def _output_names(self) -> list[str] | None:
        if self.outputs is None:
            return None
        return [self.outputs] if isinstance(self.outputs, str) else list(self.outputs)

    def _place(self, what: str) -> Place:
        return self._places.get(what, Place(what))

    def _plan(self) -> Plan:
        return make_plan(self._nodes, self._params, self._output_names(), self._place("outputs"))

    def _limits(self, **given: Any) -> _Limits:
        with self._place("").blamed():
            own = fill({"in_flight": self.in_flight, "threads": self.threads}, self._params, set())
            limits: _Limits = convert({**own, **_given(**given)}, _Limits)
        return limits


def _given(**settings: Any) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _driver(ray: Ray) -> Callable[..., Supervisor]:
    if not isinstance(ray, Ray):
        raise GraphError(f"ray= takes flowlane.Ray() or flowlane.Ray(address), not {ray!r}")
    if importlib.util.find_spec("ray") is None:
        raise ClusterError("it needs the `ray` extra: pip install ray")
    from flowlane.cluster.driver import Driver

    return partial(Driver, ray)


def _recorded(plan: Plan) -> Plan:
    """The plan with a `record` node last, where it learns how the other observers ended."""
    name = "record"
    while any(step and step.name == name for step in (plan.source, *plan.steps, *plan.observers)):
        name += "_"
    record = check_node(NodeSpec(name, "record", (), {}, {}, Place(f"node '{name}'")), {})
    assert record is not None
    own = [step for step in plan.observers if step.info.target is record.info.target]
    if len(own) > 1:
        raise GraphError(own[1].spec.place.message(f"'{own[0].name}' records the run already"))
    others = [step for step in plan.observers if step not in own]
    return replace(plan, observers=[*others, *(own or [record])])
