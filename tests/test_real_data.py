"""Public data through the command line, against the figures of pycocotools and lvis."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpucoco.cli import main
from tests.oracle import assert_same_bits


@pytest.fixture
def runs(real_data):
    """Each folder's arguments and figures. The protocol is left for the command to tell from the files."""
    found = []
    for path in sorted(real_data.glob("*/expect.json")):
        expected = json.loads(path.read_text())
        files = [str(path.with_name(name)) for name in ("gt.json", "dt.json")]
        found.append((["eval", *files, "--iou-type", expected["iou_type"], "--json"], expected["stats"]))
    assert found
    return found


def test_every_folder_gives_its_figures(device, runs, as_recorded, capsys):
    for arguments, expected in runs:
        assert main([*arguments, "--device", device]) == 0
        assert_same_bits(json.loads(capsys.readouterr().out)["stats"], expected)


@pytest.mark.emulated
@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.3.0", reason="the figures were summed by NumPy 2.3")
def test_every_folder_gives_its_figures_through_the_emulated_command(runs):
    """Each run is a process of its own, with no context, an empty pool and the item sizes of a card."""
    for arguments, expected in runs:
        command = [sys.executable, "-m", "tests.emulated_gpu", *arguments, "--device", "cuda"]
        run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        assert_same_bits(json.loads(run.stdout)["stats"], expected)
