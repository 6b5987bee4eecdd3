"""The examples run, alone and on two ranks, and their detector learns."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.torchrun import torchrun

pytest.importorskip("torch")
ROOT = Path(__file__).parents[1]


@pytest.fixture
def mpi4py_without_mpi(tmp_path, monkeypatch):
    """The wheel of mpi4py 4.1 installs on a machine with no libmpi, and then behaves like this."""
    for name, text in {
        "mpi4py/__init__.py": "",
        "mpi4py/MPI.py": 'raise RuntimeError("cannot load MPI library")',
        "mpi4py-4.1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: mpi4py\nVersion: 4.1.2\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.usefixtures("mpi4py_without_mpi")
@pytest.mark.parametrize(("device", "ranks"), [("cpu", 1), ("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("script", ["train.py", "train_lightning.py"])
def test_the_detector_learns(script, device, ranks, monkeypatch):
    command = [ROOT / "examples" / script, "--epochs=3", f"--device={device}"]
    if "lightning" in script:
        pytest.importorskip("lightning")
        command.append(f"--devices={ranks}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    printed = torchrun(ranks, *command) if ranks > 1 else subprocess.check_output([sys.executable, *command], text=True)
    *_, last = re.findall(r"epoch 2: AP (\S+)", printed)
    assert float(last) > 0.2
    assert "lightning" in script or "on 101 images" in printed
