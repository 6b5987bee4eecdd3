"""An input with one sensible reading gives the clean one's figures, and any other is refused: by every route."""

import contextlib
import json
import re

import pytest

import gpucoco
from gpucoco.cli import main
from gpucoco.io import json_chunks
from tests.oracle import assert_same_bits, reference
from tests.untidy import CASES, SAVED, Files


def outcome(truth, results, params, warning):
    """The figures, or the refusal without the name of its source."""
    with pytest.warns(gpucoco.EvalWarning, match=warning) if warning else contextlib.nullcontext():
        try:
            return gpucoco.evaluate(truth, results, params).stats.tolist()
        except gpucoco.InvalidAnnotation as error:
            return re.fullmatch(r"(?:ground truth|results): (.*)", str(error))[1]


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path, monkeypatch, capsys):
    case = CASES[name]
    params = gpucoco.Params(iou_type=case.iou_type, max_dets=case.max_dets)
    files = case.change(Files(case.results or case.iou_type))
    contents = files.contents()
    found = outcome(*contents, params, case.warning)
    if case.refusal:
        assert re.search(case.refusal, str(found)), found
    else:
        tidy = case.same_as(Files(case.results or case.iou_type))
        run = reference(tidy.truth, tidy.results, params)
        if 100 not in params.caps and case.max_dets:  # the headline is then at the largest cap
            precision = run.eval["precision"][..., 0, -1]
            run.stats[0] = precision[precision > -1].mean()
        assert not isinstance(found, str), found
        assert_same_bits(found, run.stats)

    if name not in SAVED:
        assert outcome(files.truth, files.results, params, case.warning) == found
        assert files.contents() == contents

    monkeypatch.setattr(json_chunks, "CHUNK_BYTES", 150)
    monkeypatch.chdir(tmp_path)
    for file, content in zip(("gt.json", "dt.json"), contents, strict=True):
        (tmp_path / file).write_bytes(content)
    caps = ",".join(map(str, params.caps))
    status = main(f"eval gt.json dt.json --json --iou-type {case.iou_type} --max-dets {caps}".split())
    out, err = capsys.readouterr()
    if case.refusal:
        assert (status, out) == (1, "")
        message = re.fullmatch(r"gpucoco: error: [gd]t\.json: (.*)\n", err)[1]
        # The cause is in the same words. Advice that names an option gives it as a flag.
        assert message == found or (
            " --" in message.replace("(", " ") and message.split(". ")[0] == found.split(". ")[0]
        )
    else:
        assert (status, json.loads(out)["stats"]) == (0, found)
        assert re.fullmatch(f"gpucoco: warning: gt.json: .*{case.warning}.*\n" if case.warning else "", err)
