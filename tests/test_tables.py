"""The tables and the cells, against what pycocotools' evalImgs hold."""

import collections
import csv
import pickle

import numpy as np
import pyarrow.parquet
import pytest

import gpucoco
from gpucoco import InvalidConfig, Params, StreamingEvaluator
from tests.analysis_scenes import ROUTES, as_batch, cells_of, fed
from tests.mask_scenes import mask_scene
from tests.oracle import assert_matches_reference, assert_same_summary, reference
from tests.scenes import image_ids, on_images, scene
from tests.test_keypoints import figures
from tests.test_lvis import federated, lvis_reference  # noqa: F401

pytestmark = pytest.mark.kernels

RETAINED = Params(retain_iou=True, max_dets=[1, 2, 4])


def crowds_first(seed):
    truth, results = scene(seed, categories=3, detections=24)
    truth["annotations"].sort(key=lambda annotation: -annotation["iscrowd"])
    return truth, results


def expected_per_image(run):
    rows = {id: collections.Counter() for id in run.params.imgIds}
    for cell in cells_of(run):
        counted, row = ~np.asarray(cell["dtIgnore"], bool), rows[cell["image_id"]]
        found, false = (((cell["dtMatches"] > 0) == wanted) & counted for wanted in (True, False))
        objects = np.count_nonzero(cell["gtIgnore"] == 0)
        row.update(n_gt=objects, n_dt=len(cell["dtIds"]), tp_mean_iou=found.sum())
        for at, t in (("50", 0), ("75", 5)):
            counts = {"tp": found[t].sum(), "fp": false[t].sum(), "fn": objects - found[t].sum()}
            row.update({f"{name}_at_{at}": count for name, count in counts.items()})
    names = ["n_gt", "n_dt", *(f"{name}_at_{at}" for at in (50, 75) for name in ("tp", "fp", "fn"))]
    return [
        {"image_id": id, **{name: row[name] for name in names}, "tp_mean_iou": row["tp_mean_iou"] // 10}
        | {"file_name": run.cocoGt.imgs[id].get("file_name")}
        for id, row in rows.items()
    ]


def expected_per_class(run):
    def mean(values):
        return None if values.min() < 0 else float(np.mean(values.ravel()))

    rows, labels = [], run.params.areaRngLbl
    for k, id in enumerate(run.params.catIds):
        precision, own = run.eval["precision"][:, :, k, :, -1], [c for c in cells_of(run) if c["category_id"] == id]
        row = {
            "category_id": id,
            "category_name": run.cocoGt.cats[id].get("name", str(id)) if run.params.useCats else "all",
        }
        row |= {"ap": mean(precision[..., 0]), "ap50": mean(precision[0, :, 0]), "ap75": mean(precision[5, :, 0])}
        row |= {f"ap_{labels[a][0]}": mean(precision[..., a]) for a in range(1, len(labels))}
        row |= {f"ar_max_{cap}": mean(run.eval["recall"][:, k, 0, m]) for m, cap in enumerate(run.params.maxDets)}
        row["n_gt"] = sum(np.count_nonzero(cell["gtIgnore"] == 0) for cell in own)
        rows.append(row | {"n_dt": sum(len(cell["dtIds"]) for cell in own)})
    return rows


def expected_detections_and_pairs(run, listed_categories):
    detections, pairs = [], []
    for cell in cells_of(run):
        image_id, category_id = cell["image_id"], cell["category_id"]
        ious = run.ious[image_id, category_id]
        categories = [category_id] if run.params.useCats else listed_categories
        objects = [annotation["id"] for id in categories for annotation in run._gts[image_id, id]]
        for d, id in enumerate(cell["dtIds"]):
            labels = {"detection_id": id, "image_id": image_id, "category_id": category_id}
            status = "ignored" if cell["dtIgnore"][0, d] else "tp" if cell["dtMatches"][0, d] else "fp"
            detections.append(
                labels
                | {"score": cell["dtScores"][d], "area": run.cocoDt.anns[id]["area"], "match_status_at_50": status}
                | {"matched_gt_id_at_50": int(cell["dtMatches"][0, d]) if status == "tp" else None}
                | {"best_iou": ious[d].max() if objects else None}
                | {"file_name": run.cocoGt.imgs[image_id].get("file_name")}
            )
            close = [(gt, ious[d, g]) for g, gt in enumerate(objects) if ious[d, g] >= 0.1]
            pairs += [labels | {"ground_truth_id": gt, "iou": iou} for gt, iou in close]
    return detections, pairs


def assert_same_rows(table, expected, renamed=(), rounded=()):
    """`renamed` has groups of columns whose ids may differ from the expected ones, one to one."""
    ours = table.to_pylist()
    assert len(ours) == len(expected) > 0
    for names, seen in renamed:
        for our_row, row in zip(ours, expected, strict=True):
            for name in names & row.keys():
                our_row[name] = our_row[name] and seen.setdefault(our_row[name], row[name])
        assert len(set(seen.values())) == len(seen)
    for name in set(rounded) & expected[0].keys():
        expected = [row | {name: row[name] and pytest.approx(row[name], rel=1e-12)} for row in expected]
    assert ours == expected


def assert_tables(evaluator, truth, results, params, route="at once", rounded=()):
    run = reference(truth, results, params)
    summary, tables = evaluator.snapshot_with_tables()
    assert_matches_reference(summary, run)
    for table, expected in ((tables.per_image, expected_per_image(run)), (tables.per_class, expected_per_class(run))):
        assert table.column_names == list(expected[0])
        if route == "per batch":  # which has no names
            expected = [
                row | {name: str(row["category_id"]) for name in {"category_name"} & row.keys()} for row in expected
            ]
        assert_same_rows(table, expected)
    renamed = [({"detection_id"}, {})] * (route != "at once")
    renamed += [({"matched_gt_id_at_50", "ground_truth_id"}, {})] * (route == "per batch")
    detections, pairs = expected_detections_and_pairs(run, sorted(c["id"] for c in truth["categories"]))
    assert_same_rows(tables.per_detection, detections, renamed, rounded)
    assert_same_rows(tables.per_pair, pairs, renamed, rounded)
    assert {row["match_status_at_50"] for row in detections} >= {"tp", "fp"}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(2))
