"""Runs each framework's tests in an environment of its own: `python tests/frameworks/run.py [NAME...]`.

Start it with the Python that runs the other tests. Each folder here is one framework, and holds its tests and a
`requirements.txt`. An optional `requirements-no-deps.txt` lists packages whose own requirements are to be left out.
The environments are kept in build/frameworks. They see the starting Python's packages behind their own, so that torch
is installed again only where a framework needs another version. Options that are not known here go to pytest.
"""

import argparse
import os
import site
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
ALL_SKIPPED = 5  # pytest's exit status for a framework that is not on PyPI and has not been installed.

# No framework may report its use, look for updates, download or install anything while it is tested.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "WANDB_MODE": "disabled",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}


def install(name: str) -> Path:
    """Makes or updates a framework's environment, and returns its Python."""
    home = ROOT / "build" / "frameworks" / name
    python = home / "bin" / "python"
    if not python.exists():
        venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "shared.pth").write_text(
        "".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages())
    )
    for file, options in [("requirements.txt", []), ("requirements-no-deps.txt", ["--no-deps"])]:
        if (HERE / name / file).exists():
            pip = [
                python,
                "-m",
                "pip",
                "install",
                "--quiet",
                "--quiet",
                "--no-warn-conflicts",
                "--no-compile",
                *options,
            ]
            subprocess.run([*pip, "-r", HERE / name / file], check=True, env=os.environ | OFFLINE)
    return python


def main() -> int:
    known = sorted(file.parent.name for file in HERE.glob("*/requirements.txt"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--install-only", action="store_true", help="make the environments and run nothing")
    arguments, for_pytest = parser.parse_known_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no such framework: {', '.join(sorted(unknown))}")

    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # A shared package's pytest plugin may be missing from the older release that a framework puts before it.
    environment = os.environ | OFFLINE | {"PYTHONPATH": search_path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    failed = []
    for name in arguments.names or known:
        start = time.monotonic()
        python = install(name)
        print(f"{name}: installed in {time.monotonic() - start:.0f} s", flush=True)
        command = [python, "-m", "pytest", "--cpu-only", HERE / name, *for_pytest]
        status = 0 if arguments.install_only else subprocess.run(command, cwd=ROOT, env=environment).returncode
        if status not in (0, ALL_SKIPPED):
            failed.append(name)
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
