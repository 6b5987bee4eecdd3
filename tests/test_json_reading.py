"""Reading JSON in chunks and on several processes, its limits, and damaged text."""

import json
import math
import os
import random
import subprocess
import sys
import threading
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

import gpucoco
from gpucoco import InvalidAnnotation, Params
from gpucoco.io import json_chunks, json_workers, limits
from gpucoco.io.results import as_detections
from tests.oracle import assert_matches_reference, reference
from tests.scenes import image_ids, scene
from tests.untidy import Files, clean

RESULTS = scene(1, "distinct", images=40)[1]


def assert_read_as(source, records):
    found = as_detections(source, Params(), None)
    columns = found.image_ids, found.category_ids, found.scores, found.boxes
    for name, column in zip(("image_id", "category_id", "score", "bbox"), columns, strict=True):
        assert column.tolist() == [record[name] for record in records]


LOOKALIKES = st.recursive(
    st.sampled_from(["}, {", '},{"image_id": 1}]', "\\", '"', "é]", 1.5, None, float("nan")]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["note", "image_id", "}"]), inner),
    max_leaves=8,
)


@settings(max_examples=150)
@given(st.lists(LOOKALIKES, max_size=8), st.integers(1, 300), st.sampled_from([None, 0, 3]), st.booleans())
def test_what_looks_like_a_cut_is_not_taken_for_one(notes, chunk_bytes, indent, note_first):
    records = [{"note": n} | r if note_first else r | {"note": n} for r, n in zip(RESULTS, notes, strict=False)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_chunks, "CHUNK_BYTES", chunk_bytes)
        assert_read_as(json.dumps(records, indent=indent, ensure_ascii=False).encode(), records)


def test_the_shortest_records_fit():
    records = [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 1, 1], "score": 1}] * 3000
    assert_read_as(json.dumps(records, separators=",:").encode(), records)


@pytest.mark.parametrize("spelling", ["%s", '"%s"', "[%s]"])
def test_floats_are_correctly_rounded(spelling):
    """The hardest decimals lie at, and just beside, the midpoint of two neighbouring floats."""
    rng = np.random.default_rng(0)
    texts = ["5e-324", "2.2250738585072011e-308", "1.7976931348623157e308", "9007199254740993", "1E+2", "1" * 30]
    for low in (rng.random(300) * 10.0 ** rng.integers(-8, 8, 300)).tolist():
        middle = int((Fraction(low) + Fraction(math.nextafter(low, math.inf))) / 2 * 10**99)
        texts += [repr(low), f"{low:.20e}", *(f"{middle + step}e-99" for step in (-1, 0, 1))]
    record = '{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": %s}' % spelling  # noqa: UP031
    found = as_detections(f"[{','.join(record % text for text in texts)}]".encode(), Params(), None)
    assert found.scores.tolist() == list(map(float, texts))


@pytest.fixture
def shared(monkeypatch, tmp_path):
    """Makes a small file worth sharing among three workers. `shares` says how far each one came."""
    monkeypatch.setenv("GPUCOCO_NUM_THREADS", "4")
    monkeypatch.setattr(json_workers, "START_UP_BYTES", 0)
    monkeypatch.setattr(json_workers, "LEAST_SHARE_BYTES", 1000)
    monkeypatch.setattr(json_chunks, "CHUNK_BYTES", 500)
    collect = json_workers._collect

    def write(records):
        (path := tmp_path / "dt.json").write_text(json.dumps(records))
        return path

    def watched(output, start, room):
        reached, size = collect(output, start, room)
        write.shares.append(reached - start)
        return reached, size

    write.shares = []
    monkeypatch.setattr(json_workers, "_collect", watched)
    return write


def test_workers_read_their_shares(shared):
    path = shared(RESULTS)
    assert_read_as(path, RESULTS)
    assert shared.shares == pytest.approx([path.stat().st_size / 4] * 3, rel=0.1)


