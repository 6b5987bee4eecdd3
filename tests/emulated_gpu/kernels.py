"""The checking build of gpucoco's kernels: the very source that CuPy gave NVRTC, compiled for the host."""

import ctypes
import functools
import re
import struct

from tests.emulated_gpu import builds
from tests.emulated_gpu.memory import ARENA_BYTES, DeviceFault

FLAGS = (
    "-O1",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-thread-jumps",  # That could copy a collective into two branches, which would then seem to disagree.
    "-fsanitize=thread",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
)
CHECKING = "-fsanitize=alignment,bounds"
COUNTING = "-fsanitize-coverage=trace-pc"
LAUNCH = struct.Struct("=12Q")  # `struct Launch` of checker.cpp.
ITEMS_PER_THREAD = (1, 2, 3, 7)


class Tally(ctypes.Structure):
    """`struct Tally` of checker.cpp."""

    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            "accesses",
            "most_accesses",
            "warp_instructions",
            "most_instructions",
            "sampled_warp_accesses",
            "sampled_sectors",
        )
    ]


@functools.cache
def _checker_path():
    return builds.build((builds.HERE / "checker.cpp").read_text(), "-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none")


@functools.cache
def _run_threads():
    function = builds.load(_checker_path()).run_threads
    function.restype = ctypes.c_char_p
    return function


def is_ours(source):
    return "define KERNEL" in source


def _with_block_lengths(assembly):
    """Adds `basic_blocks`: the address after each block's hook, and the instructions up to the next hook.

    Calls are not counted, since nearly all go to the checker.
    """
    lines = []
    lengths = []
    for line in assembly.splitlines():
        lines.append(line)
        if "__sanitizer_cov_trace_pc" in line:
            lines.append(f".Lblock{len(lengths)}:")
            lengths.append(0)
        elif lengths and re.match(r"\t(?!call|bl\s)[a-z]", line):
            lengths[-1] += 1
    table = [f"\t.quad .Lblock{block}, {length}" for block, length in enumerate(lengths)]
    return "\n".join([*lines, ".data", ".balign 8", ".globl basic_blocks", "basic_blocks:", *table, ".quad 0, 0", ""])


def _build(source, flag, rewrite=None):
    declared = re.findall(r"^(GROUP_)?KERNEL\(\s*(\w+)", source, re.MULTILINE)
    exports = "".join(f"\nEXPORT_KERNEL({name}, {int(bool(group))})" for group, name in declared)
    whole = (builds.HERE / "cuda.hpp").read_text() + source + exports
    return builds.build(whole, *FLAGS, flag, link_with=(_checker_path(),), rewrite=rewrite)


class Build:
    """One module's source, and the library that was made of it."""

    def __init__(self, source, path):
        self.source = source
        self.library = builds.load(path)
        self.image = (ctypes.c_uint64 * 2)()
        self.library.find_image(self.image)
        self.describe = functools.cache(self.describe)

    def describe(self, name):
        """The address of a kernel's entry point, the size of each of its parameters, and its threads per item."""
        sizes = (ctypes.c_long * 64)()
        count = self.library[f"sizes_of_{name}"](sizes)
        return (
            ctypes.cast(self.library[f"call_{name}"], ctypes.c_void_p).value,
            sizes[:count],
            self.library[f"lanes_of_{name}"](),
        )


def build(source):
    """The checking build of one module."""
    return Build(source, _build(source, CHECKING))


class CheckedModule:
    """`compile_again` runs NVRTC on the module's source, with no cache."""

    def __init__(self, runtime, checking, compile_again):
        self.compile_again = compile_again
        self._runtime = runtime
        self._checking = checking

    @functools.cached_property
    def _counting(self):
        source = self._checking.source
        counting = Build(source, _build(source, COUNTING, _with_block_lengths))
        counting.library.add_basic_blocks(counting.library.basic_blocks)
        return counting

    def prepare(self, name, arguments, blocks, block_threads, tally=None):
        """The work of one launch. On a card a thread takes several items only in a huge launch; here, in most.

        With a `Tally`, the grid is left as it is, and the work is counted and not checked.
        """
        built = self._checking if tally is None else self._counting
        entry, sizes, lanes = built.describe(name)
        packed = b"".join([ctypes.string_at(arguments[index], size) for index, size in enumerate(sizes)])
        (items,) = struct.unpack_from("q", packed)
        stride = self._runtime.random.choice(ITEMS_PER_THREAD)
        if stride > 1 and tally is None:
            blocks = max(1, min(blocks * block_threads // lanes, items // stride))
            block_threads = lanes
        seed = self._runtime.random.getrandbits(30) + 1
        memory = self._runtime.memory

        def run():
            address = ctypes.cast(packed, ctypes.c_void_p).value
            arena = memory.base, ARENA_BYTES, memory.shadow.ctypes.data
            counted = 0 if tally is None else ctypes.addressof(tally)
            fault = _run_threads()(
                LAUNCH.pack(entry, address, blocks, block_threads, lanes > 1, seed, *arena, *built.image, counted)
            )
            if fault:
                raise DeviceFault(f"{name}: {fault.decode()}")

        return run
