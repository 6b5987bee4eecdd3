"""An integration refuses a release of its framework whose figures it is not known to give."""

import pytest

from gpucoco import InvalidConfig
from gpucoco.integrations import versions


@pytest.fixture
def check(monkeypatch):
    """pytest plays the framework."""
    monkeypatch.setitem(versions.SUPPORTED, "pytest", ("8.4.176", "8.5"))

    def run(installed):
        monkeypatch.setattr(pytest, "__version__", installed)
        return versions.check_version("pytest")

    return run


@pytest.mark.parametrize("installed", ["8.4.176", "8.4.176.dev0", "8.4.1000+local"])
def test_within_the_range(check, installed):
    assert check(installed) is None


@pytest.mark.parametrize("installed", ["8.4.175", "8.4.39", "8.5.0rc1", "9"])
def test_outside_it(check, installed):
    with pytest.raises(InvalidConfig, match=rf"{installed} is installed.*'pytest>=8.4.176,<8.5'"):
        check(installed)