@pytest.mark.parametrize("row", [0, len(RESULTS) // 3, len(RESULTS) - 1])
def test_untidy_and_bad_records_in_any_share(shared, row):
    records = [record | {"image_id": "text"} if at == row else record for at, record in enumerate(RESULTS)]
    assert_read_as(shared(records), records)
    records[row]["score"] = "high"
    with pytest.raises(InvalidAnnotation, match=f"dt.json: record {row}: score is 'high'"):
        assert_read_as(shared(records), records)


def test_a_share_that_begins_inside_a_record_is_not_used(shared):
    records = [record | {"others": RESULTS[:90]} for record in RESULTS[:3]]
    assert_read_as(shared(records), records)


@pytest.mark.parametrize(
    "program",
    [
        "raise SystemExit(1)",
        "import struct, sys; sys.stdout.buffer.write(struct.pack('4q', 9999, 112, 0, 0) + bytes(56))",
    ],
)
def test_a_worker_that_dies_loses_nothing(shared, monkeypatch, program):
    monkeypatch.setattr(json_workers, "_PROGRAM", program)
    assert_read_as(shared(RESULTS), RESULTS)
    assert shared.shares == [0, 0, 0]


@pytest.mark.parametrize("executable", ["absent/python", "frozen-application", None])
def test_without_an_interpreter_to_start(shared, monkeypatch, tmp_path, executable):
    monkeypatch.setattr(sys, "executable", executable and str(tmp_path / executable))
    assert_read_as(shared(RESULTS), RESULTS)
    assert not shared.shares


@pytest.mark.posix
def test_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    (writer := threading.Thread(target=path.write_text, args=[json.dumps(RESULTS * 9)])).start()
    assert_read_as(path, RESULTS * 9)
    writer.join()


@pytest.mark.parametrize(
    ("head", "size", "cause"),
    [(b"{", limits.MOST_BYTES + 1, "over the limit"), (b"", 8 << 30, "begins with"), (b"{", 8 << 30, "out of memory")],
)
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_huge_files_under_a_cap_on_memory_and_time(tmp_path, head, size, cause):
    with (path := tmp_path / "huge.json").open("wb") as file:
        file.write(head + b" " * 9 * len(head))
        file.truncate(size)  # sparse

    def cap():
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    run = subprocess.run(
        [sys.executable, "-m", "gpucoco", "eval", path, path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=cap,
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1)
    assert cause in run.stderr


ODD_VALUES = [None, True, -1, 0, 0.5, 1e308, 10**400, float("nan"), float("inf"), "", "x", "\ud800", "1e999", [], {}]
ODD_VALUES += [
    [None],
    [[]],
    ["a", "b", "c", "d"],
    [1e308] * 4,
    [[1, 2, 3]],
    {"size": 1},
    {"counts": [], "size": [1, 1]},
]


def damaged(rng, value):
    """With one value somewhere inside it replaced."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.08:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.choice([0, rng.randrange(len(value))])
    value[key] = damaged(rng, value[key])
    return value


def figures_or_refusal(truth, results, params):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", gpucoco.EvalWarning)
        try:
            evaluator = gpucoco.StreamingEvaluator(truth, params)
            evaluator.update(results)
            evaluator.snapshot_to_partial()
            return evaluator.snapshot().stats.tolist()
        except InvalidAnnotation as error:
            return str(error)


def check_damage(seed):
    rng = random.Random(seed)
    geometry = rng.choice(["bbox", "segm", "keypoints"])
    params = Params(iou_type=rng.choice([geometry, geometry, "bbox", "segm"]))
    files = [*clean(geometry)] if rng.random() < 0.8 else [clean(geometry)[0], Files(geometry).wrap().results]
    side = rng.randrange(2)
    files[side] = damaged(rng, files[side])
    texts = [json.dumps(value).encode() for value in files]
    found = figures_or_refusal(*texts, params)
    if isinstance(files[side], list | dict):
        assert figures_or_refusal(*files, params) == found
    at = rng.randrange(len(texts[side]))
    texts[side] = texts[side][:at] + rng.choice([b"", b'"', b"\\", b"\xff", b"]", b"}", b","]) + texts[side][at + 1 :]
    figures_or_refusal(*texts, params)


def test_damage_gives_figures_or_a_refusal_and_the_same_from_text_as_from_objects():
    for seed in range(300):
        check_damage(seed)


@pytest.mark.parametrize("with_boxes", [True, False])
@pytest.mark.parametrize("polygon_at", [None, 0, len(RESULTS) // 2])
@pytest.mark.parametrize("some_images", [False, True])
def test_masks_are_packed_in_shares_too(shared, with_boxes, polygon_at, some_images):
    truth = scene(1, "distinct", images=40)[0]

    def outline(record):
        x, y, width, height = record["bbox"]
        return [[x, y, x + width, y, x + width, y + height, x, y + height / 2]]

    truth["annotations"] = [a | {"segmentation": outline(a)} for a in truth["annotations"]]
    records = []
    for result in RESULTS:
        (rle,) = coco_mask.frPyObjects(outline(result), 240, 320)
        record = result | {"segmentation": rle | {"counts": rle["counts"].decode()}}
        records.append(record if with_boxes else {name: value for name, value in record.items() if name != "bbox"})
    params = Params(iou_type="segm", image_ids=image_ids(truth)[::2] if some_images else None)
    expected = reference(truth, records, params)
    if polygon_at is not None:
        records[polygon_at]["segmentation"] = outline(RESULTS[polygon_at])
    assert_matches_reference(gpucoco.evaluate(truth, shared(records), params), expected)
    assert polygon_at is not None or all(shared.shares)
