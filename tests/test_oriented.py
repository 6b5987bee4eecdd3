"""Oriented boxes: IoUs against Shapely, and whole evaluations against pycocotools driven by Shapely's IoUs."""

import dataclasses
import json
import pickle
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image
from pycocotools.cocoeval import COCOeval

import gpucoco
from gpucoco import Detections, EvalWarning, InvalidAnnotation, Params, StreamingEvaluator, Targets, cli
from tests.optional import BFLOAT16, shapely
from tests.oracle import assert_matches_reference, assert_same_bits, assert_same_summary, reference
from tests.scenes import column, image_ids, on_images, scene

pytestmark = pytest.mark.kernels

OBB = Params(iou_type="obb")
RADIANS = {"angle_unit": "radians", "angle_direction": "clockwise"}
SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def corners_of(rotated):
    """[N, 4, 2] from [N, 5] in clockwise radians."""
    rotated = np.asarray(rotated, float)
    points = (SQUARE * rotated[:, None, 2:4]) @ [1, 1j] * np.exp(1j * rotated[:, 4:])
    return rotated[:, None, :2] + np.stack([points.real, points.imag], axis=-1)


def polygons(corners):
    """Shapely's shapes, by the documented rule for sides that cross."""
    corners = np.reshape(corners, (-1, 4, 2))
    sides = [shapely.linestrings(corners[:, [n, (n + 1) % 4]]) for n in range(4)]
    crosses = shapely.crosses(sides[0], sides[2]) | shapely.crosses(sides[1], sides[3])
    shapes = shapely.polygons(corners)
    valid = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
    return np.where(crosses, shapely.convex_hull(shapes), valid)


def shapely_ious(found, wanted, crowds):
    found = polygons(found)[:, None]
    wanted = polygons(wanted)
    shared = shapely.area(shapely.intersection(found, wanted))
    divisor = shapely.area(found) + np.where(crowds, 0, shapely.area(wanted) - shared)
    return shared / np.where(shared > 0, divisor, 1)


def one_cell(device, found, wanted, crowds=None, **options):
    def labels(count):
        return {"counts": [count], "image_ids": [1], "category_ids": device.put(np.ones(count, int))}

    evaluator = StreamingEvaluator(None, Params(iou_type="obb", max_dets=[len(found)], **options), device=device)
    evaluator.update(
        Detections(**labels(len(found)), scores=device.put(-np.arange(len(found))), corners=device.put(found)),
        Targets(
            **labels(len(wanted)), corners=device.put(wanted), iscrowd=None if crowds is None else device.put(crowds)
        ),
    )
    return evaluator


def our_ious(device, found, wanted, crowds=None):
    return one_cell(device, found, wanted, crowds, retain_iou=True).retained_ious[1, 1]


def random_boxes(rng, count):
    return np.column_stack([rng.uniform(0, 40, (count, 2)), rng.uniform(5, 50, (count, 2)), rng.uniform(-7, 7, count)])


def slivers(rng, count):
    boxes = np.column_stack([rng.normal(0, 1e-4, (count, 2)), np.tile([100, 1e-3], (count, 1)), np.full(count, 0.7)])
    return corners_of(boxes + rng.normal(0, 1e-6, boxes.shape))


SHAPES = {
    "rectangles": lambda rng, count: corners_of(random_boxes(rng, count)),
    "any four points": lambda rng, count: rng.uniform(0, 50, (count, 4, 2)),
    "shared edges and corners": lambda rng, count: rng.integers(0, 4, (count, 4, 2)).astype(float),
    "turned tiles": lambda rng, count: (
        (SQUARE * rng.integers(1, 3, (count, 1, 2)) + rng.integers(0, 3, (count, 1, 2)))
        @ np.array([[0.6, 0.8], [-0.8, 0.6]])
    ),
    "slivers": slivers,
    "tiny": lambda rng, count: corners_of(random_boxes(rng, count)) * 1e-30,
}


