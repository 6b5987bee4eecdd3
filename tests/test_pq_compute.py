"""The drop-in for panopticapi."""

import json
import subprocess
import sys

import numpy as np
import pytest

from gpucoco.compat import pq_compute
from tests.label_map_scenes import CATEGORIES, panoptic_scene, write_panoptic


@pytest.mark.parametrize("seed", range(3))
def test_pq_compute(tmp_path, capsys, seed):
    """Cityscapes' copy of panopticapi is the oracle."""
    oracle = pytest.importorskip("cityscapesscripts.evaluation.evalPanopticSemanticLabeling")
    annotations = write_panoptic(tmp_path, *panoptic_scene(seed))
    categories = {each["id"]: each for each in [*CATEGORIES, {"id": 50, "isthing": 0}]}
    (tmp_path / "gt.json").write_text(json.dumps({"annotations": annotations[0], "categories": [*categories.values()]}))
    folders = tmp_path / "gt", tmp_path / "dt"
    results = pq_compute(str(tmp_path / "gt.json"), tmp_path / "dt.json", *folders[: 2 * seed], parity="strict")
    printed = capsys.readouterr().out.splitlines()
    stat = oracle.pq_compute_single_core(0, [*zip(*annotations, strict=True)], *folders, categories)
    assert results == oracle.average_pq(stat, categories)
    assert printed[2].split() == ["All", "|", *(f"{100 * results['All'][q]:.1f}" for q in ("pq", "sq", "rq")), "5"]


def test_pq_compute_mends_a_stale_area(tmp_path):
    side = [(np.ones((2, 5), int), [{"id": 1, "category_id": 7, "iscrowd": 0, "area": 1}])]
    write_panoptic(tmp_path, side, side)
    files = tmp_path / "gt.json", tmp_path / "dt.json"
    assert pq_compute(*files)["All"] == {"pq": 1, "sq": 1, "rq": 1, "n": 1}
    assert pq_compute(*files, parity="strict")["All"]["pq"] == 10


def test_install_as_panopticapi():
    program = (
        "from gpucoco import compat; compat.install(panopticapi=True);"
        "from panopticapi.evaluation import pq_compute; assert pq_compute is compat.pq_compute"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
