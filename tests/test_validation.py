"""bench/validate_gpu.py: what it fetches, what it calls passed, and the suite on a machine with nothing optional."""

import fnmatch
import importlib.metadata
import os
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

from bench import __main__ as command
from bench import validate_gpu
from bench.cases import all_cases
from bench.validate_gpu import ROOT, Runner, Step, package_name

tomllib = pytest.importorskip("tomllib")

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]


def write_wheel(folder, name, version="999", needs=()):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")


def test_fetching_takes_what_a_machine_for_deep_learning_lacks(tmp_path, monkeypatch):
    """The real pip chooses among empty wheels in a folder."""
    pytest.importorskip("pip")
    index, wheels = tmp_path / "index", tmp_path / "wheels"
    for line in validate_gpu.requirements():
        pinned = line.partition("==")[2]
        write_wheel(index, package_name(line), pinned or "999", needs=["numpy", "pluggy"])
    for name in ("pluggy", "ninja"):
        write_wheel(index, name)
    write_wheel(wheels, "msgspec", "0.1")
    write_wheel(wheels, "jax")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    assert validate_gpu.fetch(wheels, ["ninja", "lxml"], "3.12") == 0
    fetched = list(map(validate_gpu.package_of, wheels.iterdir()))
    assert fetched.count("msgspec") == 1
    assert {"pycocotools", "hotcoco", "scikit-build-core", "pytest", "pluggy", "ninja", "lxml", "jax"} <= set(fetched)
    required = {package_name(line) for line in DEPENDENCIES if ";" not in line}
    assert required - set(fetched) <= set(validate_gpu.USUALLY_INSTALLED)
    assert not {"numpy", "pyarrow", "polars", "playwright", "matplotlib"} & set(fetched)


@pytest.fixture
def verdict(tmp_path):
    return lambda *arguments, **options: Runner(tmp_path, 100, False).run(Step("step", arguments, **options)).verdict


@pytest.mark.posix
@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ("def test_a(): pass\ndef test_b(): pytest.skip('no data')", "passed"),
        ("def test_a(): pytest.skip('no data')", "skipped"),
        ("pytest.importorskip('no_such_package')\ndef test_a(): pass", "skipped"),
        ("def test_a(): pass\ndef test_b(): assert False", "FAILED"),
        ("import no_such_package", "FAILED"),
    ],
)
def test_tests_that_were_all_skipped_have_not_passed(verdict, tmp_path, tests, expected):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{tests}")
    assert verdict(*PYTEST, tmp_path / "test_it.py") == expected


@pytest.mark.posix
def test_a_benchmark_that_was_skipped_has_not_passed(verdict, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCOCO_SHARED", str(tmp_path))
    assert verdict("-m", "bench", "--device=cpu", "evaluate/real-detr") == "skipped"


@pytest.mark.posix
def test_a_step_that_could_not_run_fails_the_run(verdict):
    assert verdict("-c", "", under=("no-such-sanitizer",)) == "NOT RUN"
    assert verdict("-c", "import time; time.sleep(60)", seconds=0.1) == "TIMED OUT"
    assert verdict("-c", validate_gpu.FIND_THE_PACKAGES, "numpy", "no-such-package") == "FAILED"
    assert verdict("-c", validate_gpu.FIND_THE_PACKAGES, "numpy") == "passed"


@pytest.mark.parametrize("is_rehearsal", [False, True])
def test_the_steps_name_cases_and_files_that_exist(tmp_path, is_rehearsal):
    """A rehearsal takes smaller cases, so it would not notice that one for a card was renamed."""
    steps = [step for group in validate_gpu.checks(tmp_path, is_rehearsal) for step in group]
    benchmarks = [command.make_parser().parse_args(step.arguments[2:]) for step in steps if "bench" in step.arguments]
    assert benchmarks
    for pattern in (pattern for arguments in benchmarks for pattern in arguments.patterns):
        assert fnmatch.filter(all_cases(), pattern), pattern
    file, _, test = validate_gpu.CPU_SANITIZERS.partition("::")
    assert f"def {test}(" in (ROOT / file).read_text(encoding="utf-8")
    assert all((ROOT / file).is_file() for file in (*validate_gpu.TRAINING_TESTS, validate_gpu.REAL_DATA_TESTS))


def with_their_needs(lines):
    """The names of these requirements and of all that they need, without extras."""
    names = set()
    for requirement in map(Requirement, lines):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            needs = importlib.metadata.requires(requirement.name) or ()
            names |= {package_name(requirement.name), *with_their_needs(needs)}
    return names


COLLECT_WITHOUT = """
import sys, pytest
from importlib.machinery import PathFinder
class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in sys.argv[1:] else super().find_spec(name, *rest)
sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider"]))
"""


def test_the_suite_is_collected_with_every_optional_package_hidden():
    """The suite itself needs pytest, Hypothesis, Pillow and its oracle."""
    kept = {"gpucoco", *with_their_needs([*DEPENDENCIES, "pytest", "hypothesis", "pillow", "pycocotools"])}
    owners = importlib.metadata.packages_distributions()
    hidden = [module for module, names in owners.items() if kept.isdisjoint(map(package_name, names))]
    hidden = [module for module in hidden if not (ROOT / module).exists() and module not in sys.stdlib_module_names]
    run = subprocess.run(
        [sys.executable, "-c", COLLECT_WITHOUT, *hidden],
        cwd=ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HYPOTHESIS_NO_PLUGINS": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr
    for file in ("test_inputs", "test_masks", "test_oriented", "test_voc"):
        assert f"tests/{file}.py::" in run.stdout