@pytest.mark.parametrize("shapes", SHAPES)
def test_ious_are_shapelys(device, shapes):
    rng = np.random.default_rng(0)
    wanted = SHAPES[shapes](rng, 40)
    found = np.concatenate([SHAPES[shapes](rng, 40), wanted[:10], np.roll(wanted[10:20, ::-1], 2, axis=1)])
    crowds = rng.random(40) < 0.2
    ours = our_ious(device, found, wanted, crowds)
    np.testing.assert_allclose(ours, shapely_ious(found, wanted, crowds), rtol=0, atol=1e-9)
    assert ours.min() >= 0
    assert 1 - 1e-12 < ours.max() <= 1


def test_far_from_the_origin(device):
    """Shapely's own crossings would be rounded out there, so it gets the same shapes near the origin."""
    far = corners_of(random_boxes(np.random.default_rng(0), 30)) + np.array([1e12, -1e9])
    near = far - [1e12, -1e9]
    np.testing.assert_allclose(our_ious(device, far, far), shapely_ious(near, near, False), rtol=0, atol=1e-12)
    assert (our_ious(device, far, far).diagonal() == 1).all()


@pytest.mark.parametrize("seed", range(3))
def test_upright_boxes_give_the_bits_of_box_iou(device, seed):
    """These scenes have many IoUs that are exactly a threshold, or each other."""
    truth, results = scene(seed)
    for record in (*truth["annotations"], *results):
        record["corners"] = (record["bbox"][:2] + (SQUARE + 0.5) * record["bbox"][2:]).ravel().tolist()
    evaluators = [
        StreamingEvaluator(truth, Params(iou_type=name, error_analysis=True), device=device) for name in ("obb", "bbox")
    ]
    for evaluator in evaluators:
        evaluator.update(results)
    assert_matches_reference(evaluators[0].snapshot(), reference(truth, results))
    for analysis in ("error_types", "confusion_matrix", "calibration", "operating_points"):
        ours, boxes = (getattr(evaluator, analysis)() for evaluator in evaluators)
        assert pickle.dumps(ours) == pickle.dumps(boxes)


def turned_scene(seed):
    """Records have `rotated` and `corners`, and no box."""
    truth, results = scene(seed, categories=2, detections=30)
    rng = np.random.default_rng(seed)
    for record in (*truth["annotations"], *results):
        x, y, width, height = record.pop("bbox")
        record["rotated"] = [x + width / 2, y + height / 2, width, height, record["image_id"] + rng.normal(0, 0.1)]
        record["corners"] = corners_of([record["rotated"]]).ravel().tolist()
    return truth, results


def polygon_reference(truth, results, params=OBB):
    def compute_iou(run, image, category):
        categories = [category] if run.params.useCats else run.params.catIds
        wanted = [gt for each in categories for gt in run._gts[image, each]]
        found = sorted((dt for each in categories for dt in run._dts[image, each]), key=lambda dt: -dt["score"])
        if not found or not wanted:
            return []
        found = found[: run.params.maxDets[-1]]
        return shapely_ious(column(found, "corners"), column(wanted, "corners"), column(wanted, "iscrowd"))

    areas = shapely.area(polygons(column(results, "corners")))
    # loadRes takes the area from a box. Rounding puts a rectangle on either side of a range's end, so ours are used.
    ours = gpucoco.Dataset.load({"annotations": results}).areas
    np.testing.assert_allclose(ours, areas, rtol=1e-12)
    boxed = [result | {"bbox": [0, 0, area, 1]} for result, area in zip(results, ours.tolist(), strict=True)]
    with mock.patch.object(COCOeval, "computeIoU", compute_iou):
        return reference(truth, boxed, dataclasses.replace(params, iou_type="bbox"))


@pytest.mark.parametrize(
    "options",
    [{}, {"retain_iou": True}, {"use_cats": False}, {"iou_thresholds": [0, 0.3]}, {"max_dets": [1, 2, 3]}],
    ids=str,
)
def test_against_the_reference(device, options):
    truth, results = turned_scene(1)
    params = Params(iou_type="obb", **options)
    run = polygon_reference(truth, results, params)
    assert_matches_reference(gpucoco.evaluate(truth, results, params, device=device), run)
    assert run.eval["recall"].max() > 0


