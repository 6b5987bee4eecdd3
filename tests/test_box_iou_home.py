"""Box IoU has one home, so that all that is shown or counted agrees with the matching to the bit."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The side of an intersection, in any spelling: the lesser of two ends minus the greater of two starts.
OVERLAP = re.compile(r"min\w*\([^\n]*\)\s*-\s*[\w.]*max\w*\(")


def files_with(pattern, folder, names):
    paths = (path for path in (ROOT / folder).rglob(names) if re.search(pattern, path.read_text("utf-8")))
    return [path.relative_to(ROOT).as_posix() for path in paths]


def test_only_one_header_intersects_boxes():
    assert files_with(r"DEVICE \w+ box_iou\(", "cuda_kernels", "*.cu*") == ["cuda_kernels/common/boxes.cuh"]
    assert files_with(OVERLAP, "cuda_kernels", "*.cu*") == ["cuda_kernels/common/boxes.cuh"]
    assert not files_with(OVERLAP, "gpucoco", "*.py")
