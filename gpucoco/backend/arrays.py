"""Arrays that a backend owns, and views of the caller's."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from gpucoco.backend.source import enum
from gpucoco.errors import InvalidAnnotation

_ELEMENT_TYPES = {name.lower(): code for name, code in enum("ElementType").items()}
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # plain and pinned; plain and managed


class Array:
    """A C-contiguous array on a backend's device. Only kernels and `Backend.download` read it."""

    __slots__ = ("data", "device", "dtype", "nbytes", "pointer", "shape")

    def __init__(self, data: Any, pointer: int, device: str) -> None:
        self.data = data
        self.pointer = pointer
        self.device = device
        self.shape: tuple[int, ...] = data.shape
        self.dtype: np.dtype[Any] = data.dtype
        self.nbytes: int = data.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        """A run of rows, sharing this array's memory."""
        begin, end, _ = rows.indices(len(self))
        return Array(self.data[begin:end], self.pointer + begin * self.row_bytes, self.device)

    def view(self) -> View:
        return View(self, self.pointer, self.device, self.dtype.name, self.shape, self.data.strides)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class View(NamedTuple):
    """An array of any framework, read in place. `owner` keeps its memory alive."""

    owner: Any
    pointer: int
    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes

    @property
    def element_type(self) -> int:
        return _ELEMENT_TYPES[self.dtype]

    def column(self, row_axes: int = 1) -> Column:
        """The view as rows, which its first axis numbers, or its first two if it is a padded batch."""
        strides = self.strides
        uneven = row_axes == 2 and strides[0] != self.shape[1] * strides[1]
        return Column(
            self,
            _ELEMENT_TYPES[self.dtype],
            self.shape[1] if uneven else 0,
            strides[0],
            strides[row_axes - 1],
            strides[row_axes] if len(strides) > row_axes else 0,
        )


class Column(NamedTuple):
    """`struct Column` of columns.cuh."""

    data: View | None
    type: int
    width: int
    image_stride: int
    row_stride: int
    part_stride: int


ABSENT = Column(None, 0, 0, 0, 0, 0)


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def device_of(value: Any, field: str) -> str:
    """Where an array-like lies: "cpu" or "cuda:N"."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return "cpu"
    if is_tensor(value):
        if value.is_cuda:
            return f"cuda:{value.get_device()}"
        if value.is_cpu:
            return "cpu"
    else:
        kind, index = value.__dlpack_device__()
        if kind in _DLPACK_CUDA:
            return f"cuda:{index}"
        if kind in _DLPACK_HOST:
            return "cpu"
    raise InvalidAnnotation(f"{field} is on {getattr(value, 'device', 'a device')}; move it to the CPU or a CUDA GPU")


def checked_view(view: View, field: str) -> View:
    if view.dtype not in _ELEMENT_TYPES:
        raise InvalidAnnotation(f"{field} has dtype {view.dtype}; it must hold real numbers")
    return view


def tensor_view(tensor: Any, device: str) -> View:
    """Reads the tensor's layout directly: that takes bfloat16 and gradients as they are, and beats a DLPack export."""
    size = tensor.element_size()
    strides = tuple([stride * size for stride in tensor.stride()])
    return View(tensor, tensor.data_ptr(), device, str(tensor.dtype)[6:], tuple(tensor.shape), strides)


def host_array(value: Any, field: str) -> np.ndarray[Any, Any]:
    """An array-like on the host as NumPy, in native byte order. NumPy lacks bfloat16, so torch's is widened."""
    if is_tensor(value):
        value = value.detach()
        return np.asarray(value.float() if str(value.dtype) == "torch.bfloat16" else value)
    try:
        exports_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if exports_only_dlpack else np.asarray(value)
    except ValueError as error:
        raise InvalidAnnotation(f"{field} is not a rectangular array of numbers: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def host_view(value: Any, field: str) -> View:
    if type(value) is np.ndarray and value.dtype.isnative:
        array = value
    elif is_tensor(value):
        return checked_view(tensor_view(value, "cpu"), field)
    else:
        array = host_array(value, field)
    # dtype.name is computed on each read; the scalar type's name is not, but C's long long has one of its own.
    dtype = array.dtype.type.__name__
    dtype = dtype if dtype in _ELEMENT_TYPES else array.dtype.name
    return checked_view(View(array, array.ctypes.data, "cpu", dtype, array.shape, array.strides), field)
