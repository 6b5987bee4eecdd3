"""The callback in the oldest release that is accepted. tests/test_logging.py has it in the newest."""

import importlib

import pytest

from gpucoco.integrations.versions import SUPPORTED
from tests import test_logging as newest

test_the_callback_in_a_training = newest.test_the_callback_in_a_training


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_it_is_the_oldest(package):
    assert importlib.import_module(package).__version__ == f"{SUPPORTED[package][0]}.0"
