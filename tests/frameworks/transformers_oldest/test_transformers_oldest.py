"""The oldest release that is accepted gives its own figures too."""

import transformers

from gpucoco.integrations.versions import SUPPORTED
from tests.frameworks.transformers import test_transformers as newest

test_every_epoch = newest.test_every_epoch
test_short_last_batches = newest.test_short_last_batches
test_each_processor_keeps_the_same_detections = newest.test_each_processor_keeps_the_same_detections
test_instance_masks = newest.test_instance_masks


def test_it_is_the_oldest():
    assert transformers.__version__ == f"{SUPPORTED['transformers'][0]}.0"
