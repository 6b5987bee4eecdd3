"""Arrays that a backend owns, and views of the caller's."""

from __future__ import annotations

import ctypes
import functools
import math
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from gpucoco.backend.source import enum, struct
from gpucoco.backend.tensors import is_tensor, plain_tensor
from gpucoco.errors import InvalidAnnotation

_ELEMENT_TYPES = {name.lower(): code for name, code in enum("ElementType").items()}
_NUMPY_NAMES = {np.dtype(name): name for name in _ELEMENT_TYPES if name != "bfloat16"}  # `dtype.name` is slow
_COLUMN = Struct("=Q" + "q" * (len(struct("Column")) - 1))
_first_byte: Any = ctypes.c_char.from_buffer
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # plain and pinned; plain and managed


class Array:
    """A C-contiguous array on a backend's device. Only kernels and `Backend.download` read it."""

    __slots__ = ("data", "device", "dtype", "pointer")

    def __init__(self, data: Any, pointer: int, device: str) -> None:
        self.data = data
        self.pointer = pointer
        self.device = device
        self.dtype: np.dtype[Any] = data.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.data.shape
        return shape

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice) -> Array:
        """A run of rows, sharing this array's memory."""
        data = self.data
        return Array(data[rows], self.pointer + rows.indices(len(data))[0] * self.row_bytes, self.device)

    def view(self) -> View:
        return View(self, self.pointer, self.device, _NUMPY_NAMES[self.dtype], self.shape, self.data.strides)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.data.shape[1:]) * self.dtype.itemsize


class Packed:
    """A struct that is already checked and laid out. `owner` keeps what it points to alive, on `device` if anywhere."""

    __slots__ = ("data", "device", "owner", "struct")

    def __init__(self, struct: str, data: bytes, device: str | None, owner: Any) -> None:
        self.struct = struct
        self.data = data
        self.device = device
        self.owner = owner


class View(NamedTuple):
    """An array of any framework, read in place. `owner` keeps its memory alive."""

    owner: Any
    pointer: int
    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes

    @property
    def is_aligned(self) -> bool:
        """Whether every element lies at a multiple of its size, as a GPU demands."""
        size = 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize
        steps = (stride for stride, length in zip(self.strides, self.shape, strict=True) if length > 1)
        return math.gcd(self.pointer, *steps) % size == 0

    @property
    def element_type(self) -> int:
        return _ELEMENT_TYPES[self.dtype]

    def column(self, row_axes: int = 1) -> Packed:
        """`struct Column` of columns.cuh: rows that the first axis numbers, or the first two in a padded batch."""
        owner, pointer, device, dtype, shape, strides = self
        width = shape[1] if row_axes == 2 and strides[0] != shape[1] * strides[1] else 0
        part_stride = strides[row_axes] if len(strides) > row_axes else 0
        data = _COLUMN.pack(pointer, _ELEMENT_TYPES[dtype], width, strides[0], strides[row_axes - 1], part_stride)
        return Packed("Column", data, device, owner)


ABSENT = Packed("Column", bytes(_COLUMN.size), None, None)


def device_of(value: Any, field: str) -> str:
    """Where an array-like lies: "cpu" or "cuda:N"."""
    if value is None or isinstance(value, (np.ndarray, list)):
        return "cpu"
    if is_tensor(value):
        if value.is_cpu:
            return "cpu"
        if value.is_cuda:
            return f"cuda:{value.get_device()}"
    elif not hasattr(value, "__dlpack_device__"):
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


@functools.cache
def _tensor_type(dtype: Any) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def tensor_view(tensor: Any, device: str, field: str) -> View:
    """Reads the tensor's layout directly: that takes bfloat16 and gradients as they are, and beats a DLPack export."""
    tensor = plain_tensor(tensor, field)
    dtype, size = _tensor_type(tensor.dtype)
    try:
        pointer = tensor.data_ptr()
    except RuntimeError:  # Within torch.func's transforms, tensors have no memory of their own.
        pointer = 0
    if not pointer and tensor.numel():
        raise InvalidAnnotation(f"{field} is a tensor with no memory behind it; give one that holds its numbers")
    strides = (*map(size.__mul__, tensor.stride()),)
    return checked_view(View(tensor, pointer, device, dtype, (*tensor.shape,), strides), field)


def host_array(value: Any, field: str) -> np.ndarray[Any, Any]:
    """An array-like on the host as NumPy, in native byte order. NumPy lacks bfloat16, so torch's is widened."""
    if is_tensor(value):
        value = plain_tensor(value, field).detach()
        return np.asarray(value.float() if str(value.dtype) == "torch.bfloat16" else value)
    try:
        exports_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if exports_only_dlpack else np.asarray(value)
    except ValueError as error:
        raise InvalidAnnotation(f"{field} is not a rectangular array of numbers: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def address_of(array: np.ndarray[Any, Any]) -> int:
    """The first way is several times quicker, but takes only contiguous, writable arrays with something in them."""
    try:
        return ctypes.addressof(_first_byte(array))
    except (TypeError, ValueError):
        return array.ctypes.data


def host_view(value: Any, field: str) -> View:
    if type(value) is np.ndarray and (dtype := _NUMPY_NAMES.get(value.dtype)):
        return View(value, address_of(value), "cpu", dtype, value.shape, value.strides)
    if is_tensor(value):
        return tensor_view(value, "cpu", field)
    array = host_array(value, field)
    return checked_view(View(array, array.ctypes.data, "cpu", array.dtype.name, array.shape, array.strides), field)