def test_tables_against_the_reference(device, route, seed):
    truth, results = crowds_first(seed)
    assert_tables(fed(truth, results, RETAINED, route, device=device), truth, results, RETAINED, route)


def test_images_with_more_detections_than_one_work_item_counts(device):
    truth, results = scene(1, images=5, categories=3, detections=1500)
    assert max(collections.Counter(result["image_id"] for result in results).values()) > 512
    run = reference(truth, results)
    tables = fed(truth, results, Params(), device=device).snapshot_with_tables()[1]
    assert tables.per_image.to_pylist() == expected_per_image(run)
    assert tables.per_class.to_pylist() == expected_per_class(run)


def test_tables_without_categories(device):
    truth, results = crowds_first(2)
    params = Params(retain_iou=True, use_cats=False, max_dets=[1, 5, 12])
    assert_tables(fed(truth, results, params, "merged", device=device), truth, results, params, "merged")


@pytest.mark.parametrize(("iou_type", "make"), [("segm", mask_scene), ("keypoints", figures)])
def test_tables_of_other_iou_types(device, iou_type, make):
    truth, results = make(0)
    params, rounded = Params(iou_type=iou_type, retain_iou=True), ("iou", "best_iou") * (iou_type == "keypoints")
    assert_tables(fed(truth, results, params, device=device), truth, results, params, rounded=rounded)


def test_lvis_tables(device, lvis_reference):  # noqa: F811
    truth, results = federated(0)
    params = Params(retain_iou=True, max_dets=[12])
    tables = fed(truth, results, params, "merged", device=device).snapshot_with_tables()[1]
    cells = [
        cell for cell in lvis_reference(truth, results, params).eval_imgs if cell and cell["area_rng"] == [0, 1e10]
    ]
    expected = [
        (cell["category_id"], cell["image_id"], score, "ignored" if ignored else "tp" if matched else "fp")
        for cell in cells
        for score, matched, ignored in zip(cell["dt_scores"], cell["dt_matches"][0], cell["dt_ignore"][0], strict=True)
    ]
    listed = tables.per_detection.select(["category_id", "image_id", "score", "match_status_at_50"])
    assert [tuple(row.values()) for row in listed.to_pylist()] == expected
    assert sum(tables.per_image["fp_at_50"].to_pylist()) == sum(row[-1] == "fp" for row in expected) > 0
    assert sum(tables.per_class["n_dt"].to_pylist()) == len(expected)


