"""Builds a wheel for each platform, and runs the core tests on it: `python tests/platforms.py [NAME...]`.

It runs on Linux, with micromamba on PATH and the `release` extra installed. Wine needs an x86-64 machine. Each Python
comes from conda-forge and is kept in build/platforms. A platform that needs Debian packages names them if they are
missing. Options that are not known here go to pytest.
"""

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "platforms"
MACHINE = os.uname().machine
ZIG = sys.executable, "-m", "ziglang", "c++", "-target"  # It brings Clang, libc++ and each system's headers.


@dataclass(frozen=True)
class Toolchain:
    wheel_tag: str
    compiler: tuple[str, ...] = ("g++",)
    system: str | None = None  # This is CMake's name for the target, if that is another machine.


@dataclass(frozen=True)
class Platform:
    toolchain: Toolchain
    python: str | None = None  # Without one the wheel is only built.
    conda_platform: str = "linux-64" if MACHINE == "x86_64" else f"linux-{MACHINE}"
    uv_platform: str = f"{MACHINE}-manylinux_2_40"
    executable: str = "bin/python"
    emulator: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    pins: tuple[str, ...] = ()
    debian_packages: str = ""
    selection: tuple[str, ...] = ()  # These are options for pytest.


def lowest_versions():
    """The least release of each dependency that the package admits."""
    plain = [line for line in importlib.metadata.requires("gpucoco") if "extra ==" not in line]
    return tuple(line.replace(">=", "==", 1) for line in plain)


def on_macos(zig_target, wheel_tag):
    """Nothing emulates macOS, but the platform "clang" runs what the same compiler and library make for Linux."""
    return Platform(Toolchain(wheel_tag, (*ZIG, zig_target), "Darwin"))


LINUX = Toolchain(f"linux_{MACHINE}")
PLATFORMS = {
    "oldest": Platform(LINUX, "3.10", pins=lowest_versions()),
    "numpy1": Platform(LINUX, "3.12", pins=("numpy==1.26.4",)),  # Everything else is as new as pip would take it.
    "newest": Platform(LINUX, "3.14"),
    "clang": Platform(Toolchain(LINUX.wheel_tag, (*ZIG, f"{MACHINE}-linux-gnu.2.17")), "3.13"),
    "windows": Platform(
        Toolchain("win_amd64", ("x86_64-w64-mingw32-g++-posix",), "Windows"),
        "3.11",  # From 3.12 on, the platform module makes a call that Wine 8 lacks.
        conda_platform="win-64",
        uv_platform="x86_64-pc-windows-msvc",
        executable="python.exe",
        emulator=("wine",),
        # Wine's own C runtime lacks functions that NumPy calls, so the one that comes with Python is preferred.
        environment={"WINEPREFIX": str(HOME / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "ucrtbase=n,b"},
        debian_packages="g++-mingw-w64-x86-64-posix wine wine64",
    ),
    "aarch64": Platform(
        Toolchain("linux_aarch64", ("aarch64-linux-gnu-g++",), "Linux"),
        "3.12",
        conda_platform="linux-aarch64",
        uv_platform="aarch64-manylinux_2_28",
        emulator=("qemu-aarch64-static", "-L", "/usr/aarch64-linux-gnu"),
        debian_packages="g++-aarch64-linux-gnu qemu-user-static",
        selection=("-m", "kernels", "-k", "not import_loads"),  # QEMU is slow, and starts no second Python.
    ),
    "macos-arm64": on_macos("aarch64-macos.12.0", "macosx_12_0_arm64"),
    "macos-x86_64": on_macos("x86_64-macos.12.0", "macosx_12_0_x86_64"),
}


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, **options)


