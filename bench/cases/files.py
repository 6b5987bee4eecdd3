"""From files on disk to the summary figures: in this process, and as a whole command with its start-up."""

import functools
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

import gpucoco
from bench import peers
from bench.agreement import summary_figures
from bench.harness import Case
from bench.workloads import TILED, image_rows, workload, write_results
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
    path = work.results_file if results is work.results else write_results(results, setting.folder / "dt.json")
    return peers.write_truth(truth, setting), path


def from_files(work, setting, truth, ours, theirs, **options):
    """`ours` is our results' path. `theirs(peer)` gives a peer's JSON, as a path or bytes, inside its timing."""

    def job(peer):
        given = theirs(peer)
        if isinstance(given, Path):
            given = given.read_bytes() if peer == "vernier" else str(given)
        return peers.score(peer, peers.load_truth(peer, truth), given, work.caps)

    size = sum(path.stat().st_size for path in (ours.iterdir() if ours.is_dir() else [ours]))
    return Case(
        ours=lambda: gpucoco.evaluate(truth, ours, work.params, device=setting.device, **options).stats,
        peers={peer: functools.partial(job, peer) for peer in setting.peers},
        agreement=summary_figures(work.caps),
        notes=lambda seconds: {"results": f"{size / 1e6:,.0f} MB"},
    )


def files(name, change, setting):
    """The peak leaves out the worker processes, which together hold at most 56 bytes per detection and 15 MB each."""
    work = workload(name, setting.seed)
    truth, results = write_files(work, setting, change)
    return from_files(work, setting, truth, results, lambda peer: results)


def compressed(name, setting):
    """No peer reads gzip, so each expands it inside its timing: vernier in memory, and the others into a file."""
    work = workload(name, setting.seed)
    truth, results = write_files(work, setting)
    packed = setting.folder / "dt.json.gz"
    packed.write_bytes(gzip.compress(results.read_bytes(), compresslevel=1))

    def expanded(peer):
        text = gzip.decompress(packed.read_bytes())
        if peer == "vernier":
            return text
        packed.with_suffix("").write_bytes(text)
        return packed.with_suffix("")

    return from_files(work, setting, truth, packed, expanded)


def beside_json(write, name, setting):
    """A format that no peer reads, so they get the same results as JSON. `write` gives a path and our options."""
    work = workload(name, setting.seed)
    truth, results = write_files(work, setting)
    path, options = write(work, setting.folder / "results")
    return from_files(work, setting, truth, path, lambda peer: results, **options)


def as_table(work):
    boxes = pyarrow.FixedSizeListArray.from_arrays(work.results["bbox"].ravel(), 4)
    return pyarrow.table(work.results | {"bbox": boxes})


def parquet(work, path):
    pyarrow.parquet.write_table(as_table(work), path)
    return path, {}


def json_lines(work, path):
    path.write_bytes(work.results_file.read_bytes()[1:-1].replace(b"}, {", b"}\n{"))
    return path, {}


def write_lines(path, rows):
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows), "utf-8")


def yolo_predictions(work, folder):
    """A file for each image. The numbers are not rounded, so that the figures are those of the JSON."""
    folder.mkdir()
    rows = work.rows()
    centred = np.hstack([rows[:, 1:3] + rows[:, 3:5] / 2, rows[:, 3:5]]) / ((synthetic.WIDTH, synthetic.HEIGHT) * 2)
    columns = work.results["category_id"] - 1, *centred.T, rows[:, 5]
    for own in image_rows(work.results["image_id"]):
        lines = zip(*(column[own].tolist() for column in columns), strict=True)
        write_lines(folder / f"{work.results['image_id'][own.start]}.txt", lines)
    return folder, {"label_map": list(range(1, work.shape.categories + 1))}


def results_by_class(work, folder):
    """A file for each class, as in DOTA's upright task and in Pascal VOC's development kit."""
    folder.mkdir()
    rows = work.rows()
    columns = work.results["image_id"], rows[:, 5], *rows[:, 1:3].T, *(rows[:, 1:3] + rows[:, 3:5]).T
    for category in work.truth["categories"]:
        own = work.results["category_id"] == category["id"]
        lines = zip(*(column[own].tolist() for column in columns), strict=True)
        write_lines(folder / f"Task2_{category['name']}.txt", lines)
    return folder, {}


def in_memory(work, setting, ours, theirs):
    dataset = gpucoco.Dataset.load(work.truth)
    return Case(
        ours=lambda: gpucoco.evaluate(dataset, ours, work.params, device=setting.device).stats,
        peers=peers.contenders(setting, work.truth, lambda peer: theirs, work.caps),
        agreement=summary_figures(work.caps),
    )


def records(name, setting):
    """Lists of dicts."""
    work = workload(name, setting.seed)
    given = synthetic.as_records(work.results)
    return in_memory(work, setting, given, given)


def table(name, setting):
    """An Arrow table, which pandas' and Polars' become too. The peers get the [N, 7] array."""
    work = workload(name, setting.seed)
    return in_memory(work, setting, as_table(work), work.rows())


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
        agreement=summary_figures(work.caps),
    )


SIZES = ("small", "coco", "rfdetr")
CASES = {
    **{
        f"files/{name}": functools.partial(files, name, as_generated) for name in (*SIZES, "dense", "ten-times", *TILED)
    },
    "files/coco-rounded": functools.partial(files, "coco", rounded),
    "files/coco-polygons": functools.partial(files, "coco", with_polygons),
    **{f"gzip/{name}": functools.partial(compressed, name) for name in SIZES[:2]},
    **{
        f"{write.__name__.replace('_', '-')}/{name}": functools.partial(beside_json, write, name)
        for write in (parquet, json_lines, yolo_predictions, results_by_class)
        for name in (SIZES if write is parquet else SIZES[:2])
    },
    **{f"command/{name}": functools.partial(command, name) for name in SIZES},
    **{f"{case.__name__}/{name}": functools.partial(case, name) for case in (records, table) for name in SIZES[:2]},
}