def test_tables_of_the_submitted_images(device):
    truth, results = crowds_first(3)
    ids = image_ids(truth)[:5]
    evaluator = StreamingEvaluator(truth, RETAINED, device=device)
    evaluator.update(on_images(results, ids), image_ids=ids)
    fresh = fed(truth, on_images(results, ids), Params(retain_iou=True, max_dets=[1, 2, 4], image_ids=ids))
    assert evaluator.snapshot_with_tables(image_ids="submitted")[1] == fresh.snapshot_with_tables()[1]
    assert len(evaluator.snapshot_with_tables()[1].per_image) == len(truth["images"])
    assert evaluator.snapshot_with_tables(image_ids=ids[:2])[1] == fresh.snapshot_with_tables(image_ids=ids[:2])[1]


def test_columns_follow_the_grid(device):
    truth, results = crowds_first(0)
    areas = {"tiny": (0, 600), "all": (0, 1e10)}
    params = Params(iou_thresholds=np.arange(30, 70) / 100 + 0.005, area_ranges=areas, max_dets=[7], retain_iou=True)
    tables = fed(truth, results, params, device=device).snapshot_with_tables(with_boxes=True)[1]
    assert tables.per_class.column_names[2:-2] == ["ap", "ap30.5", "ap_tiny", "ar_max_7"]
    assert tables.per_image.column_names[3:] == ["tp_at_30.5", "fp_at_30.5", "fn_at_30.5", "tp_mean_iou", "file_name"]
    found = collections.Counter()
    for cell in cells_of(reference(truth, results, params), area=1):
        found[cell["image_id"]] += np.count_nonzero((cell["dtMatches"] > 0) & ~cell["dtIgnore"])
    assert tables.per_image["tp_mean_iou"].to_pylist() == [found[id] // 40 for id in sorted(image_ids(truth))]
    for row in tables.per_detection.to_pylist():
        assert [row[f"bbox_{part}"] for part in "xywh"] == results[row["detection_id"] - 1]["bbox"]


def test_refusals_leave_the_evaluator_usable():
    truth, results = crowds_first(0)
    plain, retaining = fed(truth, results), fed(truth, results, RETAINED)
    assert list(plain.snapshot_with_tables()[1]) == ["per_image", "per_class"]
    with pytest.raises(InvalidConfig, match="retain_iou"):
        plain.finalize_with_tables(["per_pair"])
    with pytest.raises(InvalidConfig, match="per_object"):
        plain.snapshot_with_tables(["per_object"])
    pairs = retaining.snapshot_with_tables("per_pair", per_pair_min_iou=0.5)[1].per_pair
    assert min(pairs["iou"].to_pylist()) == 0.5
    with pytest.raises(gpucoco.PerPairOverflow, match=f"{len(pairs)} rows"):
        retaining.finalize_with_tables(per_pair_min_iou=0.5, per_pair_max_rows=len(pairs) - 1)
    summary, tables = retaining.finalize_with_tables(per_pair_min_iou=0.5, per_pair_max_rows=len(pairs))
    assert tables.per_pair == pairs
    assert_matches_reference(summary, reference(truth, results, RETAINED))
    with pytest.raises(InvalidConfig, match="finalized"):
        retaining.snapshot_with_tables()


def test_names_and_ids_stay_text_in_files(tmp_path):
    names = ['=HYPERLINK("x")', "+1", "-1", "@a", " =1", "\tb", 'say "<b>",\nok']
    box = {"image_id": "=image", "category_id": 2**64, "bbox": [0, 0, 9, 9]}
    truth = {
        "images": [{"id": "=image"}],
        "categories": [{"id": 2**64 + n, "name": name} for n, name in enumerate(names)],
        "annotations": [box | {"area": 81}],
    }
    tables = fed(truth, [box | {"score": -1.5}], RETAINED).snapshot_with_tables()[1]
    for file_format in ("csv", "parquet"):
        tables.write(tmp_path / "new" / "folder", file_format)

    def read(name):
        with (tmp_path / f"new/folder/{name}.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    assert [row["category_name"] for row in read("per_class")] == [*(f"'{name}" for name in names[:-1]), names[-1]]
    expected = {"image_id": "'=image", "category_id": str(2**64), "score": "-1.5", "match_status_at_50": "tp"}
    assert read("per_detection")[0].items() >= (expected | {"matched_gt_id_at_50": ""}).items()
    for name, table in tables.items():
        assert pyarrow.parquet.read_table(tmp_path / f"new/folder/{name}.parquet").to_pylist() == table.to_pylist()


@pytest.mark.parametrize("use_cats", [True, False])
def test_cells_are_the_references_and_outlast_the_evaluator(device, use_cats):
    truth, results = crowds_first(1)
    ids, params = image_ids(truth), Params(max_dets=[1, 2, 4], use_cats=use_cats)
    evaluator = StreamingEvaluator(truth, params, device=device)
    evaluator.update(on_images(results, ids[:6]))
    summary, cells = evaluator.snapshot_with_cells()
    assert_same_summary(summary, evaluator.snapshot())
    before = evaluator.calibration()
    evaluator.update(on_images(results, ids[6:]))
    evaluator.finalize()
    assert cells.calibration() == cells.calibration(image_ids="submitted") == before
    run = reference(truth, on_images(results, ids[:6]), params)
    assert list(cells) == [(cell["category_id"], cell["image_id"]) for cell in cells_of(run)]
    for area in range(4):
        for expected in cells_of(run, area):
            cell = cells[expected["category_id"], expected["image_id"]]
            assert cell.scores.tolist() == expected["dtScores"]
            np.testing.assert_array_equal(cell.matched[area], expected["dtMatches"] > 0)
            np.testing.assert_array_equal(cell.ignored[area], expected["dtIgnore"])
            np.testing.assert_array_equal(np.sort(cell.gt_ignored[area]), expected["gtIgnore"])
    assert pickle.loads(pickle.dumps(cells)).tables() == cells.tables()


@pytest.mark.parametrize("given", ["nothing", "no detections", "no objects"])
@pytest.mark.parametrize("with_dataset", [True, False])
def test_every_analysis_of_an_empty_evaluation(device, tmp_path, given, with_dataset):
    truth, results = scene(0)
    ids = image_ids(truth)
    dataset = truth | {"annotations": []} if given == "no objects" else truth
    params = Params(retain_iou=True, error_analysis=True)
    evaluator = StreamingEvaluator(dataset if with_dataset else None, params, device=device)
    if given != "nothing":
        detections, targets = as_batch(truth, results, ids)
        if given == "no objects":
            targets = gpucoco.Targets.from_dicts([{}] * len(ids), box_format="xywh")
        else:
            detections = gpucoco.Detections.from_dicts([{}] * len(ids), ids, box_format="xywh")
        evaluator.update(detections, None if with_dataset else targets)
    summary, tables = evaluator.snapshot_with_tables()
    assert summary.stats[0] <= 0
    assert (len(tables.per_pair), len(tables.per_detection)) == (0, len(results) * (given == "no objects"))
    assert evaluator.calibration(per_class=True).n_detections == len(tables.per_detection)
    assert evaluator.operating_points().best["threshold"] is None
    assert evaluator.error_types().counts["Miss"] == sum(tables.per_class["n_gt"].to_pylist())
    assert evaluator.confusion_matrix().counts.trace() == 0
    assert gpucoco.compare(evaluator, evaluator, 3).metrics["difference"][0].as_py() in (None, 0)
    assert evaluator.slice_by({"none": []})["none"].stats[0] == -1
    assert len(evaluator.snapshot_with_cells()[1]) or not len(tables.per_detection)
