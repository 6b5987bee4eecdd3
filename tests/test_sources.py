"""Ground truth and results as Python objects of every origin, and as tables."""

import io
import json
import pickle
import sys

import numpy as np
import pytest
from pycocotools.coco import COCO

import gpucoco
from gpucoco import Dataset, InvalidAnnotation, Params
from gpucoco.io import arrow_tables
from tests.oracle import assert_matches_reference, assert_same_summary, load_coco, reference
from tests.untidy import Files, clean

IOU_TYPES = ("bbox", "segm", "keypoints")
SCORABLE = [*zip(IOU_TYPES, IOU_TYPES, strict=True), ("segm", "bbox"), ("keypoints", "bbox")]


def torch_value(value):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(np.array(value))


def numpy_scalars(value):
    return list(map(numpy_scalars, value)) if isinstance(value, list) else np.array(value)[()]


def tuples(value):
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def recast(value, cast):
    """Every number and every flat list of them, cast; RLE counts as bytes."""
    if isinstance(value, dict):
        return {key: part.encode() if key == "counts" else recast(part, cast) for key, part in value.items()}
    if isinstance(value, list) and isinstance(value[0], list | dict):
        return [recast(part, cast) for part in value]
    return np.str_(value) if isinstance(value, str) else cast(value)


@pytest.mark.parametrize("cast", [np.array, numpy_scalars, tuples, torch_value])
@pytest.mark.parametrize("iou_type", IOU_TYPES)
def test_arrays_and_scalars_in_records(iou_type, cast):
    truth, results, params = *clean(iou_type), Params(iou_type=iou_type)
    evaluator = gpucoco.StreamingEvaluator(recast(truth, cast), params)
    evaluator.update(iter(recast(results, cast)))
    merged = gpucoco.StreamingEvaluator.from_partials(
        json.dumps(truth).encode(), params, [evaluator.snapshot_to_partial()]
    )
    assert_matches_reference(merged.snapshot(), reference(truth, results, params))


def test_rles_hash_alike_as_text_and_as_bytes():
    truth = Files("segm").derive("annotations", "segmentation", lambda _: clean("segm")[1][0]["segmentation"]).truth
    assert Dataset.load(recast(truth, np.array)).segmentations == Dataset.load(json.dumps(truth).encode()).segmentations


@pytest.mark.parametrize(("geometry", "iou_type"), SCORABLE)
def test_coco_objects_keep_the_areas_that_load_res_gave(geometry, iou_type):
    files, params = Files(geometry), Params(iou_type=iou_type)
    expected, coco = reference(files.truth, files.results, params), load_coco(files.truth)
    assert_matches_reference(gpucoco.evaluate(coco, coco.loadRes(files.results), params), expected)
    assert gpucoco.evaluate(coco, COCO(), params).stats[0] == 0


@pytest.mark.parametrize(
    ("truth", "results", "message"),
    [
        (3, [], "ground truth is of type int"),
        (clean("bbox")[0], None, "results: it must be a list"),
        (clean("bbox")[0], io.StringIO("[]"), "results: it must be a list"),
        (clean("bbox")[0], Dataset.load(clean("bbox")[0]), "ground truth first"),
        (clean("bbox")[0], [clean("bbox")[1][0] | {"score": object()}], "record 0: score is .*object"),
        (clean("bbox")[0], [clean("bbox")[1][0] | {"image_id": object()}], "record 0: image_id is .*object"),
        (
            clean("bbox")[0],
            [clean("segm")[1][0] | {"segmentation": np.ones((9, 8))}],
            "record 0: segmentation is an arr",
        ),
    ],
)
def test_other_objects_are_refused(truth, results, message):
    with pytest.raises(InvalidAnnotation, match=message):
        gpucoco.evaluate(truth, results)


