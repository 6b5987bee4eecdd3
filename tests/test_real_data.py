"""Public data through the command line, against the figures of pycocotools and lvis."""

import json

from gpucoco.cli import main
from tests.oracle import assert_same_bits


def test_every_folder_gives_its_figures(device, real_data, as_recorded, capsys):
    folders = sorted(real_data.glob("*/expect.json"))
    assert folders
    for path in folders:
        expected = json.loads(path.read_text())
        files = [str(path.with_name(name)) for name in ("gt.json", "dt.json")]
        assert main(["eval", *files, "--iou-type", expected["iou_type"], "--device", device, "--json"]) == 0
        assert_same_bits(json.loads(capsys.readouterr().out)["stats"], expected["stats"])
