"""A program loads only what it needs."""

import os
import subprocess
import sys

import pytest

import gpucoco


def loaded_by(code, **environment):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return set(run.stdout.splitlines()[-1].split())


def test_every_public_name_and_submodule_is_found():
    assert all(getattr(gpucoco, name).__name__ == name for name in gpucoco.__all__)
    assert set(gpucoco.__all__) <= set(dir(gpucoco))
    assert "gpucoco.profiling" in loaded_by("import gpucoco; gpucoco.profiling.time_stages")
    assert not hasattr(gpucoco, "nothing")


def test_the_command_on_two_json_files(tmp_path):
    pytest.importorskip("tests.manual").write_files(tmp_path)
    arguments = ["eval", str(tmp_path / "gt.json"), str(tmp_path / "dt.json")]
    loaded = loaded_by(f"from gpucoco.__main__ import run; sys.argv[1:] = {arguments}; assert run() == 0")
    unneeded = {"PIL", "nvtx", "yaml", "lxml", "pyarrow", "gpucoco.io.formats", "gpucoco.label_maps", "gpucoco.report"}
    assert "gpucoco.evaluator" in loaded
    unneeded |= {
        f"gpucoco.{name}" for name in ("backend.cuda", "geometry.masks.dense", "analysis.errors", "comparison")
    }
    assert not loaded & unneeded


@pytest.mark.skipif(sys.platform == "darwin", reason="NVTX has no build for macOS")
def test_nvtx_is_loaded_under_a_profiler(tmp_path):
    code = "import gpucoco; gpucoco.StreamingEvaluator().snapshot()"
    assert "nvtx" in loaded_by(code, NVTX_INJECTION64_PATH=str(tmp_path / "profiler.so"))
