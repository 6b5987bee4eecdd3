"""Arrays that a backend owns, and views of the caller's.

Neither torch nor CuPy is imported here. A program that has their arrays has done that already.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from struct import Struct
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.source import enum, struct
from gpucoco.errors import InvalidAnnotation

P = ParamSpec("P")
T = TypeVar("T")

_ELEMENT_TYPES = {name.lower(): code for name, code in enum("ElementType").items()}
DTYPE_NAMES = {np.dtype(name): name for name in _ELEMENT_TYPES if name != "bfloat16"}  # Reading `dtype.name` is slow.
_ELEMENT_SIZES = {name: dtype.itemsize for dtype, name in DTYPE_NAMES.items()} | {"bfloat16": 2}
_COLUMN_LAYOUT = Struct("=Qqqqqq")  # Packed by position, which is twice as quick as by name.
assert " ".join(field.name for field in struct("Column")) == "data type width image_stride row_stride part_stride"
_first_byte: Any = ctypes.c_char.from_buffer
_DLPACK_HOST = (1, 3)  # DLPack's codes for plain and for pinned memory
_DLPACK_CUDA = (2, 13)  # plain and managed


class Array:
    """A C-contiguous array on a backend's device. Only kernels and `Backend.download` read it.

    `data` keeps its memory alive. On the CPU that is the array itself, in NumPy.
    """

    __slots__ = ("data", "device", "dtype", "pointer", "shape")

    def __init__(self, data: Any, pointer: int, device: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.data = data
        self.pointer = pointer
        self.device = device
        self.shape = shape
        self.dtype = dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        """A run of rows, sharing this array's memory."""
        first, end, _ = rows.indices(self.shape[0])
        data = self.data[rows] if self.device == "cpu" else self.data
        shape = max(0, end - first), *self.shape[1:]
        return Array(
            data, self.pointer + first * self.row_bytes if first else self.pointer, self.device, shape, self.dtype
        )

    def view(self) -> View:
        return View(self, self.pointer, self.device, DTYPE_NAMES[self.dtype], self.shape, self.strides)

    @property
    def strides(self) -> tuple[int, ...]:
        strides: tuple[int, ...] = (self.dtype.itemsize,)
        for length in self.shape[:0:-1]:
            strides = (strides[0] * length, *strides)
        return strides if self.shape else ()

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Packed:
    """A struct of the kernels that has been checked and laid out. Its members can be read as attributes.

    `members` also keeps alive what the struct points to, which lies on `device`.
    """

    __slots__ = ("__dict__", "data", "device", "members", "struct")

    def __init__(self, struct: str, data: bytes, device: str | None, members: dict[str, Any]) -> None:
        self.struct = struct
        self.data = data
        self.device = device
        self.members = self.__dict__ = members

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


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
        size = _ELEMENT_SIZES[self.dtype]
        if math.gcd(self.pointer, *self.strides) % size == 0:
            return True
        steps = (stride for stride, length in zip(self.strides, self.shape, strict=True) if length > 1)
        return math.gcd(self.pointer, *steps) % size == 0

    @property
    def element_size(self) -> int:
        return _ELEMENT_SIZES[self.dtype]

    @property
    def element_type(self) -> int:
        return _ELEMENT_TYPES[self.dtype]

    def column(self, row_axes: int = 1) -> Packed:
        """A `Column`, whose rows the first axis numbers, or the first two in a padded batch."""
        owner, pointer, device, dtype, shape, strides = self
        width = shape[1] if row_axes == 2 and strides[0] != shape[1] * strides[1] else 0
        part_stride = strides[row_axes] if len(strides) > row_axes else 0
        data = _COLUMN_LAYOUT.pack(
            pointer, _ELEMENT_TYPES[dtype], width, strides[0], strides[row_axes - 1], part_stride
        )
        return Packed("Column", data, device, {"owner": owner})


ABSENT = Packed("Column", bytes(_COLUMN_LAYOUT.size), None, {})


