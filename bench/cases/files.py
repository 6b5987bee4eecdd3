"""From files on disk to the summary figures: in this process, and as a whole command with its start-up."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import gpucoco
from bench import peers
from bench.harness import Case
from bench.workloads import workload
from gpucoco import synthetic
from gpucoco.backend.cpu import thread_count

# What a user of each peer would run. The arguments are the two files and the caps.
COCO_STYLE_SCRIPT = """
import sys
from {0} import COCO
from {1} import {2} as COCOeval
truth = COCO(sys.argv[1])
run = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
run.params.maxDets = list(map(int, sys.argv[3].split(",")))
run.evaluate(), run.accumulate(), run.summarize()
print(list(map(float, run.stats)))
"""
VERNIER_SCRIPT = """
import sys
from vernier import _core
from vernier.instance import CocoDataset
truth, results = (open(path, "rb").read() for path in sys.argv[1:3])
options = dict(parity_mode="strict", use_cats=True, num_threads={0}, max_dets=list(map(int, sys.argv[3].split(","))))
print(list(map(float, _core.evaluate_bbox_summary(CocoDataset.from_json(truth), results, **options).stats)))
"""


def write_results(columns, setting):
    """As `json.dump` writes them, with up to 17 digits for a float32."""
    path, step = setting.folder / "dt.json", 100_000
    with path.open("w") as file:
        for at in range(0, len(columns["score"]), step):
            records = synthetic.as_records({name: column[at : at + step] for name, column in columns.items()})
            file.write((", " if at else "[") + json.dumps(records)[1:-1])
        file.write("]")
    return path


def as_generated(work):
    return work.truth, work.results


def rounded(work):
    """As most exporters write results: two decimals for a box, five for a score."""
    places = {"bbox": 2, "score": 5}
    return work.truth, work.results | {name: work.results[name].astype(float).round(n) for name, n in places.items()}


def with_polygons(work):
    """Objects carry 30 vertices each, about as in COCO's own files, which box evaluation has no use for."""
    angles, boxes = np.linspace(0, 2 * np.pi, 30, endpoint=False), work.objects["bbox"][:, None]
    circle = (1 + np.stack([np.cos(angles), np.sin(angles)], axis=1)) / 2
    polygons = (boxes[..., :2] + boxes[..., 2:] * circle).round(2).reshape(len(boxes), 1, -1).tolist()
    annotations = [{"segmentation": p} | a for p, a in zip(polygons, work.truth["annotations"], strict=True)]
    return work.truth | {"annotations": annotations}, work.results


def write_files(work, setting, change=as_generated):
    truth, results = change(work)
    return peers.write_truth(truth, setting), write_results(results, setting)


def from_json(work, setting, truth, results):
    def job(peer):
        given = results.read_bytes() if peer == "vernier" else str(results)
        return peers.score(peer, peers.load_truth(peer, truth), given, work.caps)

    return {peer: functools.partial(job, peer) for peer in setting.peers}


def files(name, change, setting):
    """The peak leaves out the worker processes, which together hold at most 56 bytes per detection and 15 MB each."""
    work = workload(name, setting.seed)
    truth, results = write_files(work, setting, change)
    return Case(
        ours=lambda: gpucoco.evaluate(truth, results, work.params, device=setting.device).stats,
        peers=from_json(work, setting, truth, results),
        target=1,
        notes=lambda seconds: {"results": f"{results.stat().st_size / 1e6:,.0f} MB"},
    )


def parquet(name, setting):
    """The peers read the same results as JSON."""
    import pyarrow
    import pyarrow.parquet

    work, path = workload(name, setting.seed), setting.folder / "dt.parquet"
    truth, results = write_files(work, setting)
    boxes = pyarrow.FixedSizeListArray.from_arrays(work.results["bbox"].ravel(), 4)
    pyarrow.parquet.write_table(pyarrow.table(work.results | {"bbox": boxes}), path)
    return Case(
        ours=lambda: gpucoco.evaluate(truth, path, work.params, device=setting.device).stats,
        peers=from_json(work, setting, truth, results),
        target=None if name == "small" else 3,
    )


def records(name, setting):
    """Lists of dicts, already in memory."""
    work = workload(name, setting.seed)
    dataset, given = gpucoco.Dataset.load(work.truth), synthetic.as_records(work.results)
    return Case(
        ours=lambda: gpucoco.evaluate(dataset, given, work.params, device=setting.device).stats,
        peers=peers.contenders(setting, work.truth, lambda peer: given, work.caps),
    )


def last_line(setting, *arguments):
    """Bytecode is cached, as it is for an installed package."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(setting.folder / "bytecode")}
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, *arguments], cwd=root, env=environment, capture_output=True, check=True)
    return json.loads(run.stdout.splitlines()[-1])


def command(name, setting):
    work = workload(name, setting.seed)
    paths, caps = write_files(work, setting), ",".join(map(str, work.caps))
    options = "--json", "--max-dets", caps, "--device", setting.device

    def script(peer):
        if peer == "vernier":
            return VERNIER_SCRIPT.format(thread_count())
        return COCO_STYLE_SCRIPT.format(*peers.COCO_STYLE[peer])

    return Case(
        ours=lambda: last_line(setting, "-m", "gpucoco", "eval", *paths, *options)["stats"],
        peers={peer: functools.partial(last_line, setting, "-c", script(peer), *paths, caps) for peer in setting.peers},
    )


SIZES = ("small", "coco", "rfdetr")
CASES = {
    **{f"files/{name}": functools.partial(files, name, as_generated) for name in (*SIZES, "dense", "ten-times")},
    "files/coco-rounded": functools.partial(files, "coco", rounded),
    "files/coco-polygons": functools.partial(files, "coco", with_polygons),
    **{f"{case.__name__}/{name}": functools.partial(case, name) for case in (parquet, command) for name in SIZES},
    "records/coco": functools.partial(records, "coco"),
}
