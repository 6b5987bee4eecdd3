"""The command's progress bar."""

import io
import json
import sys

import pytest

from gpucoco.cli import main, outputs
from gpucoco.io import json_chunks
from tests.untidy import Files


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """As they stand on the screen, where a carriage return starts overwriting."""
        lines = []
        for written in self.getvalue().split("\n"):
            line = ""
            for part in written.split("\r"):
                line = part + line[len(part) :]
            lines.append(line.rstrip())
        return lines


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(json_chunks, "CHUNK_BYTES", 500)
    monkeypatch.setattr(outputs, "REDRAW_SECONDS", 0)

    def run(files, stdout, stderr, quiet_seconds=0):
        for name, content in zip(("gt.json", "dt.json"), files.contents(), strict=True):
            (tmp_path / name).write_bytes(content)
        monkeypatch.setattr(outputs, "QUIET_SECONDS", quiet_seconds)
        monkeypatch.setattr(sys, "stdout", stdout)
        monkeypatch.setattr(sys, "stderr", stderr)
        return main(["eval", "gt.json", "dt.json", "--json"])

    return run


def test_it_goes_to_stderr_and_leaves_nothing(run):
    assert run(Files("bbox"), out := io.StringIO(), err := Terminal()) == 0
    assert "read results 100%" in err.getvalue()
    assert err.lines() == [""]
    assert len(json.loads(out.getvalue())["stats"]) == 12


def test_it_makes_way_for_figures_warnings_and_errors(run):
    files = Files("bbox").set("annotations", "image_id", 99, slice(1))
    assert run(files, screen := Terminal(), screen) == 0
    assert [line[:9] for line in screen.lines()] == ["gpucoco: ", '{"stats":', ""]
    assert run(files.set("results", "score", None, slice(40, 41)), screen := Terminal(), screen) == 1
    assert [line[:14] for line in screen.lines()] == ["gpucoco: warni", "gpucoco: error", ""]


def test_short_runs_and_logs_get_none(run):
    for err, quiet_seconds in ((Terminal(), 60), (io.StringIO(), 0)):
        assert run(Files("bbox"), io.StringIO(), err, quiet_seconds) == 0
        assert err.getvalue() == ""
