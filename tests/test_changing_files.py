"""A file that is written to while it is read is refused, whoever reads it."""

import gzip
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

import gpucoco
from gpucoco import Dataset, InvalidAnnotation, StreamingEvaluator
from gpucoco.compat import COCO
from gpucoco.io import json_chunks, json_workers
from tests.oracle import assert_matches_reference, reference
from tests.untidy import clean

TRUTH, RESULTS = clean("bbox")
CHANGES = {
    "emptied": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "appended to": lambda content: content + content,
    "rewritten at the same size": lambda content: content.replace(b"7", b"3"),
}


@pytest.fixture
def after_reads(monkeypatch):
    """Runs an action once a file has been read a number of times."""
    monkeypatch.setattr(json_chunks, "CHUNK_BYTES", 300)
    read = json_chunks.FileText.read

    def arrange(count, action):
        reads = []

        def counted(text, start, stop):
            reads.append(read(text, start, stop))
            if len(reads) == count:
                action()
            assert len(reads) < 10_000, "the reader does not stop"
            return reads[-1]

        monkeypatch.setattr(json_chunks.FileText, "read", counted)

    return arrange


def saved(path, content):
    path.write_bytes(content)
    os.utime(path, (0, 0))  # A later write then has another time, however coarse the clock is.
    return path


def parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RESULTS), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def update(path):
    StreamingEvaluator(TRUTH).update(path)


READERS = {
    "results": (update, json.dumps(RESULTS).encode(), 12),
    "lines": (update, "\n".join(map(json.dumps, RESULTS)).encode(), 12),
    "gzip": (update, gzip.compress(json.dumps(RESULTS).encode()), 1),
    "parquet": (update, parquet(), 2),
    "ground truth": (Dataset.load, json.dumps(TRUTH).encode(), 2),
    "COCO": (COCO, json.dumps(TRUTH).encode(), 2),
    "loadRes": (lambda path: COCO(TRUTH).loadRes(path), json.dumps(RESULTS).encode(), 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reader", READERS)
def test_a_change_is_refused(reader, change, after_reads, tmp_path):
    read, content, reads = READERS[reader]
    path = saved(tmp_path / "file", content)
    after_reads(reads, lambda: path.write_bytes(CHANGES[change](content)))
    with pytest.raises(InvalidAnnotation, match="file: it changed while it was read"):
        read(path)


@pytest.mark.parametrize("change", ["halved", "rewritten at the same size"])
def test_a_change_under_the_workers_is_refused_and_loses_nothing(change, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCOCO_NUM_THREADS", "2")
    monkeypatch.setattr(json_workers, "START_UP_BYTES", 0)
    monkeypatch.setattr(json_workers, "LEAST_SHARE_BYTES", 1000)
    path = saved(tmp_path / "dt.json", json.dumps(RESULTS).encode())
    start = json_workers._start

    def change_and_start(*arguments):
        path.write_bytes(CHANGES[change](path.read_bytes()))
        return start(*arguments)

    monkeypatch.setattr(json_workers, "_start", change_and_start)
    evaluator = StreamingEvaluator(TRUTH)
    with pytest.raises(InvalidAnnotation, match="changed while it was read"):
        evaluator.update(path)
    evaluator.update(RESULTS)
    assert_matches_reference(evaluator.snapshot(), reference(TRUTH, RESULTS))


@pytest.mark.posix
def test_a_file_that_is_replaced_by_renaming_is_read_as_it_was(after_reads, tmp_path):
    path = saved(tmp_path / "dt.json", json.dumps(RESULTS).encode())
    after_reads(12, lambda: saved(tmp_path / "next.json", b"[]").replace(path))
    assert_matches_reference(gpucoco.evaluate(TRUTH, path), reference(TRUTH, RESULTS))
    assert path.read_bytes() == b"[]"
