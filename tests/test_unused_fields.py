"""A bad value blocks only the evaluations that use its field, and errors quote only what is in the file."""

import json
import pickle
import re

import numpy as np
import pytest

import gpucoco
from gpucoco import Dataset, InvalidAnnotation, Params
from gpucoco.compat import COCO, COCOeval
from tests.oracle import assert_matches_reference, assert_same_bits, load_coco, reference
from tests.untidy import ABSENT, SECOND, Files

BAD_VALUES = ["see notes", {"a": [1]}, [[1, 2], [3]]]
LVIS_FIELDS = ["images.neg_category_ids", "images.not_exhaustive_category_ids", "categories.frequency"]
NEVER_USED = ["images.file_name", "categories.name", "annotations.ignore", *LVIS_FIELDS]
SIZES = ["images.width", "images.height"]
KEYPOINTS = ["annotations.keypoints", "annotations.num_keypoints", "results.keypoints"]
MASKS = ["annotations.segmentation", "results.segmentation"]
UNUSED = {
    "bbox": [*NEVER_USED, *SIZES, *KEYPOINTS, *MASKS],
    "segm": [*NEVER_USED, *KEYPOINTS, "annotations.bbox", "results.bbox"],
    "keypoints": [*NEVER_USED, *SIZES, *MASKS, "results.bbox"],
}


def spoiled(geometry, fields, value):
    files = Files(geometry)
    for field in fields:
        files.set(*field.split("."), value, SECOND)
    return files


@pytest.mark.parametrize("value", BAD_VALUES, ids=str)
@pytest.mark.parametrize("iou_type", UNUSED)
def test_unused_fields_do_not_block(iou_type, value, tmp_path):
    files = spoiled(iou_type, UNUSED[iou_type], value)
    params = Params(iou_type=iou_type)
    expected = reference(files.truth, files.results, params)
    coco = load_coco(files.truth)
    loaded = coco.loadRes(json.loads(json.dumps(files.results)))
    for truth, results in (files.contents(), (files.truth, files.results), (coco, loaded)):
        assert_matches_reference(gpucoco.evaluate(truth, results, params), expected)

    for name, content in zip(("gt", "dt"), files.contents(), strict=True):
        (tmp_path / name).write_bytes(content)
    for reads_dicts in (False, True):
        coco = COCO(tmp_path / "gt")
        results = coco.loadRes(tmp_path / "dt")
        assert not reads_dicts or len(results.anns) == len(files.results)
        run = COCOeval(coco, results, iou_type)
        run.evaluate()
        run.accumulate()
        assert_same_bits(run.eval["precision"], expected.eval["precision"])


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("annotations.bbox", {"iou_type": "bbox"}),
        ("annotations.bbox", {"iou_type": "keypoints", "protocol": "ultralytics"}),
        ("annotations.num_keypoints", {"iou_type": "keypoints"}),
        ("annotations.ignore", {"iou_type": "bbox", "honor_ignore": True}),
        ("images.width", {"iou_type": "segm"}),
        ("results.bbox", {"iou_type": "bbox"}),
        ("results.bbox", {"iou_type": "segm", "detection_area": "box"}),
    ],
)
def test_used_fields_are_refused(field, options):
    files = spoiled(options["iou_type"], [field], "see notes")
    dataset = pickle.loads(pickle.dumps(Dataset.load(files.truth)))
    with pytest.raises(InvalidAnnotation, match=f"record 1: {field.split('.')[1]} is|needs a height and a width"):
        gpucoco.evaluate(dataset, files.results, Params(**options))


@pytest.mark.parametrize("value", BAD_VALUES, ids=str)
@pytest.mark.parametrize(
    ("iou_type", "field", "rows"),
    [("keypoints", "annotations", SECOND), ("keypoints", "results", slice(None)), ("segm", "results", slice(None))],
)
def test_boxes_that_pycocotools_would_trip_over_do_not_block(iou_type, field, rows, value):
    params = Params(iou_type=iou_type)
    expected = gpucoco.evaluate(*Files(iou_type).contents(), params)
    files = Files(iou_type).set(field, "bbox", value, rows)
    for truth, results in (files.contents(), (files.truth, files.results)):
        assert_same_bits(gpucoco.evaluate(truth, results, params).precision, expected.precision)


@pytest.mark.parametrize("field", LVIS_FIELDS)
def test_lvis_fields_block_only_that_protocol(field):
    files = Files("bbox").set("images", "neg_category_ids", []).set("categories", "frequency", "f")
    files.set(*field.split("."), {"a": 1}, SECOND)
    with pytest.raises(InvalidAnnotation, match=f"record 1: {field.split('.')[1]} is"):
        gpucoco.evaluate(files.truth, files.results)
    summary = gpucoco.evaluate(files.truth, files.results, Params(protocol="coco"))
    assert_matches_reference(summary, reference(files.truth, files.results))


@pytest.mark.parametrize("box", [ABSENT, None, [], "N/A", [1, None, 3, 4], [1, "", 3, 4], [0, 0, 1e200, 1e200]])
@pytest.mark.parametrize("name", ["annotations", "results"])
def test_errors_make_up_no_values(name, box):
    files = Files("bbox").set(name, "area", ABSENT).set(name, "bbox", box, SECOND)
    with pytest.raises(InvalidAnnotation, match="record 1: bbox") as error:
        gpucoco.evaluate(*files.contents())
    assert not re.search(r"\b(nan|inf)\b", str(error.value))


def test_an_area_that_overflows_is_not_quoted():
    with pytest.raises(InvalidAnnotation, match="record 0") as error:
        gpucoco.evaluate(Files("bbox").truth, np.float32([[1, 0, 0, 1e30, 1e30, 0.5, 1]]))
    assert not re.search(r"\b(nan|inf)\b", str(error.value))


@pytest.mark.parametrize("iou_type", ["segm", "boundary", "keypoints"])
@pytest.mark.parametrize("box", [*BAD_VALUES, [1, 2, 3], [1, 2, 3, 4, 0.9], [1, 2, None, 4], [0, 0, 1e300, 1e300]])
def test_a_later_results_malformed_box_is_as_good_as_none(iou_type, box, tmp_path):
    def stats(value, as_file):
        files = Files("keypoints" if iou_type == "keypoints" else "segm").set("results", "bbox", [0, 0, 40, 40])
        files.set("results", "bbox", value, SECOND)
        (path := tmp_path / "results.json").write_text(json.dumps(files.results))
        return gpucoco.evaluate(files.truth, path if as_file else files.results, Params(iou_type=iou_type)).stats

    for as_file in (False, True):
        assert_same_bits(stats(box, as_file), stats(ABSENT, as_file))