def starts(counts: Any) -> NDArray[np.int64]:
    """[N + 1], on the host: the sum of the counts before each position, and then the sum of all."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=offsets[1:])
    return offsets


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def plain_tensor(tensor: Any, field: str) -> Any:
    """The same values in a tensor whose pointer and strides describe them. Most tensors are that already."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return plain_tensor(_unwrapped(tensor, field), field)
    if tensor.is_nested:
        raise InvalidAnnotation(f"{field} is a nested tensor; give one tensor per image, from its unbind()")
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _unwrapped(tensor: Any, field: str) -> Any:
    """The tensor within a wrapper, which has no memory of its own."""
    if hasattr(tensor, "trigger_wait"):  # A functional collective's result, which may not have finished.
        return tensor.trigger_wait()
    if not hasattr(tensor, "placements"):
        raise InvalidAnnotation(f"{field} is a {type(tensor).__name__}, which holds no numbers; give a plain tensor")
    # A DTensor that is split among ranks is not gathered here, since the other ranks might not make the same call.
    splits = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    if any(ranks > 1 and not placement.is_replicate() for placement, ranks in splits):
        raise InvalidAnnotation(
            f"{field} is a DTensor that is split among ranks; give its to_local() for this rank's part, or its "
            "full_tensor()"
        )
    return tensor.to_local()


def free_torch_cache() -> None:
    """Has torch give the GPU memory that it has cached, and is not using, back to the driver."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `torch.compile` run this function as it is, instead of tracing into it."""
    untraced: Callable[P, T] | None = None

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        nonlocal untraced
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if untraced is None:
            untraced = sys.modules["torch._dynamo"].disable(function)  # torch 2.0 has no `compiler.disable`.
        return untraced(*args, **kwargs)

    return run


def device_of(value: Any, field: str) -> str:
    """Where an array-like lies: "cpu", "cuda:N", or an accelerator of another kind, such as "mps:0" or "rocm:0"."""
    if value is None or isinstance(value, (np.ndarray, list)):
        return "cpu"
    if is_tensor(value):
        if value.is_cpu:
            return "cpu"
        if value.is_cuda:  # torch calls AMD's GPUs CUDA too.
            return f"{'rocm' if sys.modules['torch'].version.hip else 'cuda'}:{value.get_device()}"
        if value.is_meta:
            raise InvalidAnnotation(f"{field} is on meta, so it holds no numbers; give a tensor that does")
        return str(value.device)
    if not hasattr(value, "__dlpack_device__"):
        return "cpu"
    kind, index = value.__dlpack_device__()
    if kind in _DLPACK_CUDA:
        return f"cuda:{index}"
    return "cpu" if kind in _DLPACK_HOST else f"DLPack's device type {int(kind)}"


def copied_to_host(value: Any, field: str) -> Any:
    """An accelerator's array on the host, copied by its own framework. A tensor keeps its dtype, bfloat16 too."""
    if is_tensor(value):
        return plain_tensor(value, field).detach().cpu()
    if type(value).__module__.partition(".")[0] == "cupy":
        return value.get()
    try:
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value, device="cpu")
    except (BufferError, RuntimeError, TypeError) as error:
        raise InvalidAnnotation(f"{field} cannot be copied to the host ({error}); move it there yourself") from None


def checked_view(view: View, field: str) -> View:
    if view.dtype not in _ELEMENT_TYPES:
        raise InvalidAnnotation(f"{field} has dtype {view.dtype}; it must hold real numbers")
    return view


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_view(tensor: Any, device: str, field: str) -> View:
    """Reads the tensor's layout directly: that takes bfloat16 and gradients as they are, and beats a DLPack export."""
    tensor = plain_tensor(tensor, field)
    dtype = _dtype_name(tensor.dtype)
    try:
        pointer = tensor.data_ptr()
    except RuntimeError:  # Within torch.func's transforms, tensors have no memory of their own.
        pointer = 0
    if not pointer and tensor.numel():
        raise InvalidAnnotation(f"{field} is a tensor with no memory behind it; give one that holds its numbers")
    strides = (*map(tensor.element_size().__mul__, tensor.stride()),)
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
    """Going through a buffer is several times quicker than `array.ctypes`, but needs a writable, contiguous array."""
    try:
        return ctypes.addressof(_first_byte(array))
    except (TypeError, ValueError):
        return array.ctypes.data


def host_view(value: Any, field: str) -> View:
    if type(value) is np.ndarray and (dtype := DTYPE_NAMES.get(value.dtype)):
        return View(value, address_of(value), "cpu", dtype, value.shape, value.strides)
    if is_tensor(value):
        return tensor_view(value, "cpu", field)
    array = host_array(value, field)
    return checked_view(View(array, array.ctypes.data, "cpu", array.dtype.name, array.shape, array.strides), field)
