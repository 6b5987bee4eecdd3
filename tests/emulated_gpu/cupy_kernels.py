"""CuPy's own kernels, Thrust's sort and CUB's scan, done in NumPy; and the hook on CuPy's compiler."""

import ctypes
import functools
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
from cupy.cuda import compiler, cub, function, thrust

from tests.emulated_gpu import kernels

C_TYPES = {
    "bool": "?",
    "signed char": "i1",
    "unsigned char": "u1",
    "short": "i2",
    "unsigned short": "u2",
    "int": "i4",
    "unsigned int": "u4",
    "long": "i8",
    "unsigned long": "u8",
    "long long": "i8",
    "unsigned long long": "u8",
    "float16": "f2",
    "bfloat16": "bfloat16",
    "float": "f4",
    "double": "f8",
}


class ElementwiseModule:
    """One kernel that CuPy has generated. Its name says what it does, and its declaration how to read its arguments."""

    def __init__(self, runtime, source):
        self._runtime = runtime
        self._source = source
        self._parameters = functools.cache(self._parameters)

    def _parameters(self, name):
        """Each parameter's place and dtype, and its number of axes, which is None for a scalar."""
        declared = re.search(rf"void {name}\((.*?)\)\s*\{{", self._source, re.DOTALL)[1]
        aliases = {alias: target for target, alias in re.findall(r"typedef ([\w ]+) (\w+);", self._source)}
        parameters = []
        for index, text in enumerate(re.findall(r"(?:[^,<]|<[^>]*>)+", declared)):
            if array := re.search(r"CArray<([\w ]+), (\d+)", text):
                parameters.append((index, np.dtype(C_TYPES[array[1]]), int(array[2])))
            elif "CIndexer" not in text:
                c_type = " ".join(text.replace("const ", "").split()[:-1])
                parameters.append((index, np.dtype(C_TYPES[aliases.get(c_type, c_type)]), None))
        return parameters

    def prepare(self, name, arguments, blocks, block_threads):
        operands = []
        for index, dtype, axes in self._parameters(name):
            if axes is None:
                operands.append(np.frombuffer(ctypes.string_at(arguments[index], dtype.itemsize), dtype)[0])
            else:
                address, _, *sizes = struct.unpack(
                    f"{2 + 2 * axes}q", ctypes.string_at(arguments[index], 16 + 16 * axes)
                )
                operands.append((address, sizes[:axes], sizes[axes:], dtype))
        return functools.partial(_run_elementwise, self._runtime.memory, name, operands)


def _run_elementwise(memory, name, operands):
    inputs = [memory.read(name, *given) if isinstance(given, tuple) else given for given in operands[:-1]]
    output = memory.write(name, *operands[-1])
    operation = name.removeprefix("cupy_").partition("__")[0]
    if operation in ("copy", "fill"):
        output[...] = inputs[0]
    elif operation == "concatenate_same_size":
        addresses, length = inputs
        parts = [memory.read(name, int(at), (int(length),), (output.itemsize,), output.dtype) for at in addresses]
        output[...] = np.concatenate(parts).reshape(output.shape)
    elif operation == "concatenate":
        addresses, _, starts, strides = inputs
        for address, part, steps in zip(addresses, np.split(output, starts[1:]), strides, strict=True):
            if part.size:
                part[...] = memory.read(name, int(address), part.shape, steps.tolist(), output.dtype)
    else:
        with np.errstate(all="ignore"):
            output[...] = getattr(np, operation)(*inputs)


def install(runtime):
    compile_for_real = compiler._compile_with_cache_cuda

    def compile_module(source, flags, *arguments, **options):
        """gpucoco's kernels go through NVRTC, as on a card. CuPy's own need no such test."""
        if kernels.is_ours(source):
            with ThreadPoolExecutor(1) as pool:
                checked = pool.submit(kernels.build, source)
                module = compile_for_real(source, flags, *arguments, **options)
            again = functools.partial(compiler._compile_using_nvrtc_no_warning, source, (*flags, "-ftz=true"))
            runtime.modules[module.ptr] = kernels.CheckedModule(runtime, checked.result(), again)
        else:
            module = function.Module()
            module.load(b"nothing")
            runtime.modules[module.ptr] = ElementwiseModule(runtime, source)
        return module

    def queue_library_call(work):
        runtime.counts["launches"] += 1
        runtime.queue(cupy.cuda.get_current_stream().ptr, functools.partial(work, runtime.memory))

    def argsort(dtype, order, keys, segments, shape, descending=False):
        """Thrust takes a second buffer for the keys and for the indices from the current allocator."""
        size = np.dtype(dtype).itemsize
        cupy.cuda.alloc(shape[0] * (size + 8))

        def work(memory):
            values = memory.read("argsort", keys, shape, (size,), dtype)
            memory.write("argsort", order, shape, (8,), np.int64)[:] = np.argsort(values, kind="stable")

        queue_library_call(work)

    def scan(array, operation):
        layout = array.data.ptr, array.shape, array.strides, array.dtype
        queue_library_call(lambda memory: np.cumsum(memory.read("scan", *layout), out=memory.write("scan", *layout)))
        return array

    def reduce(array, operation, axis=None, dtype=None, out=None, keepdims=False):
        """The benchmark takes the maximum of an array, to time one read of it."""
        assert operation == cub.CUPY_CUB_MAX
        result = cupy.empty((), array.dtype)
        given = array.data.ptr, array.shape, array.strides, array.dtype
        taken = result.data.ptr, (), (), array.dtype
        queue_library_call(lambda memory: memory.write("max", *taken).fill(memory.read("max", *given).max()))
        return result

    compiler._compile_with_cache_cuda = compile_module
    cub.cub_reduction = runtime.as_mock(reduce)
    thrust.argsort = runtime.as_mock(argsort)
    cub.cub_scan = runtime.as_mock(scan)
