"""mmpose's own metrics give the same figures, to the last digit, after `install(xtcocotools=True)`."""

import subprocess
import sys

from tests.frameworks import replay
from tests.frameworks.mmpose.loop import CASES


def test_every_figure_that_is_printed_or_returned(tmp_path):
    def lines(*arguments):
        command = [sys.executable, "-m", "tests.frameworks.mmpose.loop", tmp_path, *arguments]
        return replay.figure_lines(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)

    expected = lines()
    assert sum(line.startswith("|") for line in expected) == len(CASES)
    assert lines("install") == expected