@pytest.mark.parametrize("threshold", [0.01, 0.5, 0.9])
def test_the_index_loses_no_pair_in_a_crowded_image(device, threshold):
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 300) * [10, 10, 1, 1, 1]
    boxes[:, 2:4] *= rng.choice([0.05, 1, 1, 8], (300, 2))
    wanted = corners_of(boxes)
    wanted[::7] += rng.normal(0, 20, wanted[::7].shape)
    found = (wanted + rng.normal(0, 1, (300, 1, 2)))[:150]
    crowds = rng.random(300) < 0.05
    searched, whole = (
        one_cell(device, found, wanted, crowds, iou_thresholds=[threshold], retain_iou=retain).snapshot()
        for retain in (False, True)
    )
    assert_same_summary(searched, whole)
    assert whole.recall.max() > 0


def test_per_batch_targets_partials_and_pickles(device):
    truth, results = turned_scene(2)
    params = Params(iou_type="obb", category_ids=[category["id"] for category in truth["categories"]])

    def dicts(records, ids, **keys):
        def entry(own):
            corners = np.asfortranarray(column(own, "corners").reshape(-1, 4, 2))
            columns = {key: column(own, name) for key, name in keys.items()}
            return {"corners": corners, "labels": column(own, "category_id"), **columns}

        return {id: entry(on_images(records, [id])) for id in ids}

    for dataset in (None, truth):
        partials = []
        for ids in (image_ids(truth)[:4], image_ids(truth)[4:]):
            evaluator = StreamingEvaluator(dataset, params, device=device)
            targets = Targets.from_dicts(dicts(truth["annotations"], ids, area="area", iscrowd="iscrowd"))
            evaluator.update(Detections.from_dicts(dicts(results, ids, scores="score")), None if dataset else targets)
            partials.append(pickle.loads(pickle.dumps(evaluator)).finalize_to_partial())
        merged = StreamingEvaluator.from_partials(dataset, params, partials, device=device)
        assert_matches_reference(merged.snapshot(), polygon_reference(truth, results))
    truth["annotations"][0]["corners"][0] += 1
    with pytest.raises(gpucoco.PartialDatasetMismatch):
        StreamingEvaluator.from_partials(truth, params, partials)


def exported(path, put, **shapes):
    """The corners [N, 4, 2] that `export` writes for a padded batch, whose last row is padding."""
    count = next(iter(shapes.values())).shape[1]
    ones = put(np.ones((1, count), int))
    shapes = {name: value if isinstance(value, str) else put(value) for name, value in shapes.items()}
    gpucoco.export(Detections(image_ids=[1], counts=[count - 1], category_ids=ones, scores=ones, **shapes), path)
    return column(json.loads(path.read_text()), "corners").reshape(-1, 4, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16, np.int16])
def test_number_types_and_strides(device, tmp_path, dtype):
    values = np.random.default_rng(0).uniform(1, 99, (1, 6, 4, 4)).astype(dtype)
    corners = values[..., ::-2]
    assert_same_bits(exported(tmp_path / "dt.json", device.put, corners=corners), corners[0, :-1].astype(float))
    rotated = values.reshape(1, 6, 16)[..., :10:2]
    ours = exported(tmp_path / "dt.json", device.put, rotated_boxes=rotated, **RADIANS)
    np.testing.assert_allclose(ours, corners_of(rotated[0, :-1]), rtol=0, atol=1e-13)


@pytest.mark.parametrize(("unit", "per_radian"), [("radians", 1), ("degrees", 180 / np.pi)])
@pytest.mark.parametrize(("direction", "sign"), [("clockwise", 1), ("counterclockwise", -1)])
def test_angle_conventions(device, tmp_path, unit, per_radian, direction, sign):
    boxes = random_boxes(np.random.default_rng(0), 200)
    given = {
        "rotated_boxes": boxes[None] * [1, 1, 1, 1, sign * per_radian],
        "angle_unit": unit,
        "angle_direction": direction,
    }
    ours = exported(tmp_path / "dt.json", device.put, **given)
    np.testing.assert_allclose(ours, corners_of(boxes[:-1]), rtol=0, atol=1e-13)
    assert_same_bits(ours, exported(tmp_path / "dt.json", np.asarray, **given))


