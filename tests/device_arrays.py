"""A caller's arrays on a GPU, real or emulated."""

import contextlib
import ctypes

import numpy as np


def to_device(values):
    """A CuPy array with the same values and the same strides. `cupy.asarray` would make it contiguous."""
    import cupy

    values = np.asarray(values)
    if not values.size:
        return cupy.empty(values.shape, values.dtype)
    low, high = np.lib.array_utils.byte_bounds(values)
    span = cupy.empty(high - low, np.uint8)
    span.set(np.frombuffer(ctypes.string_at(low, high - low), np.uint8))
    return cupy.ndarray(values.shape, values.dtype, span.data + (values.ctypes.data - low), values.strides)


class ForeignArray:
    """A device array of some other framework, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def as_cuda_tensor(array):
    """A real torch CUDA tensor over a CuPy array, made with no call to CUDA. It can be read, but not computed with."""
    import torch

    device = torch.device("cuda", array.device.id)
    storage = torch._C._construct_storage_from_data_pointer(array.data.ptr, device, array.nbytes)
    layout = {
        "size": array.shape,
        "stride": [stride // array.itemsize for stride in array.strides],
        "dtype": getattr(torch, array.dtype.name),
        "storage_offset": 0,
    }
    tensor = torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)
    tensor.owner = array
    return tensor


@contextlib.contextmanager
def no_wait_for_own_work(runtime):
    """On the emulated GPU, the host may wait here only for work that was queued before the block."""
    streams = runtime.streams
    before, wait, points = streams.default[0].queued, streams.wait, []
    streams.wait = lambda stream, point: (points.append((stream, point)), wait(stream, point))
    try:
        yield
    finally:
        del streams.wait
    assert all(stream is streams.default[0] and point <= before for stream, point in points), (before, points)
