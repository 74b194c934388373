"""Filtering a detector's output by score on the GPU, so that only candidates cross the bus."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flowlane import DeviceError, Tensor
from flowlane_nodes.gpu.lane import CudaLane
from flowlane_nodes.models.layouts.base import CELLS, DetectionLayout, Table
from flowlane_nodes.models.model import Model
from flowlane_nodes.runtime.session import Host, Inputs
from flowlane_nodes.runtime.sharing import Once, shared

_SOURCE = Path(__file__).with_name("candidate_filter.cu")
_USUAL_MOST = 256  # rows are fetched before their count is known; any more take a second trip


@dataclass(frozen=True)
class ScoreThreshold:
    """What `postprocess` asks of `infer`: it will drop this model's candidates below `score`."""

    model: str
    score: float


class _FallbackWarning(Once):
    """The warning that scores are filtered on the CPU after all."""


class CandidateFilter:
    """Runs a detector on a GPU lane, and downloads only the cells that reach a score."""

    @classmethod
    def for_model(
        cls, model: Model, lane: CudaLane, example: Inputs, least: float, host: Host
    ) -> "CandidateFilter | None":
        """Return a filter, or None if the model's layout or this machine allows none."""
        layout = model.known_layout
        table = layout.table if isinstance(layout, DetectionLayout) else None
        if table is None or model.outputs[0].dtype != np.float32:
            return None
        try:
            return cls(lane, table, example, least)
        except Exception as error:  # NVRTC is missing, say
            if shared(host, _FallbackWarning).is_first():
                host.event("device_fallback", "warning", work="score filtering", reason=str(error))
            return None

    def __init__(self, lane: CudaLane, table: Table, example: Inputs, least: float) -> None:
        self._lane, self._table = lane, table
        self._kernel = lane.device.kernel(_SOURCE.read_text(), "candidate_filter")
        self._self_test(example)
        self._least = np.float32(least)

    def _self_test(self, example: Inputs) -> None:
        """Check the kernel against NumPy, with a score that lets a few cells through."""
        (output,) = self._lane.run([example]).values()
        by_cell = output.numpy()[0] if self._table.cell_axis == 1 else output.numpy()[0].T
        best = by_cell[:, self._table.scores].max(axis=1)
        self._least = np.sort(best)[-min(len(best), 10)]
        (kept,) = self.run([example]) or [{}]
        if not np.array_equal(kept[CELLS].numpy(), np.flatnonzero(~(best < self._least))):
            raise DeviceError("the filtering kernel gave a wrong result")

    def run(self, frames: Sequence[Inputs]) -> list[dict[str, Tensor]] | None:
        """Return each frame's output with only its candidates, and their numbers as CELLS.

        Return None if the frames do not fit the lane's buffers.
        """
        lane, stream, axis = self._lane, self._lane.stream, self._table.cell_axis
        if not lane.fits(frames[0]):
            return None
        with lane.launched(frames) as outputs:
            ((name, output),) = outputs.items()
            cells, columns = output.shape[axis], output.shape[3 - axis]
            steps = (columns, 1) if axis == 1 else (1, cells)
            scores = self._table.scores.indices(columns)[:2]
            sizes = [np.int32(size) for size in (cells, columns, *steps, *scores)]
            kept = lane.transfers.empty((len(frames), 1 + cells * (columns + 1)), np.float32)
            first = 1 + min(cells, _USUAL_MOST) * (columns + 1)
            heads = [lane.transfers.pinned((first,), np.float32) for _ in frames]
            for row, head in enumerate(heads):
                source, target = np.uint64(output[row].address), np.uint64(kept[row].address)
                stream.clear(int(target), 4)
                stream.launch(self._kernel, cells, source, *sizes, self._least, target)
                stream.download(head.address, int(target), head.nbytes)
        return [self._unpack(name, head, kept[row], columns) for row, head in enumerate(heads)]

    def _unpack(self, name: str, head: Tensor, kept: Tensor, columns: int) -> dict[str, Tensor]:
        values = head.numpy()
        end = 1 + int(values[:1].view(np.int32)[0]) * (columns + 1)
        if end > len(values):
            values = kept[:end].to_host().numpy()
        rows = values[1:end].reshape(-1, columns + 1)
        rows = rows[np.argsort(rows[:, 0])]  # threads finish in any order
        table = rows[None, :, 1:] if self._table.cell_axis == 1 else rows[:, 1:].T[None]
        return {name: Tensor(table), CELLS: Tensor(rows[:, 0].astype(np.intp))}
