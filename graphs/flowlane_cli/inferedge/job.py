"""One case to time: what was asked for, over what a hand-off says."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flowlane import FlowlaneError, GraphError, ModelError, ProviderError
from flowlane.config import ConfigError, find_plugin, options_of
from flowlane_cli.inferedge.forge import Handoff, locate
from flowlane_cli.inferedge.jetson import Jetson
from flowlane_cli.inferedge.options import Precision

if TYPE_CHECKING:
    from flowlane_nodes import Timing

_ORT = "onnxruntime"
_GPUS = ("cuda", "gpu", "jetson")
_BACKENDS = {
    "cpu": (_ORT, "cpu"),
    "cuda": (_ORT, "cuda"),
    "tensorrt": ("tensorrt", "cuda"),
    "ort-tensorrt": ("ort-tensorrt", "cuda"),
    "tensorrt-rtx": ("tensorrt-rtx", "cuda"),
}


def provider_for(engine: str, device: str) -> str:
    if engine.lower() not in (_ORT, "ort"):
        return engine.lower()
    if device.lower() not in ("cpu", *_GPUS):
        raise GraphError(f"ONNX Runtime has no device '{device}' here; use cpu, cuda or jetson")
    return "cpu" if device.lower() == "cpu" else "cuda"


class Job(NamedTuple):
    """One case for `bench` to time."""

    model: str | None
    warmup: int
    runs: int
    is_inferedge: bool
    provider: str | None = None
    device: str | None = None  # InferEdge's name for it
    options: Mapping[str, Any] = {}
    batch: int | None = None
    size: tuple[int, int] | None = None
    shapes: Mapping[str, list[int]] = {}
    image: Path | None = None
    threads: int | None = None
    precision: Precision | None = None
    handoff: Handoff | None = None
    jetson: Jetson = Jetson()

    @property
    def model_path(self) -> str:
        if self.model is None and self.handoff is not None:
            return locate(self.handoff.model_path, self.handoff.path)
        return self.model or ""

    @property
    def stated_precision(self) -> Precision | None:
        """The precision that the result will state. InferEdge's results always state one."""
        usual = Precision.fp32 if self.is_inferedge else None
        return self.precision or (self.handoff.precision if self.handoff else usual)

    @property
    def wanted_device(self) -> str:
        """The device that the request or hand-off names, unless the command line overrules it."""
        is_overruled = self.provider is not None or "target" in self.options
        named = self.handoff.device if self.handoff and not is_overruled else ""
        return (self.device or named).lower()

    def run(self) -> "Timing":
        try:
            timing = self._timed()
        except MemoryError:
            raise FlowlaneError(
                f"there is not enough memory to run {self.model_path} at this batch and size"
            ) from None
        if self.wanted_device in _GPUS and self.backend(timing)[1] == "cpu":
            raise ProviderError(
                f"'{timing.provider}' ran on the CPU, and not on '{self.wanted_device}'"
            )
        return timing

    def _timed(self) -> "Timing":
        from flowlane_nodes import time_model

        handoff, provider, batch, size = self.handoff, self.provider, self.batch, self.size
        if handoff is not None:
            provider = provider or provider_for(handoff.engine, handoff.device)
            batch = batch or handoff.batch
            if size is None and handoff.width and handoff.height:
                size = handoff.width, handoff.height
        if self.options and provider is None:
            raise GraphError("--with needs a --provider to give its options to")
        timing = time_model(
            self.model_path,
            providers=provider and [{"use": provider, "with": self._options_of(provider)}],
            batch=batch,
            size=size,
            shapes=self.shapes,
            image=self.image,
            warmup=self.warmup,
            runs=self.runs,
            threads=self.threads,
        )
        if self.is_inferedge and timing.size is None:
            raise ModelError(
                f"InferEdge's result needs a size, and {self.model_path} takes no image"
            )
        return timing

    def _options_of(self, provider: str) -> dict[str, Any]:
        """Return a provider's options, which hold it to the stated precision if it can choose."""
        options = dict(self.options)
        if provider == "openvino" and self.wanted_device:  # left to itself, it takes the CPU
            options["target"] = self.wanted_device
        with suppress(ConfigError):
            stated = self.stated_precision
            if stated in ("fp32", "fp16") and "fp16" in options_of(
                find_plugin("provider", provider)
            ):
                return {"fp16": stated == "fp16", **options}
        return options

    def backend(self, timing: "Timing") -> tuple[str, str]:
        """Return InferEdge's names for the engine and device that really ran."""
        other = timing.provider, str(timing.model.get("device", "unknown")).lower()
        engine, device = _BACKENDS.get(timing.provider, other)
        named = self.device or (self.handoff.device if self.handoff else "")
        return engine, named if device == "cuda" and named.lower() in _GPUS else device
