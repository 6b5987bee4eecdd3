"""The package's shape: imports run one way, and each kind of decision has one home."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpucoco
from gpucoco.geometry import GEOMETRIES
from gpucoco.geometry.base import Geometry

ROOT = Path(__file__).parents[1]
PACKAGE = Path(gpucoco.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}


def under(*folders):
    return {name: text for name, text in SOURCES.items() if name.startswith(folders)}


def test_imports_run_one_way():
    pytest.importorskip("importlinter")
    program = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_no_modules_form_a_cycle_even_by_late_or_type_checking_imports():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("gpucoco", cache_dir=None)
    for importer, above in (("gpucoco.data.dataset", "gpucoco.io"), ("gpucoco.showing", "gpucoco")):
        for imported in graph.find_modules_directly_imported_by(importer):
            if imported.startswith(above):
                graph.remove_import(importer=importer, imported=imported)
    cycles = [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(importer=imported, imported=module)
    ]
    assert not cycles


def test_protocols_are_data_and_launch_nothing():
    assert {type(protocol) for protocol in gpucoco.protocols.PROTOCOLS.values()} == {gpucoco.protocols.Protocol}
    assert not [name for name, text in under("protocols/").items() if re.search(r"\bBackend\b|\.launch|upload", text)]


def test_the_state_manager_knows_nothing_of_scores_or_boxes():
    names = {"score", "box", "category", "detections", "objects", "ious", "matched"}
    for name, text in under("state/").items():
        assert not names & {node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)}, name


def questions_about_the_geometry(text):
    """The lines that branch on an IoU type's name, or on any attribute or class of a geometry."""
    attributes = Geometry.__annotations__.keys()
    classes = {geometry.__name__ for geometry in GEOMETRIES.values()}

    def is_attribute(node):
        return isinstance(node, ast.Attribute) and node.attr in attributes and "geometry" in ast.unparse(node.value)

    def is_literal(node):
        return all(isinstance(each, ast.Constant) for each in getattr(node, "elts", [node]))

    for node in ast.walk(ast.parse(text)):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        names_a_type = any(ast.unparse(side).endswith("iou_type") or is_attribute(side) for side in sides)
        compared = names_a_type and any(is_literal(side) and ast.unparse(side) != "None" for side in sides)
        tested = getattr(node, "test", None)
        tested = tested.operand if isinstance(tested, ast.UnaryOp) else tested
        asks_its_class = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        if (
            compared
            or is_attribute(tested)
            or (asks_its_class and classes & set(re.findall(r"\w+", ast.unparse(node))))
        ):
            yield node.lineno


@pytest.mark.parametrize(
    "question",
    [
        'if params.iou_type == "segm": pass',
        'x = spec.geometry.column in ("masks", "boxes")',
        "x = geometry.area_share != 1",
        "x = 1 if not params.geometry.default_sigmas else 2",
        "isinstance(geometry, Boxes)",
    ],
)
def test_each_way_to_ask_is_noticed(question):
    assert list(questions_about_the_geometry(question)) == [1]


def test_nothing_outside_geometry_asks_which_it_has():
    """torchmetrics and the frameworks name IoU types in their own interfaces, and so their stand-ins must too."""
    others = SOURCES.keys() - under("geometry/", "torch/", "integrations/").keys()
    assert not [f"{name}:{line}" for name in sorted(others) for line in questions_about_the_geometry(SOURCES[name])]
