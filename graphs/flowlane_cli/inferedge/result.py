"""InferEdge's result JSON."""

import os
import platform
import re
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import flowlane
from flowlane_cli.files import write_file
from flowlane_cli.inferedge.documents import timestamp
from flowlane_cli.inferedge.forge import Handoff
from flowlane_cli.inferedge.job import Job
from flowlane_cli.samples import latency_of
from flowlane_cli.terminal import as_json_text, warn

if TYPE_CHECKING:
    from flowlane_nodes import TensorSpec, Timing

_LATEST = Path("results/latest.json")


def save(job: Job, timing: "Timing", out: Path | None) -> tuple[Path, dict[str, Any]]:
    result = describe(job, timing)
    result["extra"] |= {
        "json_export": "enabled",
        "output_mode": "explicit" if out else "auto",
        "latest_path": _LATEST.as_posix(),
    }
    path = out or _free_name(result)
    for target in (path, _LATEST):
        write_file(target, as_json_text(result))
    return path, result


def _free_name(result: dict[str, Any]) -> Path:
    """Return an unused path for a result, even for two of one second.

    `fp32` is a literal in these names.
    """
    shape = f"b{result['batch']}", f"h{result['height']}w{result['width']}"
    moment = re.sub("[-:]", "", result["timestamp"])
    backend = result["engine_backend"], result["device_name"]
    stem = _key(_stem(result["model_path"]), *backend, "fp32", *shape, moment)
    path, copies = _LATEST.with_name(f"{stem}.json"), 1
    while path.exists():
        copies += 1
        path = _LATEST.with_name(f"{stem}_{copies}.json")
    return path


def _key(*parts: str) -> str:
    return "__".join(re.sub(r"[^A-Za-z0-9_.-]", "_", part) or "unknown" for part in parts)


def _stem(path: str) -> str:
    return PureWindowsPath(path).stem  # which takes either kind of slash


def describe(job: Job, timing: "Timing") -> dict[str, Any]:
    assert timing.size is not None
    (width, height), handoff, path = timing.size, job.handoff, job.model_path
    (engine, device), latency = job.backend(timing), latency_of(timing.samples_ms)
    precision, fps = str(job.stated_precision), round(1000 / latency["mean"], 6)
    source = (handoff.source_path or handoff.model_name) if handoff else ""
    model_name = _stem(source or path)
    keys = {
        "compare_key": _key(model_name, f"b{timing.batch}", f"h{height}w{width}", precision),
        "backend_key": _key(engine, device),
    }
    manifest = {
        "manifest_path": str(handoff.path if handoff else ""),
        "manifest_applied": bool(handoff),
    }
    shape = {"batch": timing.batch, "height": height, "width": width}
    counts = {"warmup": job.warmup, "runs": job.runs}
    jetson, evidence = job.jetson.settings(), job.jetson.evidence()
    message = f"Flowlane ran it on the provider '{timing.provider}'."
    return {
        "schema_version": "inferedge-runtime-result-v1",
        **keys,
        "runtime_role": "runtime-result",
        **manifest,
        "model_name": Path(path).name,
        "model_path": path,
        "engine_name": engine,
        "engine_backend": engine,
        "device_name": device,
        "precision": precision,
        **shape,
        **counts,
        **{f"{name}_ms": latency[name] for name in ("mean", "p50", "p95", "p99")},
        "fps_value": fps,
        "fps": fps,
        "success": True,
        "status": "success",
        "timestamp": timestamp(),
        "model": {"path": path, "name": Path(path).name},
        "engine": {"name": engine, "backend": engine, "available": True, "status_message": message},
        "device": {"name": device},
        "run_config": {
            **shape,
            **counts,
            **jetson,
            "timeout_ms": None,
            **manifest,
            "intra_threads": timing.threads,
        },
        "latency_ms": {**latency, "samples": [round(ms, 6) for ms in timing.samples_ms]},
        "benchmark": {"success": True, "status": "success", "message": message},
        "system": {**_system(), "jetson": jetson},
        "jetson_evidence": evidence,
        "model_metadata": {
            "inputs": list(map(_tensor, timing.inputs)),
            "outputs": list(map(_tensor, timing.outputs)),
        },
        "extra": {
            "runtime": "flowlane",
            "runtime_version": flowlane.__version__,
            "provider": timing.provider,
            "measured_sha256": timing.model["sha256"],
            **_from_handoff(handoff, path, timing.model["sha256"]),
            "input_mode": "image" if job.image else "dummy",
            "input_path": str(job.image or ""),
            "input_preprocess": "flowlane_model_recipe" if job.image else "dummy_seeded_uniform",
            **jetson,
            "tegrastats_status": evidence["tegrastats_summary"]["status"],
            "agent_manifest_recorded": False,
            "compare_ready": True,
            **keys,
            "compare_model_source": "manifest_source_model" if source else "model_path",
            "compare_model_name": model_name,
        },
    }


def _from_handoff(handoff: Handoff | None, path: str, sha256: str) -> dict[str, Any]:
    if handoff is not None and handoff.sha256.lower() not in ("", sha256):
        warn(f"'{path}' does not have the SHA-256 that {handoff.path} states")
    names = {
        "manifest_precision": "precision",
        "manifest_format": "format",
        "manifest_preset_name": "preset_name",
        "manifest_build_id": "build_id",
        "source_model_path": "source_path",
        "source_model_sha256": "source_sha256",
    }
    return {
        "manifest_recorded": handoff is not None,
        **{key: getattr(handoff, field, "") for key, field in names.items()},
        "runtime_artifact_path": path,
        "runtime_artifact_sha256": (handoff.sha256 if handoff else "") or sha256,
    }


def _system() -> dict[str, Any]:
    return {
        "os": platform.system().lower(),
        "compiler": "",
        "cpp_standard": "",
        "python": platform.python_version(),
        "machine": platform.machine(),
        "cpu_count_logical": os.cpu_count(),
    }


def _tensor(spec: "TensorSpec") -> dict[str, Any]:
    shape = [-1 if size is None else size for size in spec.shape or ()]
    return {"name": spec.name, "element_type": spec.dtype.name, "shape": shape}
