"""`gpucoco doctor`, and the version."""

import importlib.metadata
import sys

import numpy as np
import pytest

import gpucoco
from gpucoco import doctor
from gpucoco.backend import backend_for, source
from gpucoco.backend.cuda import CudaBackend
from gpucoco.cli import main
from gpucoco.doctor import TorchBuild, advice, find_torch


def examined(capsys, *options):
    """The exit status, the findings by topic, and what went to stderr."""
    status = main(["doctor", *options])
    printed = capsys.readouterr()
    return status, dict(line.split(maxsplit=1) for line in printed.out.splitlines()), printed.err


@pytest.fixture
def without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(doctor, "find_torch", TorchBuild)


def test_the_version_is_the_installed_one(capsys):
    assert gpucoco.__version__ == importlib.metadata.version("gpucoco")
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"gpucoco {gpucoco.__version__}\n"


def test_the_example_has_matches_and_misses_of_every_type():
    bits = doctor.score_example(np.asarray, "cpu")
    for iou_type in ("bbox", "segm", "keypoints"):
        assert 0.05 < np.frombuffer(bits[f"{iou_type} stats"])[0] < 0.95


def test_a_machine_without_a_gpu_is_healthy(without_cupy, capsys):
    status, findings, errors = examined(capsys)
    assert (status, errors) == (0, "")
    assert "needs CuPy" in findings["GPU"]
    assert findings["Device"].startswith("the CPU")


@pytest.mark.parametrize(("device", "cause"), [("cuda", "needs CuPy"), ("gpu", "--device is 'gpu'")])
def test_a_device_that_is_named_must_work(without_cupy, capsys, device, cause):
    status, _, errors = examined(capsys, "--device", device)
    assert status == 1
    assert cause in errors


def test_a_gpu_that_only_torch_can_use_is_a_failure(without_cupy, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "find_torch", lambda: TorchBuild("2.5.1", "12.4", "cuda"))
    status, findings, errors = examined(capsys)
    assert status == 1
    assert '".[cuda12]"' in findings["torch"]
    assert "copied to the host" in findings["Tensors"]
    assert "torch has a GPU" in errors


@pytest.mark.parametrize("kind", ["mps", "xpu", "rocm"])
def test_another_makers_accelerator_is_healthy_and_needs_no_extra(monkeypatch, capsys, kind):
    torch = pytest.importorskip("torch")
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "6.2" if kind == "rocm" else None)
    for name, module in {"mps": torch.backends.mps, "xpu": torch.xpu, "rocm": torch.cuda}.items():
        monkeypatch.setattr(module, "is_available", lambda name=name: name == kind)
    status, findings, errors = examined(capsys)
    assert (status, errors) == (0, "")
    assert findings["Tensors"].startswith(f"those on {kind} are copied to the host")
    assert "install" not in " ".join(findings.values()).lower()


@pytest.mark.parametrize(
    ("cuda", "words"),
    [("12.1", '".[cuda12]"'), ("13.0", '".[cuda13]"'), ("11.8", "No extra suits"), (None, "needs no CUDA extra")],
)
def test_the_extra_follows_torch(cuda, words):
    assert words in advice(TorchBuild("2.4.0", cuda))


def test_the_real_torch_is_found():
    torch = pytest.importorskip("torch")
    assert find_torch()[:2] == (torch.__version__, torch.version.cuda)


def test_an_absent_torch_is_told_from_a_broken_one(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert find_torch().problem == "not installed"
    (tmp_path / "torch.py").write_text("import a_library_that_torch_needs")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["torch"]
    assert "cannot be imported" in find_torch().problem
    sys.modules["torch"] = None


def test_a_gpu_is_compiled_for_and_checked(cuda, capsys):
    status, findings, errors = examined(capsys)
    assert (status, errors) == (0, "")
    assert findings["Kernels"].startswith(f"{len(source.kernel_names())} are compiled")
    assert "bit for bit" in findings["Check"]
    assert findings["Device"].startswith("cuda:0")


def test_a_gpu_that_gives_other_bits_is_a_failure(cuda, monkeypatch, capsys):
    launch = CudaBackend.launch_packed
    monkeypatch.setattr(CudaBackend, "compile_all", lambda self: 0)
    monkeypatch.setattr(
        CudaBackend,
        "launch_packed",
        lambda self, kernel, items, *rest: launch(self, kernel, items * (kernel != "count_ground_truth"), *rest),
    )
    status, findings, errors = examined(capsys)
    assert status == 1
    assert "cuda:0 and the CPU differ in bbox stats" in errors
    assert "Check" not in findings


def test_a_cupy_that_sorts_wrongly_is_refused(cuda, monkeypatch):
    monkeypatch.setattr(sys.modules["cupy"], "__version__", "14.0.1")
    with pytest.raises(gpucoco.DeviceUnavailable, match=r"CuPy 14\.1 or later, not 14\.0\.1"):
        backend_for("cuda")
