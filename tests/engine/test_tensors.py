import gc
import os
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest

import flowlane
from flowlane import Context, Quantization, Tensor, Transform
from tests.support.runs import chain

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/shm and memfd")


def sample():
    transform = Transform((20, 10), (5, 4), (0.25, 0.4), (0, 0))
    steps = Quantization(np.array([0.5, 1, 2]).reshape(3, 1, 1), zero_point=10)
    data = np.arange(120, dtype=np.int8).reshape(2, 3, 4, 5)
    return Tensor(data, transform=transform, axes="nchw", quantization=steps)


def test_views_share_memory_and_keep_their_meaning():
    tensor = sample()
    real = (tensor.numpy() - 10.0) * np.array([0.5, 1, 2])[:, None, None]
    view = tensor[1].region(2, 1, 3, 2)[1:]
    assert (view.shape, view.strides, view.is_contiguous) == ((2, 2, 3), (20, 5, 1), False)
    assert view.address - tensor.address == 60 + 20 + 5 + 2
    assert view.dequantized().tolist() == real[1, 1:, 1:3, 2:].tolist()
    assert view.transform.to_frame([0, 0, 3, 2]).tolist() == [[8, 2.5, 20, 7.5]]
    with pytest.raises(ValueError, match="not within 5x4"):
        tensor.region(3, 0, 3, 1)


def test_exchange_makes_no_copy():
    tensor = sample()
    assert np.asarray(tensor).ctypes.data == np.from_dlpack(tensor).ctypes.data == tensor.address
    torch = pytest.importorskip("torch")
    assert Tensor(torch.from_dlpack(tensor)).address == tensor.address


def test_by_value_keeps_everything():
    view = sample()[:, ::2]
    for copy in (Tensor.deserialize(view.serialize()), pickle.loads(pickle.dumps(view))):
        assert (copy.dtype, copy.axes, copy.transform) == (np.int8, "nchw", view.transform)
        assert copy.dequantized().tolist() == view.dequantized().tolist()
    with pytest.raises(ValueError, match="only shared and foreign"):
        view.serialize(by_handle=True)


def test_a_blob_of_version_1():
    about = b'{"dtype":"uint16","shape":[2]}'
    blob = b"FLTN\1\0" + len(about).to_bytes(4, "little") + b"\4" + bytes(7) + about + b"\1\0\0\1"
    assert Tensor.deserialize(blob).numpy().tolist() == [1, 256]
    with pytest.raises(ValueError, match="version 1, not 2"):
        Tensor.deserialize(blob.replace(b"N\1", b"N\2"))


@on_linux
def test_a_damaged_blob_is_only_ever_a_value_error():
    dice, shared = random.Random(0), Tensor.shared((4, 4), "f4")
    for blob in (sample().serialize(), shared[1:].serialize(by_handle=True)):
        for length in range(len(blob)):
            with pytest.raises(ValueError, match="tensor"):
                Tensor.deserialize(blob[:length])
        refused = 0
        for _ in range(3000):
            damaged = bytearray(blob)
            damaged[dice.randrange(len(blob))] = dice.choice(b'0189-[]{}",.e\0\xff')
            try:
                Tensor.deserialize(bytes(damaged)).numpy().sum()
            except ValueError:
                refused += 1
        assert refused > 1000


def in_another_process(blob, statement, *fds):
    opening = f"t = flowlane.Tensor.deserialize({blob!r}, fd={fds[0] if fds else None})"
    script = f"import flowlane; {opening}; {statement}"
    return subprocess.check_output([sys.executable, "-c", script], pass_fds=fds, text=True).strip()


@on_linux
def test_shared_memory_goes_by_handle_and_is_removed_with_its_last_view():
    tensor = Tensor.shared((100, 100), "i4")
    blob, view = tensor[2, ::50].serialize(by_handle=True), tensor.numpy()[2]
    del tensor
    assert len(blob) < 200
    assert in_another_process(blob, "t[...] = 7; print(t.memory)") == "shared"
    assert np.flatnonzero(view == 7).tolist() == [0, 50]
    del view
    gc.collect()
    with pytest.raises(ValueError, match="is gone"):
        Tensor.deserialize(blob)


@on_linux
def test_foreign_memory_keeps_its_owner():
    class Owner: ...

    fd, owner = os.memfd_create("camera"), Owner()
    os.write(fd, bytes(range(40)))
    tensor = Tensor.from_descriptor(fd, (3, 2), "u1", offset=4, strides=(10, 1), owner=owner)
    blob, view, alive = tensor.serialize(by_handle=True), tensor[1:].numpy(), weakref.ref(owner)
    assert in_another_process(blob, "print(t.to_json())", fd) == "[[4, 5], [14, 15], [24, 25]]"
    with pytest.raises(ValueError, match="does not fit the 40 bytes"):
        Tensor.from_descriptor(fd, (5, 2), "u1", offset=4, strides=(10, 1))
    os.pwrite(fd, b"\x63", 14)
    os.close(fd)
    del tensor, owner
    assert (view.tolist(), view.flags.writeable, alive() is None) == (
        [[99, 15], [24, 25]],
        False,
        False,
    )
    del view
    assert alive() is None


@on_linux
def test_a_pool_of_shared_memory_and_unplanned_accesses():
    memory = flowlane.SharedMemory()

    def make(item, ctx: Context):
        tensor = ctx.empty((2,), "i4", memory, cpu_access=False)
        Tensor.deserialize(tensor.serialize(by_handle=True))[...] = item
        return tensor

    with chain(make, lambda tensor: tensor[1:].numpy().item()).run(range(30)) as run:
        assert [result["n1"] for result in run] == list(range(30))
    pool = run.stats().to_dict()["pools"]["n0"]
    assert (pool["memory"], pool["unplanned_accesses"], memory.mappings) == ("shared", 30, {})
