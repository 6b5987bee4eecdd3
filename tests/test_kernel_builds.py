"""Guards on the kernels that need no GPU: the NVRTC build and its arithmetic, launch checks, and the sanitizers."""

import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpucoco.backend import backend_for, source
from gpucoco.backend.cuda import COMPILE_OPTIONS
from gpucoco.backend.signature import kernel_signature

ROOT = Path(__file__).parents[1]
KERNEL_FILES = sorted({source.kernel(name).file for name in source.kernel_names()})
ADDED_BY_CUPY = ("--device-as-default-execution-space", "-ftz=true")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC or GCC's sanitizers")


def test_installed_kernels_are_current():
    """The library is built in the step that installs these copies, so if they are current then so is it."""
    for path in (ROOT / "cuda_kernels").rglob("*.*"):
        installed = source.FILES.joinpath(*path.relative_to(ROOT / "cuda_kernels").parts)
        assert installed.read_bytes() == path.read_bytes(), f"{path.name} has changed: install the package again"


def compile_with_nvrtc(code, architecture, options=COMPILE_OPTIONS):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernels.cu", 0, [], [])
    flags = [flag.encode() for flag in (*options, *ADDED_BY_CUPY, f"-arch={architecture}", "--ptxas-options=-v")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)

    def fetch(what):
        text = b" " * getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.decode()

    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, fetch("ProgramLog")
    # A kernel that needs more than the default stack makes the driver take hundreds of MB at its first launch.
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", fetch("ProgramLog")))) <= 1024
    return fetch("PTX")


def inexact_instructions(ptx):
    """Fused or flushed arithmetic, and float64 arithmetic without .rn, which the assembler would be free to fuse."""
    return set(re.findall(r"\b(?:(?:fma|mad)\.\S*f(?:32|64)|\w+\.\S*(?:ftz|approx)\S*|(?:add|sub|mul)\.f64)", ptx))


@linux_only
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("file", KERNEL_FILES)
def test_nvrtc_builds_exact_arithmetic(file, architecture):
    ptx = compile_with_nvrtc(source.translation_unit(file), architecture)
    assert not inexact_instructions(ptx)
    for name in source.kernel_names():
        if source.kernel(name).file == file:  # What the launcher packs must be what the GPU build expects.
            declared = re.search(rf"\.entry {name}\((.*?)\)", ptx, re.DOTALL)[1].split(",")[1:]
            sizes = [int(size[1]) if (size := re.search(r"\[(\d+)\]", entry)) else 8 for entry in declared]
            assert sizes == list(map(struct.calcsize, kernel_signature(name).formats))


@linux_only
def test_the_arithmetic_check_sees_fusing_and_flushing():
    assert inexact_instructions(
        compile_with_nvrtc(source.translation_unit("geometry/boxes.cu"), "sm_90", ["--std=c++17"])
    )
    widen = 'extern "C" __global__ void widen(const float* a, double* b) { *b = *a; }'
    assert inexact_instructions(compile_with_nvrtc(widen, "sm_90"))


def test_launches_are_checked(device):
    backend = backend_for(device)
    with backend.active():
        right = {"order": backend.zeros(4, np.int32), "first_id": 1, "id": backend.empty(4, np.int64)}
        foreign = backend_for("cpu").empty(4, np.int64)
        foreign.device = "cuda:99"
        for changes, message in (
            ({"ids": right["id"]}, "has no parameter ids"),
            ({"id": None}, r"number_rows.id takes i64\* .* not NoneType"),
            ({"first_id": None}, "a number is wrong"),
            ({"id": right["order"]}, r"number_rows.id takes i64\*"),
            ({"id": foreign}, "cuda:99"),
            ({"order": np.zeros(4, np.int32)}, "not ndarray"),
        ):
            with pytest.raises(TypeError, match=message):
                backend.launch("number_rows", 4, **right | changes)


def test_packed_structs_are_checked(device):
    backend = backend_for(device)
    with backend.active():
        columns = {"labels": backend.zeros(4, np.int32), "indices": backend.empty(4, np.int32)}
        numbers = {"buckets": 0, "lowest": 0, "shift": 0, "otherwise": 7}
        id_map = backend.pack("IdMap", **numbers)
        backend.launch("relabel", 4, map=id_map, **columns)
        assert backend.download(columns["indices"]).tolist() == [7] * 4
        with pytest.raises(TypeError, match=r"IdMap.ids takes i64\*"):
            backend.pack("IdMap", ids=columns["labels"], **numbers)
        with pytest.raises(TypeError, match=r"takes IdMap on .* not Packed of Column"):
            backend.launch("relabel", 4, map=columns["labels"].view().column(), **columns)
        id_map.device = "cuda:99"
        with pytest.raises(TypeError, match="cuda:99"):
            backend.launch("relabel", 4, map=id_map, **columns)


def test_enums_are_read_as_the_compiler_reads_them():
    assert source.read_enum("A = 0x10, B, C = 1 << 3, D = -1, E") == {"A": 16, "B": 17, "C": 8, "D": -1, "E": 0}


@pytest.mark.parametrize("text", ["A = 010", "A = B", "A = 1 | 2", "A = 2 * 3", "A = ~0"])
def test_other_enum_values_are_refused(text):
    with pytest.raises(SyntaxError):
        source.read_enum(text)


@pytest.mark.parametrize("text", ["i64 a, b", "i64 a[3]", "i64 a = 1", "const i32** a", "unsigned int a", "i64& a"])
def test_other_declarations_are_refused(text):
    with pytest.raises(SyntaxError):
        source.read_fields(text, ";")


@pytest.mark.emulated  # It takes the same tools as the emulated GPU, and so is no core test.
def test_kernels_under_the_sanitizers(tmp_path):
    """Builds the kernels with the address and undefined-behaviour sanitizers, and runs the tests marked for that."""
    package = tmp_path / "gpucoco_kernels"
    shutil.copytree(ROOT / "cuda_kernels", package)
    (package / "__init__.py").touch()
    (package / "all_kernels.inc").write_text("".join(f'#include "{file}"\n' for file in KERNEL_FILES))
    flags = "-std=c++20 -O1 -g -shared -fPIC -pthread -ffp-contract=off -fno-strict-aliasing -fno-sanitize-recover=all"
    sanitizers = "-fsanitize=address,undefined,float-cast-overflow"
    build = [
        "g++",
        *flags.split(),
        sanitizers,
        f"-I{package}",
        package / "host/library.cpp",
        "-o",
        package / "libkernels.so",
    ]
    subprocess.run(build, check=True)
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # The package is imported by its path, ahead of any import hook of an editable install.
    start = (
        "import importlib.util as u, sys, pytest\n"
        f"spec = u.spec_from_file_location('gpucoco_kernels', {str(package / '__init__.py')!r})\n"
        "sys.modules[spec.name] = u.module_from_spec(spec)\n"
        "sys.modules['torch'] = sys.modules['cupy'] = None\n"
        "sys.exit(pytest.main(['-x', '-q', '-s', '-p', 'no:cacheprovider', '--cpu-only', '-m', 'kernels']))"
    )
    environment = {**os.environ, "LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": "detect_leaks=0"}
    run = subprocess.run([sys.executable, "-c", start], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-6000:]
    assert " passed" in run.stdout