def test_right_angles_in_degrees_are_exact(device, tmp_path):
    boxes = np.array([[[0, 0, 4, 2, angle] for angle in (90, -270, 450, 0)]])
    ours = exported(tmp_path / "dt.json", device.put, rotated_boxes=boxes, **RADIANS | {"angle_unit": "degrees"})
    assert ours.tolist() == [[[1, -2], [1, 2], [-1, 2], [-1, -2]]] * 3


def test_rotated_boxes_in_dicts(device):
    truth, results = turned_scene(3)
    params = Params(iou_type="obb", area_ranges={"all": (0, 1e10)})
    keys = {"labels": "category_id", "scores": "score"}
    dicts = {}
    for id in image_ids(truth):
        own = on_images(results, [id])
        dicts[id] = {key: column(own, name) for key, name in keys.items()}
        dicts[id]["rotated_boxes"] = column(own, "rotated").reshape(-1, 5)
    ours = gpucoco.evaluate(truth, Detections.from_dicts(dicts, **RADIANS), params, device=device)
    assert_same_summary(ours, gpucoco.evaluate(truth, results, params))


@pytest.mark.parametrize(
    ("options", "boxes", "area"),
    [({}, None, 8), ({"detection_area": "box"}, None, 16), ({"detection_area": "box"}, [[0, 0, 5, 5]], 25)],
)
def test_a_detections_area(device, options, boxes, area):
    labels = {"image_ids": [1], "category_ids": [1], "corners": [[2, 0, 4, 2, 0, 2, 2, 4]]}  # Two sides cross.
    evaluator = StreamingEvaluator(None, Params(iou_type="obb", retain_iou=True, **options), device=device)
    evaluator.update(Detections(**labels, scores=[1], boxes=boxes, box_format="xywh"), Targets(**labels))
    with evaluator._open_matches() as matches:
        assert matches.backend.download(matches.detections["area"]).tolist() == [area]
    assert (
        gpucoco.Dataset.load(
            {"annotations": [{"image_id": 1, "category_id": 1, "corners": labels["corners"][0]}]}
        ).areas
        == 8
    )


