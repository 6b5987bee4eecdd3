"""The oldest release that is accepted gives its own results too."""

import pytest

from gpucoco.integrations.versions import SUPPORTED
from tests.frameworks.ultralytics import loop, test_semantic
from tests.frameworks.ultralytics import test_ultralytics as newest

_uninstalled_afterwards = newest._uninstalled_afterwards
test_validation = newest.test_validation
test_semantic_validation = test_semantic.test_validation
test_a_real_training = newest.test_a_real_training_resumes_and_its_checkpoints_need_no_gpucoco


def test_this_is_the_oldest_release():
    assert newest.ultralytics.__version__ == SUPPORTED["ultralytics"][0]


@pytest.mark.parametrize("task", ["segment", "obb"])
def test_plots(task, tmp_path):
    assert newest.validate(task, tmp_path, plots=True).confusion_matrix.matrix.sum() > len(loop.TARGET)
