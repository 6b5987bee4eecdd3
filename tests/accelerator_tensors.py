"""Torch tensors that compute on the CPU, but obey an accelerator's rules and count the host's waits.

The fixtures are `accelerator` (every kind), `unreachable` (those that the kernels cannot run on), `torch_cuda`, and
`typical` (three kinds, for slow tests). During a test, `tensor.to(accelerator.device)` and `device=accelerator.device`
work on its own thread.

The rules: no operation mixes these tensors with the host's, NumPy cannot read them, and MPS has no float64. Which
operations wait is a model of torch, and was not measured on a card.
"""

import collections
import contextlib
import ctypes
import sys
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from gpucoco import EvalWarning, backend
from gpucoco.data import reach

DEVICE_TYPES = {"cuda": "cuda", "no cupy": "cuda", "no nvrtc": "cuda", "rocm": "cuda", "mps": "mps", "xpu": "xpu"}
_DLPACK_CODES = {"rocm": 10, "mps": 8, "xpu": 14}

# The host needs a value for these, be it only the size of the result.
_READS = {
    *("item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__", "__format__"),
    *("nonzero", "unique", "unique_consecutive", "masked_select", "bincount"),
}
_FROM_VALUES = {"tensor", "as_tensor", "asarray", "new_tensor"}
_TENSOR_PROPERTIES = {"T", "mT", "data"}


