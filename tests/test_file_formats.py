"""JSON Lines, gzip, foreign files, and the limits on what a compressed file may expand to."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import tarfile
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import gpucoco
from gpucoco import Dataset, InvalidAnnotation, Params
from gpucoco.cli import main
from gpucoco.compat import COCO, COCOeval
from gpucoco.io import arrow_tables, json_chunks, json_workers, limits
from tests.oracle import assert_matches_reference, assert_same_bits, reference
from tests.untidy import clean

TRUTH, RESULTS = clean("bbox")


def lines(records, end="\n"):
    return "".join(json.dumps(record) + end for record in records).encode()


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def compat_stats(truth, results, iou_type):
    coco = COCO(truth)
    run = COCOeval(coco, coco.loadRes(results), iou_type)
    run.evaluate()
    run.accumulate()
    run.summarize()
    return run.stats


FORMS = {
    "lines": lines,
    "lines from Windows": lambda records: b"\xef\xbb\xbf" + lines(records, " \r\n\r\n").rstrip(),
    "lines with lookalikes": lambda records: lines([{"note": "} {\n}\n{", "loss": np.nan} | r for r in records]),
    "gzip": lambda records: gzip.compress(json.dumps(records).encode()),
    "gzip members of lines": lambda records: gzip.compress(lines(records[:9])) + gzip.compress(lines(records[9:])),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("iou_type", ["bbox", "segm", "keypoints"])
def test_every_interface_reads(form, iou_type, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(json_chunks, "CHUNK_BYTES", 400)
    monkeypatch.chdir(tmp_path)
    truth, results = clean(iou_type)
    params = Params(iou_type=iou_type)
    expected = reference(truth, results, params)
    (tmp_path / "gt").write_bytes(gzip.compress(json.dumps(truth).encode()))
    (tmp_path / "dt").write_bytes(FORMS[form](results))
    assert_matches_reference(gpucoco.evaluate("gt", FORMS[form](results), params), expected)
    assert main(["eval", "gt", "dt", "--iou-type", iou_type]) == 0
    assert capsys.readouterr().out.startswith(expected.printed)
    assert_same_bits(compat_stats("gt", "dt", iou_type), expected.stats)


def test_a_single_line(tmp_path):
    (path := tmp_path / "dt").write_bytes(lines(RESULTS[:1]))
    expected = reference(TRUTH, RESULTS[:1])
    assert_matches_reference(gpucoco.evaluate(TRUTH, path), expected)
    assert_same_bits(compat_stats(TRUTH, path, "bbox"), expected.stats)


def test_workers_share_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCOCO_NUM_THREADS", "2")
    monkeypatch.setattr(json_workers, "START_UP_BYTES", 0)
    monkeypatch.setattr(json_workers, "LEAST_SHARE_BYTES", 1000)
    reached = []
    collect = json_workers._collect
    monkeypatch.setattr(json_workers, "_collect", lambda *given: reached.append(collect(*given)) or reached[-1])
    (path := tmp_path / "dt").write_bytes(lines(RESULTS))
    assert_matches_reference(gpucoco.evaluate(TRUTH, path), reference(TRUTH, RESULTS))
    assert [cut for cut, _ in reached] == [path.stat().st_size]


@pytest.mark.posix
def test_gzip_through_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_bytes, args=[gzip.compress(lines(RESULTS))])
    writer.start()
    assert_matches_reference(gpucoco.evaluate(TRUTH, path), reference(TRUTH, RESULTS))
    writer.join()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lines(RESULTS)[:-9], f"line {len(RESULTS)},.* cut off"),
        (lines(RESULTS[:4]) + b"Epoch 3\n" + lines(RESULTS[4:]), "not valid JSON at line 5,"),
        (lines([*RESULTS[:4], RESULTS[4] | {"score": "high"}]), "record 4: score is 'high'"),
        (gzip.compress(lines(RESULTS))[:-9], "not a readable gzip"),
        (gzip.compress(lines(RESULTS))[:-8] + bytes(8), "not a readable gzip.*CRC"),
        (gzip.compress(lines(RESULTS[:9])) + gzip.compress(lines(RESULTS[9:]))[:5], "not a readable gzip"),
    ],
    ids=["cut off", "log line", "bad value", "gzip cut off", "gzip damaged", "gzip cut off between members"],
)
def test_damage_is_named(content, cause):
    with pytest.raises(InvalidAnnotation, match=cause):
        gpucoco.evaluate(TRUTH, content)


def test_lines_as_ground_truth_are_the_wrong_order():
    with pytest.raises(InvalidAnnotation, match="ground truth first"):
        Dataset.load(lines(RESULTS))


def tar(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("dt.json"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("pickle", pickle.dumps(RESULTS, protocol)) for protocol in range(6)),
        ("pickle", gzip.compress(pickle.dumps(TRUTH))),
        ("NumPy .npy", written(lambda file: np.save(file, np.ones((3, 7))))),
        ("zip archive", written(lambda file: np.savez(file, np.ones((3, 7))))),
        ("tar archive", written(tar)),
        ("bzip2", bz2.compress(b"[]")),
        ("xz", lzma.compress(b"[]", preset=0)),
        ("XML", b"<annotation></annotation>"),
        ("partial", gpucoco.StreamingEvaluator().snapshot_to_partial()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_named(name, content, tmp_path):
    (path := tmp_path / "given.json").write_bytes(content)
    for read in (Dataset.load, gpucoco.StreamingEvaluator(TRUTH).update, COCO, COCO(TRUTH).loadRes):
        with pytest.raises(InvalidAnnotation, match=f"given.json: it is .*{name}"):
            read(path)


def test_a_small_gzip_file_cannot_expand_without_bound(monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 10_000)
    assert_matches_reference(gpucoco.evaluate(TRUTH, FORMS["gzip"](RESULTS + RESULTS)), reference(TRUTH, RESULTS * 2))
    with pytest.raises(InvalidAnnotation, match="expands to over"):
        gpucoco.evaluate(TRUTH, gzip.compress(b"[" + b" " * 4_000_000 + b"]"))


def test_parquet_is_refused_from_its_footer(monkeypatch):
    table = pyarrow.Table.from_pylist(RESULTS[:1]).take(np.zeros(100_000, int))
    content = written(lambda file: pyarrow.parquet.write_table(table, file))
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", lambda *_, **__: pytest.fail("rows were read"))
    monkeypatch.setattr(limits, "MOST_BYTES", 5_000_000)  # The rows hold 700,000 values of 8 bytes.
    with pytest.raises(InvalidAnnotation, match="expands to over"):
        gpucoco.evaluate(TRUTH, content)
    monkeypatch.setattr(arrow_tables, "MOST_ROWS", 99_999)
    with pytest.raises(InvalidAnnotation, match="100,000 rows"):
        gpucoco.evaluate(TRUTH, content)


def test_parquet_text_that_repeats_counts_each_time(monkeypatch):
    table = pyarrow.Table.from_pylist([RESULTS[0] | {"image_id": "frame" * 2000}] * 1000)
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 0)
    with pytest.raises(InvalidAnnotation, match="expands to over"):
        gpucoco.evaluate(TRUTH, written(lambda file: pyarrow.parquet.write_table(table, file)))


def test_parquet_columns_that_are_not_read_do_not_count(monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 0)
    embeddings = pyarrow.FixedSizeListArray.from_arrays(np.zeros(10_000 * len(RESULTS), np.int8), 10_000)
    table = pyarrow.Table.from_pylist(RESULTS).append_column("embedding", embeddings)
    content = written(lambda file: pyarrow.parquet.write_table(table, file))
    assert_matches_reference(gpucoco.evaluate(TRUTH, content), reference(TRUTH, RESULTS))
