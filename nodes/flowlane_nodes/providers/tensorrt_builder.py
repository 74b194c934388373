"""Building a TensorRT engine from an ONNX model."""

from collections.abc import Mapping, Sequence

from flowlane import ProviderError
from flowlane.device import CudaDevice, capture_lock
from flowlane_nodes.models.inlining import inlined
from flowlane_nodes.models.model import Model
from flowlane_nodes.models.tensorrt_engine import Shape, logger, major, require, tensorrt

Profile = Mapping[str, tuple[Shape, Shape, Shape]]  # least, usual and largest, by input


def built_for(device: CudaDevice) -> dict[str, str]:
    return {"TensorRT": tensorrt().__version__, "the GPU": f"{device.name} ({device.capability})"}


def build(model: Model, profiles: Sequence[Profile], fp16: bool) -> bytes:
    module = tensorrt()
    has_flag = major(module) < 11  # from 11 on, the types are those in the ONNX file
    content = inlined(model, half=fp16 and not has_flag)
    with capture_lock.shared(long=True):  # it times kernels, which would break a capture
        builder = require(module.Builder(logger(module)), "start its builder")
        network = require(builder.create_network(0), "make a network")
        parser = module.OnnxParser(network, logger(module))
        if not parser.parse(content):
            errors = (parser.get_error(index).desc() for index in range(parser.num_errors))
            raise ProviderError(f"TensorRT could not read the model: {'; '.join(errors)}")
        config = builder.create_builder_config()
        if fp16 and has_flag:
            config.set_flag(module.BuilderFlag.FP16)
        for shapes in profiles:
            profile = builder.create_optimization_profile()
            for name, (least, usual, largest) in shapes.items():
                profile.set_shape(name, tuple(least), tuple(usual), tuple(largest))
            require(config.add_optimization_profile(profile) >= 0, f"use the shapes {shapes}")
        return bytes(require(builder.build_serialized_network(network, config), "build an engine"))