class OnAccelerator(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    accelerator = None
    is_cpu = False
    device = property(lambda self: self.accelerator.device)
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_mps = property(lambda self: self.device.type == "mps")
    is_xpu = property(lambda self: self.device.type == "xpu")

    def get_device(self):
        return 0

    def __dlpack_device__(self):
        return _DLPACK_CODES.get(self.accelerator.kind, 2), 0

    def data_ptr(self):
        """The address of a copy on the emulated GPU. It is freed with this tensor, in the order of the stream."""
        runtime = self.accelerator.runtime
        assert runtime, f"a kernel was about to read the memory of a tensor on {self.accelerator.kind}"
        if not self.numel():
            return 0
        storage = self.untyped_storage()
        size = storage.nbytes()
        memory = runtime.memories[0]
        address = memory.allocate(size)
        memory.write("torch", address, (size,))[:] = np.frombuffer(ctypes.string_at(storage.data_ptr(), size), np.uint8)
        weakref.finalize(self, runtime.streams.default[0].append, lambda: memory.free(address)).atexit = False
        return address + self.storage_offset() * self.element_size()


def _is_there(value):
    return isinstance(value, OnAccelerator)


def _tensors_in(values):
    """Several times quicker than `tree_flatten`, which counts when a whole training passes through here."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


def _plain(values):
    return tree_map(lambda value: value.as_subclass(torch.Tensor) if _is_there(value) else value, values)


class Accelerator(TorchFunctionMode):
    """One kind of accelerator.

    Attributes:
        device: The `torch.device` that its tensors report.
        runtime: The emulated GPU's, if the kernels can run on this kind.
        torch_waits: How often torch has made the host wait, by operation. A copy is a "download" or an "upload".
        downloaded: The bytes that torch has copied to the host.
    """

    def __init__(self, kind, runtime=None):
        super().__init__()
        self.kind = kind
        self.device = torch.device(DEVICE_TYPES[kind], 0)
        self.runtime = runtime
        self.torch_waits = collections.Counter()
        self.downloaded = 0

    def put(self, values):
        """The same lists and dicts with each tensor on the accelerator, as a model leaves them. No wait is counted."""
        return tree_map(lambda v: v.to(self.device, non_blocking=True) if isinstance(v, torch.Tensor) else v, values)

    @contextlib.contextmanager
    def counting(self):
        """Gives a `Counter` that gets the block's waits at its end: torch's by operation, and those for "kernels"."""

        def so_far():
            return self.torch_waits + collections.Counter(kernels=self.runtime.counts["waits"] if self.runtime else 0)

        before = so_far()
        waits = collections.Counter()
        yield waits
        waits.update(so_far() - before)

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__" and getattr(function.__self__, "__name__", "") not in _TENSOR_PROPERTIES:
            return function(*args)
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        tensors = [*_tensors_in((*args, *kwargs.values()))]
        reads_here = lands_here = any(map(_is_there, tensors))
        if kwargs.get("device") is not None:
            lands_here = self._is_own(kwargs["device"])
            if lands_here:
                kwargs["device"] = "cpu"
        if not (reads_here or lands_here) or name in ("as_subclass", "untyped_storage"):
            return function(*args, **kwargs)
        if name in _FROM_VALUES:
            if _is_there(args[name == "new_tensor"]) != lands_here:
                self.torch_waits["upload" if lands_here else "download"] += 1
        elif name in ("__getitem__", "__setitem__"):
            self._check_index(*args)
        elif name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        elif name in _READS or (name == "where" and len(args) == 1):
            self.torch_waits[name] += 1
        elif name != "copy_":
            self._check_together(name, tensors)
        result = function(*_plain(args), **_plain(kwargs))
        return self._here(result) if lands_here else result

    def _is_own(self, device):
        return isinstance(device, int) or torch.device(device).type == self.device.type

    def _here(self, values):
        def placed(value):
            if not isinstance(value, torch.Tensor):
                return value
            if self.kind == "mps" and value.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return value.as_subclass(OnAccelerator)

        return tree_map(placed, values)

    def _moved(self, name, tensor, *args, device=None, dtype=None, non_blocking=False, **options):
        device = {"cpu": "cpu", "cuda": "cuda"}.get(name, device)
        for given in args:
            if isinstance(given, torch.Tensor):
                device, dtype = given.device, given.dtype
            elif isinstance(given, bool):
                non_blocking = given
            elif isinstance(given, torch.dtype):
                dtype = given
            elif given is not None:
                device = given
        lands_here = _is_there(tensor) if device is None else self._is_own(device)
        if not (lands_here or _is_there(tensor)):
            return tensor.to(device=device, dtype=dtype, **options)
        if lands_here != _is_there(tensor):
            options["copy"] = True
            if tensor.numel() and not (lands_here and non_blocking):  # Reading a download needs a wait in any case.
                self.torch_waits["upload" if lands_here else "download"] += 1
            if not lands_here:
                self.downloaded += tensor.numel() * tensor.element_size()
        result = _plain(tensor).to(device="cpu" if lands_here else device, dtype=dtype, **options)
        return self._here(result) if lands_here else result

    def _check_together(self, name, tensors):
        """A single number from the host may take part in arithmetic."""
        joins = name in ("stack", "cat", "concatenate", "column_stack")
        if any(not _is_there(tensor) and (tensor.ndim or joins) for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {self.device} and cpu")

    def _check_index(self, tensor, index, *value):
        for part in index if isinstance(index, tuple) else (index,):
            if _is_there(part) and not _is_there(tensor):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
            if _is_there(part):
                is_fill = value and not isinstance(value[0], torch.Tensor)
                if part.dtype == torch.bool and not is_fill:
                    self.torch_waits["nonzero"] += 1
            elif isinstance(part, list | torch.Tensor) and np.ndim(part) and len(part):
                self.torch_waits["upload"] += 1


def _without_nvrtc(*args, **kwargs):
    raise RuntimeError("CuPy failed to load libnvrtc.so.13: OSError: cannot open shared object file")


def _forget_devices():
    backend.backend_at.cache_clear()
    reach.why_unreachable.cache_clear()


@contextlib.contextmanager
def pretending(kind, runtime=None):
    """Gives an `Accelerator`, and undoes everything at the end. "cuda" and "no nvrtc" need the emulated GPU."""
    accelerator = Accelerator(kind, runtime if kind == "cuda" else None)
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        stack.callback(_forget_devices)
        patch.setattr(OnAccelerator, "accelerator", accelerator)
        patch.setattr(torch.cuda, "current_stream", lambda device=None: types.SimpleNamespace(cuda_stream=0))
        if kind == "rocm":
            patch.setattr(torch.version, "hip", "6.4.0")
            patch.setattr(torch.version, "cuda", None)
        if kind == "no cupy":
            patch.setitem(sys.modules, "cupy", None)
        if kind == "no nvrtc":
            cupy = sys.modules["cupy"]
            patch.setattr(cupy.cuda.nvrtc, "getVersion", _without_nvrtc)
            patch.setattr(cupy, "RawModule", lambda **_: mock.Mock(get_function=_without_nvrtc, compile=_without_nvrtc))
            patch.setattr(
                backend, "_cuda_backend", backend._cuda_backend.__wrapped__
            )  # The cached one has its kernels.
        _forget_devices()
        with accelerator:
            yield accelerator


@contextlib.contextmanager
def told_of_the_copy(accelerator):
    """Asserts that gpucoco warns once in the block, of the copy to the host; or never, if the kernels can run there."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", EvalWarning)
        yield
    messages = [str(warning.message) for warning in warned if warning.category is EvalWarning]
    assert ["copied to the host" in message for message in messages] == [True] * (accelerator.kind != "cuda"), messages


def cached(pool):
    """The bytes that a pool could give back to the device. It gives them back."""
    before = pool.total_bytes()
    pool.free_all_blocks()
    return before - pool.total_bytes()


@contextlib.contextmanager
def sharing_with_a_trainer(accelerator):
    """For a framework's whole run: `told_of_the_copy`, and afterwards gpucoco has no GPU memory cached."""
    with told_of_the_copy(accelerator):
        yield
    if accelerator.runtime:
        assert accelerator.runtime.counts["launches"]
        assert cached(backend.backend_for("cuda:0").pool) == 0


def _accelerator(request):
    runtime = request.getfixturevalue("emulated") if request.param in _EMULATED else None
    with pretending(request.param, runtime) as accelerator:
        yield accelerator


def _fixture(name, kinds):
    params = [pytest.param(kind, marks=[pytest.mark.emulated] * (kind in _EMULATED)) for kind in kinds]
    return pytest.fixture(_accelerator, name=name, params=params)


_EMULATED = ("cuda", "no nvrtc")
accelerator = _fixture("accelerator", DEVICE_TYPES)
unreachable = _fixture("unreachable", [kind for kind in DEVICE_TYPES if kind != "cuda"])
typical = _fixture("typical", ["cuda", "no cupy", "mps"])
torch_cuda = _fixture("torch_cuda", ["cuda"])
