"""The manual is true: its samples run, its links lead somewhere, and its references list what the code has."""

import collections
import os
import re
import shlex
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

import gpucoco
from gpucoco.cli import main

pytest.importorskip("griffe")
pytest.importorskip("markdown_it")

from docs import make_api
from tests import manual
from tests.manual import PAGES, ROOT, samples

GATES = {"--require", "--fail-on-drop"}  # The generated model need not pass them.

# This runs the program on stdin under its page's name. A sample that warns would teach a mistake.
RUNNER = """
import sys, warnings, gpucoco
from tests.manual import training_names
warnings.simplefilter("error", gpucoco.EvalWarning)
exec(compile(sys.stdin.read(), sys.argv[1], "exec"), training_names())
"""


def each_page(having=manual.tokens):
    return pytest.mark.parametrize("page", [*filter(having, PAGES)], ids=lambda page: page.relative_to(ROOT).as_posix())


def python_of(page):
    return manual.program(sample for sample in samples(page, "python") if not sample.framework)


def commands_of(page):
    """The arguments of each `gpucoco` command in the page's shell samples."""
    scripts = "\n".join(sample.code for sample in samples(page, "sh")).replace("\\\n", "")
    commands = (shlex.split(part, comments=True) for part in re.split(r"\n|&&", scripts))
    return [words[1:] for words in commands if words and re.fullmatch(r"(.*/)?gpucoco", words[0])]


@pytest.fixture(scope="module")
def sample_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    manual.write_files(folder)
    return folder


@pytest.fixture
def run_python(sample_files, tmp_path):
    """Runs Python in this test's own copy of the files."""
    shutil.copytree(sample_files, tmp_path, dirs_exist_ok=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONUTF8": "1"}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "encoding": "utf-8"}
    return lambda *arguments, stdin="": subprocess.run([sys.executable, *arguments], input=stdin, **options)


# Samples


@each_page(having=python_of)
def test_python_samples_run(page, run_python, sample_files):
    code = python_of(page)
    if re.search(r"(import|from) .*(torch|gpucoco\.distributed)", code):
        pytest.importorskip("torchmetrics")
    run = run_python("-c", RUNNER, str(page), stdin=code)
    assert run.returncode == 0, run.stderr
    if page == ROOT / "README.md":
        expected = gpucoco.evaluate(sample_files / "gt.json", sample_files / "dt.json").metrics["AP"]
        assert re.findall(r"epoch \d: AP (.*)", run.stdout) == [f"{expected:.3f}"] * 3


@each_page(having=commands_of)
def test_commands_run(page, run_python):
    for arguments in commands_of(page):
        run = run_python("-m", "gpucoco", *arguments)
        assert run.returncode in ((0, 3) if GATES & set(arguments) else (0,)), (arguments, run.stderr)
        assert "gpucoco: warning" not in run.stderr, arguments


@each_page(having=samples)
def test_no_sample_goes_unchecked(page):
    for sample in samples(page):
        where = f"{page.name}, line {sample.line}"
        assert sample.language in ("python", "sh", "cuda", "text"), where
        if sample.language == "python" and sample.framework:
            files = (ROOT / "tests/frameworks" / sample.framework).glob("*.py")
            call = re.compile(rf'run_framework_samples\(\s*"{sample.framework}"')
            assert any(call.search(file.read_text(encoding="utf-8")) for file in files), where
        if sample.language == "cuda":
            files = (ROOT / "cuda_kernels").rglob("*.cu*")
            assert any(sample.code in file.read_text(encoding="utf-8") for file in files), where
        if sample.language == "text":
            assert not re.search(r"^(import |from \S+ import |gpucoco (eval|merge|compare))", sample.code, re.M), where


# Links


def inline_tokens(page):
    return [child for token in manual.tokens(page) for child in token.children or ()]


def links_of(page):
    """The path and the anchor of each link and image that stays in the repository."""
    targets = (urlsplit(token.attrs.get("href") or token.attrs.get("src") or "") for token in inline_tokens(page))
    local = (target for target in targets if not target.scheme and (target.path or target.fragment))
    return {((page.parent / unquote(each.path or page.name)).resolve(), each.fragment) for each in local}


def anchors_of(page):
    """GitHub drops a heading's punctuation, joins its words with hyphens, and numbers the repeats."""
    tokens = manual.tokens(page)
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    counts = collections.Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{anchor}-{repeat}" if repeat else anchor for anchor, count in counts.items() for repeat in range(count)}


@each_page()
def test_links_resolve(page):
    links = links_of(page)
    assert [path for path, _ in links if not path.exists()] == []
    anchors = {path: anchors_of(path) for path in {path for path, anchor in links if anchor}}
    assert [f"{path.name}#{anchor}" for path, anchor in links if anchor and anchor not in anchors[path]] == []


@each_page(having=lambda page: page.name != "CHANGELOG.md")
def test_the_files_that_a_page_names_exist(page):
    spans = (token.content for token in inline_tokens(page) if token.type == "code_inline")
    paths = [span for span in spans if re.fullmatch(r"(bench|cuda_kernels|docs|gpucoco|tests)/[\w/.]*", span)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page():
    linked = {path for path, _ in links_of(ROOT / "README.md")}
    assert [page.name for page in (ROOT / "docs").glob("*.md") if page.resolve() not in linked] == []


# References


@pytest.fixture(scope="module")
def reference():
    return make_api.Reference()


def test_the_api_reference_is_current(reference):
    assert reference.page() == make_api.PAGE.read_text(encoding="utf-8"), "run python docs/make_api.py"


def test_every_public_name_is_explained(reference):
    assert list(reference.gaps()) == []
    assert {name for name in gpucoco.__all__ if not name.startswith("_")} <= reference.by_name.keys()


def test_missing_docstrings_are_noticed(tmp_path):
    shutil.copytree(ROOT / "gpucoco", tmp_path / "gpucoco", ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "gpucoco/integrations/rfdetr.py").open("a", encoding="utf-8") as file:
        file.write("def bare(): ...\n")
    (tmp_path / "gpucoco/state/budget.py").write_text(
        'class MemoryBudget:\n "Text."\n limit: int\n def shrink(self): ...\n def grow(self, by): "Text."\n', "utf-8"
    )
    assert [gap.rpartition(".")[2] for gap in make_api.Reference(tmp_path).gaps()] == [
        "limit is not in its class's docstring",
        "shrink has no docstring",
        "grow does not explain its argument by",
        "bare has no docstring",
    ]


def test_the_command_lines_page_has_exactly_its_commands_and_flags(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("NO_COLOR", "1")

    def help_of(*command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    def flags(text):
        return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))

    text = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
    commands = re.findall(r"^ {4}(\w+)", help_of(), re.MULTILINE)
    assert set(re.findall(r"^\| `gpucoco (\w+)", text, re.MULTILINE)) == set(commands)
    assert flags(text) == flags(help_of() + "".join(map(help_of, commands)))
