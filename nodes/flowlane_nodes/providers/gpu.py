"""What the providers that run on a GPU lane have in common."""

from flowlane import DeviceError
from flowlane.device import CudaDevice
from flowlane_nodes.gpu.lane import CudaLane, MakeRunner, Workload, open_lane
from flowlane_nodes.gpu.options import Index
from flowlane_nodes.models.model import Model
from flowlane_nodes.providers.base import Provider
from flowlane_nodes.runtime.libraries import NotReady, library
from flowlane_nodes.runtime.session import Host, Inputs


class GpuProvider(Provider):
    """The base of the providers whose sessions are GPU lanes."""

    def __init__(self, *, device: Index = 0, graphs: bool = True) -> None:
        self._index, self._graphs = device, graphs

    def is_on_cpu(self) -> bool:
        return False

    def lanes(self, threads: int) -> int:
        return 2  # one copies while the other computes

    def gpu(self) -> CudaDevice:
        library("cupy", "pip install cupy-cuda13x")
        try:
            return CudaDevice(self._index)
        except DeviceError as error:
            remedy = "check with nvidia-smi that there is a GPU, with a driver for CUDA 13"
            raise NotReady(str(error), "device present", remedy) from None

    def lane(
        self,
        device: CudaDevice,
        runner: MakeRunner,
        model: Model,
        example: Inputs,
        batch: int,
        host: Host,
    ) -> CudaLane:
        work = Workload(example, batch, model.batch, is_static=not model.is_data_dependent)
        return open_lane(device, runner, work, host, graphs=self._graphs)