@pytest.mark.parametrize("as_text", [False, True])
def test_fields_that_are_read_on_demand(as_text):
    files = Files("bbox").set("images", "weather", {"rain": [1]}, slice(2)).set("images", "id", float, slice(1))
    truth = files.lists(images=lambda images: [*images[::-1], {"id": 1}]).truth
    dataset = Dataset.load(json.dumps(truth).encode() if as_text else truth)
    gpucoco.evaluate(dataset, files.results)
    assert not {"segmentations", "keypoints"} & set(vars(dataset))
    for copy in (pickle.loads(pickle.dumps(dataset)), dataset):
        assert copy.image_field("weather") == [{"rain": [1]}] * 2 + [None] * 7
        assert copy.segmentations == [annotation["segmentation"] for annotation in truth["annotations"]]
        assert copy.keypoints == [annotation["keypoints"] for annotation in truth["annotations"]]


@pytest.fixture
def arrow(monkeypatch):
    monkeypatch.setattr(arrow_tables, "BATCH_ROWS", 16)
    pytest.importorskip("pyarrow.parquet")
    return sys.modules["pyarrow"]


def parquet(arrow, table):
    arrow.parquet.write_table(
        table, file := io.BytesIO(), compression="none", row_group_size=20, write_page_checksum=True
    )
    return file.getvalue()


@pytest.mark.parametrize(("geometry", "iou_type"), SCORABLE)
def test_tables(arrow, tmp_path, iou_type, geometry):
    truth, results, params = *clean(geometry), Params(iou_type=iou_type)
    expected, table = reference(truth, results, params), arrow.Table.from_pylist(results)
    (path := tmp_path / "results").write_bytes(parquet(arrow, table))
    for source in (path, path.read_bytes(), table):
        assert_matches_reference(gpucoco.evaluate(truth, source, params), expected)
    assert gpucoco.evaluate(truth, parquet(arrow, table[:0]), params).stats[0] == 0


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("bbox", lambda a: a.list_(a.float32(), 4)),
        ("bbox", lambda a: a.large_list(a.float16())),
        ("bbox", lambda a: a.list_(a.int16())),
        ("bbox", lambda a: a.list_(a.string())),
        ("bbox", lambda a: a.list_(a.decimal128(9, 2))),
        ("score", lambda a: a.float32()),
        ("score", lambda a: a.string()),
        ("image_id", lambda a: a.uint64()),
        ("image_id", lambda a: a.float64()),
        ("category_id", lambda a: a.int8()),
        ("category_id", lambda a: a.string()),
    ],
)
def test_column_types(arrow, name, kind):
    truth, results = clean("bbox")
    table = arrow.Table.from_pylist(results)
    table = table.drop_columns(name).append_column(name, table[name].cast(kind(arrow)))[3:]
    for source in (table, parquet(arrow, table)):
        assert_same_summary(gpucoco.evaluate(truth, source), gpucoco.evaluate(truth, results[3:]))


@pytest.mark.parametrize(
    "change", [{"score": None}, {"score": np.nan}, {"bbox": None}, {"bbox": [1.0]}, {"bbox": [1.0, None, 1, 1]}]
)
def test_tables_are_refused_in_the_same_words(arrow, change):
    truth, results = clean("bbox")
    results, messages = [*results[:30], results[30] | change, *results[31:]], set()
    for source in (results, parquet(arrow, arrow.Table.from_pylist(results))):
        with pytest.raises(InvalidAnnotation, match="results: record 30: ") as error:
            gpucoco.evaluate(truth, source)
        messages.add(str(error.value))
    assert len(messages) == 1


def test_bad_tables(arrow, monkeypatch):
    truth, results = clean("bbox")
    table = arrow.Table.from_pylist(results)
    whole = parquet(arrow, table)
    for source, message in [
        (table.drop_columns("score"), "the column score is missing"),
        (table.append_column("score", table["score"]), "two columns named score"),
        (whole.replace(np.float64(results[1]["score"]).tobytes(), bytes(8)), "checksum"),
        (whole[:-20], "not a readable table"),
        (whole[:4] + bytes(200) + whole[204:], "not a readable table"),
    ]:
        with pytest.raises(InvalidAnnotation, match=message):
            gpucoco.evaluate(truth, source)
    with pytest.raises(InvalidAnnotation, match="ground truth first"):
        gpucoco.evaluate(whole, truth)