@pytest.mark.parametrize("form", ["json", "table", "dota", "yolo"])
def test_files_through_the_command(tmp_path, capsys, form):
    truth, results = turned_scene(4)
    categories = sorted({annotation["category_id"] for annotation in truth["annotations"]})
    results = [result for result in results if result["category_id"] in categories]
    truth["categories"] = [{"id": id} for id in categories]
    for record in (*truth["annotations"], *results):  # Scaling by 512 is exact, and so is the text.
        record |= {"corners": [value + 128 for value in record["corners"]], "iscrowd": 0, "area": None}
    for position, result in enumerate(results):
        result["score"] = (position + 1) / 1024
    paths = [tmp_path / "labels", tmp_path / "found"]

    def append(path, *words):
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            print(*words, file=file)

    if form in ("json", "table"):
        paths[0].write_text(json.dumps(truth))
        paths[1].write_text(json.dumps(results))
        if form == "table":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(results), paths[1])
    elif form == "dota":
        for id in image_ids(truth):
            append(paths[0] / f"{id}.txt", "gsd:1")
        for gt in truth["annotations"]:
            append(paths[0] / f"{gt['image_id']}.txt", *gt["corners"], f"c{gt['category_id']:02}", 0)
        for dt in results:
            append(paths[1] / f"Task1_c{dt['category_id']:02}.txt", dt["image_id"], dt["score"], *dt["corners"])
    else:
        (tmp_path / "images").mkdir()
        for id in image_ids(truth):
            Image.new("L", (512, 512)).save(tmp_path / "images" / f"{id}.png")
        for folder, records in zip(paths, (truth["annotations"], results), strict=True):
            for record in records:
                numbers = *np.divide(record["corners"], 512), record.get("score", "")
                append(folder / f"{record['image_id']}.txt", categories.index(record["category_id"]), *numbers)
    assert not cli.main(["eval", *map(str, paths), "--iou-type", "obb", "--json"])
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    assert metrics["AP"] == gpucoco.evaluate(truth, results, OBB).metrics["AP"] > 0


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
@pytest.mark.parametrize(("form", "field", "width"), [("corners", "corners", 8), ("rotated_boxes", "rotated", 5)])
def test_numbers_that_are_not_finite(device, form, field, width, value):
    truth, results = turned_scene(1)
    names = {"image_ids": "image_id", "category_ids": "category_id", "scores": "score"}
    labels = {key: device.put(column(results, name)) for key, name in names.items()}
    broken = column(results, field).reshape(-1, width)
    empty = broken.copy()
    for part in range(width):
        broken[3 + part, part] = value
        empty[3 + part] = 0
    detections = Detections(**labels, **{form: device.put(broken)}, **RADIANS)
    if form == "corners":
        with pytest.raises(InvalidAnnotation, match="record 0: corners is missing or not finite"):
            gpucoco.evaluate(truth, [results[3] | {"corners": broken[3].tolist()}], OBB, device=device)
    with pytest.raises(InvalidAnnotation, match=f"record 3: {form} .*non_finite"):
        gpucoco.evaluate(truth, detections, OBB, device=device)
    with pytest.warns(EvalWarning, match=f"{width} detection"):
        ours = gpucoco.evaluate(truth, detections, OBB, device=device, non_finite="false_positive")
    assert_same_summary(
        ours, gpucoco.evaluate(truth, Detections(**labels, **{form: device.put(empty)}, **RADIANS), OBB)
    )


def test_what_is_refused(device):
    labels = {"image_ids": [1], "category_ids": [1]}
    box = [[5, 5, 4, 2, 0]]

    def update(found, wanted):
        evaluator = StreamingEvaluator(None, OBB, device=device)
        evaluator.update(Detections(**labels, scores=[1], **found), Targets(**labels, **wanted))
        return evaluator.snapshot().metrics["AP"]

    good = {"rotated_boxes": box, **RADIANS}
    negative = {"rotated_boxes": [[5, 5, -4, 2, 0]], **RADIANS}
    assert update(negative, good) == 0
    for wanted, message in [
        (negative, "must not be negative"),
        ({"rotated_boxes": box}, "angle_unit is None"),
        ({"rotated_boxes": box, "angle_unit": "degrees", "angle_direction": "cw"}, "angle_direction is 'cw'"),
        (good | {"corners": np.ones((1, 8))}, "give only one"),
        ({"corners": box}, r"corners has shape \[1, 5\]"),
        ({}, "corners or rotated_boxes must be given"),
    ]:
        with pytest.raises(InvalidAnnotation, match=message):
            update(good, wanted)
    truth, results = turned_scene(0)
    upright = scene(0, categories=2, detections=30)
    with pytest.raises(InvalidAnnotation, match="annotations: record 0: corners is missing"):
        gpucoco.evaluate(upright[0], results, OBB, device=device)
    with pytest.raises(InvalidAnnotation, match="record 0: corners is missing"):
        gpucoco.evaluate(truth, upright[1], OBB, device=device)
    assert gpucoco.evaluate(truth, [], OBB, device=device).metrics["AP"] == 0


def test_ultralytics_calls_the_corners_poly():
    corners = [10.0, 0.0, 20.0, 10.0, 10.0, 20.0, 0.0, 10.0]
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "corners": corners}
    truth = {"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": [annotation]}
    record = {"image_id": 1, "category_id": 1, "score": 0.9, "rbox": [10, 10, 14.1, 14.1, 0.785], "poly": corners}
    for results in ([record], json.dumps([record]).encode()):
        assert gpucoco.evaluate(truth, results, Params(iou_type="obb")).metrics["AR100"] == 1
