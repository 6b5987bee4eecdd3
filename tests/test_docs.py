"""Runs the ```python blocks of each page, in order, beside a small gt.json and dt.json."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpucoco import synthetic

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    if re.search(r"import .*(torch|gpucoco\.distributed)|from .*torch", code_of(page)):
        pytest.importorskip("torchmetrics")
    shape = synthetic.Shape(images=30, categories=4, objects_per_image=5, detections_per_image=20)
    objects, found = synthetic.generate(shape)
    (tmp_path / "gt.json").write_text(json.dumps(synthetic.as_annotation_file(shape, objects, found)))
    (tmp_path / "dt.json").write_text(json.dumps(synthetic.as_records(found)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    run = subprocess.run(
        [sys.executable, "-c", code_of(page)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