def tool(name, *arguments, **options):
    """Runs a program of the `release` extra. auditwheel looks for patchelf on PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return run(sys.executable, "-m", name, *arguments, env=os.environ | {"PATH": path}, **options)


def build_wheel(name, toolchain):
    """Builds from a source distribution, which proves that whole too. On this machine auditwheel checks and tags it."""
    folder = HOME / "wheels" / name
    shutil.rmtree(folder, ignore_errors=True)
    settings = [f"wheel.tags=py3-none-{toolchain.wheel_tag}"]
    defines = {"CMAKE_CXX_COMPILER": ";".join(toolchain.compiler)}
    if toolchain.system:
        defines["CMAKE_SYSTEM_NAME"] = toolchain.system
    settings += [f"cmake.define.{variable}={value}" for variable, value in defines.items()]
    tool(
        "build",
        "--quiet",
        "--quiet",
        "--outdir",
        folder,
        *(f"--config-setting={setting}" for setting in settings),
        ROOT,
    )
    (wheel,) = folder.glob("*.whl")
    if not toolchain.system:
        tool("auditwheel", "repair", "--wheel-dir", folder / "audited", wheel)
        (wheel,) = (folder / "audited").glob("*manylinux*.whl")
    return wheel


def relay(*command, **options):
    """Runs a platform's Python through pipes, since under Wine it cannot start with a file as a standard stream."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, bufsize=0, **options) as process:
        while written := process.stdout.read(4096):
            sys.stdout.buffer.write(written)
            sys.stdout.flush()
    if process.returncode:
        sys.exit(process.returncode)


def site_packages(platform, prefix):
    return prefix / ("Lib" if platform.conda_platform == "win-64" else f"lib/python{platform.python}") / "site-packages"


def install(platform, prefix, *requirements):
    """Only wheels may be installed, so nothing is compiled."""
    target = ["--target", site_packages(platform, prefix)]
    target += ["--python-platform", platform.uv_platform, "--python-version", platform.python]
    options = ["--quiet", "--only-binary", ":all:", "--reinstall-package", "gpucoco"]
    tool("uv", "pip", "install", *options, *target, *requirements, *platform.pins)


def check(name, wheel, for_pytest):
    platform = PLATFORMS[name]
    prefix = HOME / name
    if not prefix.exists():
        wanted = ["--channel", "conda-forge", "--platform", platform.conda_platform, f"python={platform.python}"]
        run("micromamba", "create", "--quiet", "--yes", "--prefix", prefix, *wanted)
    python = [*map(shutil.which, platform.emulator[:1]), *platform.emulator[1:], prefix / platform.executable]
    environment = os.environ | platform.environment

    # First the main job, as a user has it: away from the source, with no compiler on PATH.
    install(platform, prefix, wheel)
    relay(*python, "-m", "gpucoco", "demo", cwd=HOME, env=environment | {"PATH": str(prefix / "bin")})

    # The tests run on a copy of the tree, in which the wheel's package takes the place of the source.
    install(platform, prefix, f"{wheel}[test-core]")
    copy = HOME / f"{name}-tests"
    shutil.rmtree(copy, ignore_errors=True)
    left_out = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "gpucoco", "gpucoco_kernels", "wheels")
    shutil.copytree(ROOT, copy, ignore=left_out)
    shutil.copytree(site_packages(platform, prefix) / "gpucoco", copy / "gpucoco")
    environment.setdefault("GPUCOCO_SHARED", str(ROOT.parent / "shared"))
    relay(*python, "-m", "pytest", "--cpu-only", *platform.selection, *for_pytest, cwd=copy, env=environment)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(PLATFORMS)}; all by default")
    parser.add_argument("--build-only", action="store_true", help="build the wheels and run nothing")
    arguments, for_pytest = parser.parse_known_args()
    if unknown := set(arguments.names) - set(PLATFORMS):
        parser.error(f"no such platform: {', '.join(sorted(unknown))}")

    wheels = {}
    for name in arguments.names or PLATFORMS:
        platform = PLATFORMS[name]
        programs = [platform.toolchain.compiler[0], *platform.emulator[: not arguments.build_only]]
        if not all(map(shutil.which, programs)):
            parser.error(f"{name} needs {' and '.join(programs)}; on Debian, install {platform.debian_packages}")
        if platform.toolchain not in wheels:
            wheels[platform.toolchain] = build_wheel(name, platform.toolchain)
        print(f"{name}: {wheels[platform.toolchain].name}", flush=True)
        if platform.python and not arguments.build_only:
            check(name, wheels[platform.toolchain], for_pytest)


if __name__ == "__main__":
    main()
