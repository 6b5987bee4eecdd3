"""`compat.COCO` and `compat.COCOeval`, run through the same calls as pycocotools' own."""

import copy
import functools
import http.server
import json
import pickle
import re
import threading

import numpy as np
import pytest

import gpucoco
from gpucoco import EvalWarning, InvalidAnnotation, InvalidConfig, compat
from tests.compat_calls import KINDS, OURS, THEIRS, assert_same_cells, assert_same_results, finished, opened
from tests.oracle import assert_same_bits, reference
from tests.scenes import column, image_ids, scene
from tests.test_keypoints import figures

TRUTH, RESULTS = scene(3)
CATEGORIES = sorted(category["id"] for category in TRUTH["categories"])


def saved(value, path):
    path.write_text(json.dumps(value))
    return str(path)


def as_rows(results, dtype=np.float64):
    return np.column_stack([column(results, name) for name in ("image_id", "bbox", "score", "category_id")]).astype(
        dtype
    )


@pytest.mark.parametrize("dicts_read", [False, True])
@pytest.mark.parametrize("form", ["file", "list"])
@pytest.mark.parametrize(("iou_type", "kind"), [(iou_type, kind) for kind in KINDS for iou_type in KINDS[kind][1]])
def test_the_usual_calls_give_the_same_results_and_output(iou_type, kind, form, dicts_read, tmp_path, capsys):
    truth, results = KINDS[kind][0](1)

    def calls(api):
        coco = api.COCO(saved(truth, tmp_path / "gt.json"))
        found = coco.loadRes(saved(results, tmp_path / "dt.json") if form == "file" else copy.deepcopy(results))
        annotations = copy.deepcopy([coco.anns, found.anns]) if dicts_read else None
        run = finished(api.COCOeval(coco, found, iou_type))
        return run, annotations, re.sub(r"t=[\d.]+s", "", capsys.readouterr().out)

    ours, theirs = calls(OURS), calls(THEIRS)
    assert theirs[0].stats[0] > 0
    assert ours[2] == theirs[2]
    np.testing.assert_equal(ours[1], theirs[1])
    assert_same_results(ours[0], theirs[0])
    assert_same_cells(ours[0], theirs[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_array_is_copied_and_no_dicts_are_built(dtype, device, tmp_path, capsys):
    def calls(api, **options):
        coco, rows = api.COCO(saved(TRUTH, tmp_path / "gt.json")), as_rows(RESULTS, dtype)
        found = coco.loadRes(rows)
        rows[:] = 0
        return finished(api.COCOeval(coco, found, "bbox", **options)), re.sub(r"t=[\d.]+s", "", capsys.readouterr().out)

    (ours, printed), (theirs, expected) = calls(OURS, device=device), calls(THEIRS)
    assert printed == expected
    assert not {"evalImgs", "ious", "eval", "anns", "dataset"} & {*vars(ours), *vars(ours.cocoGt), *vars(ours.cocoDt)}
    assert_same_results(ours, theirs)
    assert_same_cells(ours, theirs)
    assert ours.cocoDt.anns == theirs.cocoDt.anns


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"imgIds": np.array(image_ids(TRUTH)[:3] * 2)},
        {"imgIds": [*image_ids(TRUTH)[2:], 5000]},
        {"imgIds": []},
        {"catIds": [CATEGORIES[3], CATEGORIES[1], 777]},
        {"useCats": 0, "catIds": CATEGORIES[::-1]},
        {"maxDets": [100, 2, 1]},
        {"maxDets": [100, 300, 1000]},
        {"iouThrs": np.linspace(0, 1, 21), "recThrs": np.array([0, 0.3, 1])},
        {"areaRng": [[0, 1e10], [0, 700]], "areaRngLbl": ["all", "medium"]},
        {"iouType": "segm", "useSegm": 0},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_changed_params(changes, from_file, tmp_path):
    def calls(api):
        coco = api.COCO(saved(TRUTH, tmp_path / "gt.json")) if from_file else opened(api, TRUTH)
        run = api.COCOeval(coco, coco.loadRes(copy.deepcopy(RESULTS)), "bbox")
        vars(run.params).update(copy.deepcopy(changes))
        return finished(run)

    ours, theirs = calls(OURS), calls(THEIRS)
    assert_same_results(ours, theirs)
    assert_same_cells(ours, theirs)
    assert_same_results(finished(ours, evaluate=False), theirs)  # now from evalImgs, since they were read


@pytest.mark.parametrize("name", ["coco_val2014_bbox", "coco_val2014_segm", "coco_val2017_keypoints"])
def test_public_data(name, real_data):
    coco = compat.COCO(real_data / name / "gt.json")
    run = compat.COCOeval(coco, coco.loadRes(real_data / name / "dt.json"), name.rpartition("_")[2])
    expected = json.loads((real_data / name / "expect.json").read_text())["stats"]
    np.testing.assert_allclose(finished(run).stats, expected, rtol=1e-14)  # recorded with another NumPy's sums


def test_default_params():
    for iou_type in ("bbox", "segm", "keypoints"):
        np.testing.assert_equal(vars(compat.Params(iou_type)), vars(THEIRS.Params(iou_type)))


@pytest.mark.parametrize("from_entries", [False, True])
def test_accumulating_a_selection_goes_by_id(from_entries):
    coco = opened(OURS, TRUTH)
    run = compat.COCOeval(coco, coco.loadRes(RESULTS), "bbox")
    run.evaluate()
    if from_entries:
        run.evalImgs = list(run.evalImgs)
    p = copy.deepcopy(run.params)
    p.imgIds, p.catIds, p.maxDets, p.recThrs = p.imgIds[3:], p.catIds[2:], [2, 10, 100], [0, 0.5]
    p.iouThrs, p.areaRng, p.areaRngLbl = p.iouThrs[[5, 0]], [p.areaRng[0], p.areaRng[2]], ["all", "medium"]
    run.accumulate(p)
    run.summarize()
    selection = gpucoco.Params(
        image_ids=p.imgIds,
        category_ids=p.catIds,
        max_dets=p.maxDets,
        recall_thresholds=p.recThrs,
        iou_thresholds=p.iouThrs,
        area_ranges=dict(zip(p.areaRngLbl, p.areaRng, strict=True)),
    )
    assert_same_results(run, reference(TRUTH, RESULTS, selection))
    for name, value in {
        "maxDets": [300],
        "iouThrs": [0.3],
        "areaRng": [[1, 2]],
        "imgIds": [5000],
        "catIds": [777],
    }.items():
        wrong = copy.deepcopy(run.params)
        setattr(wrong, name, value)
        with pytest.raises(InvalidConfig, match="evaluated"):
            run.accumulate(wrong)


def test_edits_to_the_dicts_and_to_eval_count(tmp_path):
    def calls(api):
        coco = api.COCO(saved(TRUTH, tmp_path / "gt.json"))
        run = finished(api.COCOeval(coco, coco.loadRes(as_rows(RESULTS)), "bbox"))
        for annotation in coco.loadAnns(coco.getAnnIds(catIds=CATEGORIES[:2])):
            annotation["bbox"][2] *= 0.8
        for result in run.cocoDt.dataset["annotations"]:
            result["area"] *= 3
        finished(run).eval["precision"][:, :, 1] = -1
        run.summarize()
        return run

    assert_same_results(calls(OURS), calls(THEIRS))


def test_copies_and_pickles(tmp_path):
    coco = copy.deepcopy(compat.COCO(saved(TRUTH, tmp_path / "gt.json")))
    run = finished(compat.COCOeval(coco, coco.loadRes(as_rows(RESULTS)), "bbox"))
    assert run.ious
    for twin in (copy.deepcopy(run), pickle.loads(pickle.dumps(run))):
        assert_same_cells(twin, reference(TRUTH, RESULTS))
        assert_same_results(finished(twin), run)
    assert_same_bits(pickle.loads(pickle.dumps(run.eval))["precision"], run.eval["precision"])


def test_what_pycocotools_accepts_is_scored_as_there_with_a_warning():
    truth = copy.deepcopy(TRUTH)
    truth["annotations"][0]["bbox"] = [40, 40, -20, -20]
    stray = [*RESULTS, RESULTS[0] | {"category_id": 777}]
    for gt, results, words in ((truth, RESULTS, "negative size"), (TRUTH, stray, "777")):
        coco = opened(OURS, gt)
        with pytest.warns(EvalWarning, match=words):
            run = finished(compat.COCOeval(coco, coco.loadRes(results), "bbox"))
        assert_same_results(run, reference(gt, results))


@pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")
@pytest.mark.parametrize("caps", [[1, 10, 100], [1, 10, 300]])
@pytest.mark.parametrize("box", [[50, 50, -10, 10], [50, 50, -10, -10]])
def test_a_box_of_negative_size_changes_neither_the_parity_nor_the_ids(box, caps):
    def run(box):
        annotations = [each | {"id": 7 * number} for number, each in enumerate(TRUTH["annotations"])]
        annotations[-1] |= {"bbox": box, "iscrowd": 0}
        coco = opened(OURS, TRUTH | {"annotations": annotations})
        evaluation = compat.COCOeval(coco, coco.loadRes(copy.deepcopy(RESULTS)), "bbox")
        evaluation.params.maxDets = caps
        return finished(evaluation)

    negative, far_away = run(box), run([1e6, 1e6, 10, 10])
    assert_same_results(negative, far_away)
    missed = [each.analyses().tables().missed["ground_truth_id"].to_pylist() for each in (negative, far_away)]
    assert missed[0] == missed[1]
    assert 7 * (len(TRUTH["annotations"]) - 1) in missed[0]


@pytest.mark.filterwarnings("ignore::gpucoco.EvalWarning")
@pytest.mark.parametrize("renumber", [lambda id: id - 1, lambda id: id % 7 + 1], ids=["zero", "repeated"])
def test_parity(renumber):
    truth = TRUTH | {"annotations": [a | {"id": renumber(a["id"])} for a in TRUTH["annotations"]]}
    results = [*RESULTS, *(a | {"score": 0.9} for a in TRUTH["annotations"])]
    params = gpucoco.Params(max_dets=[1, 10, 300])
    for parity, expected in (("strict", reference(truth, results, params)), ("corrected", None)):
        coco = opened(OURS, truth)
        run = compat.COCOeval(coco, coco.loadRes(results), "bbox", parity=parity)
        run.params.maxDets = list(params.caps)
        stats = finished(run).stats
        assert_same_bits(stats, (expected or gpucoco.evaluate(TRUTH, results, params)).stats)
        assert run.evalImgs
        assert_same_bits(finished(run, evaluate=False).stats, stats)


def test_errors(tmp_path):
    coco = compat.COCO(saved(TRUTH, tmp_path / "gt.json"))
    stray = [*RESULTS, RESULTS[0] | {"image_id": 5000}]
    for results in (stray, as_rows(stray), saved(stray, tmp_path / "dt.json")):
        with pytest.raises(AssertionError, match=r"Results do not correspond.*5000"):
            coco.loadRes(results)
    for results, words in (({}, "list of dicts"), (np.zeros((2, 6)), "N, 7")):
        with pytest.raises(InvalidAnnotation, match=words):
            coco.loadRes(results)
    with pytest.raises(InvalidAnnotation, match="use loadRes"):
        compat.COCO(tmp_path / "dt.json").getImgIds()
    run = compat.COCOeval(coco, coco.loadRes([]), "bbox")
    for step, words in ((run.accumulate, "evaluate"), (run.summarize, "accumulate")):
        with pytest.raises(InvalidConfig, match=words):
            step()
    assert finished(run).stats[0] == 0


def test_queries(tmp_path, capsys):
    truth = TRUTH | {
        "info": {"year": 1},
        "categories": [c | {"supercategory": c["id"] % 2} for c in TRUTH["categories"]],
    }
    images, captions = image_ids(truth), [{"image_id": image_ids(truth)[1], "caption": "a box"}]

    def calls(api):
        coco = api.COCO(saved(truth, tmp_path / "gt.json"))
        captioned = coco.loadRes(saved(captions, tmp_path / "captions.json"))
        capsys.readouterr()
        coco.info()
        captioned.showAnns(captioned.loadAnns(1))
        return [
            capsys.readouterr().out,
            captioned.dataset,
            [coco.anns, coco.imgs, coco.cats, dict(coco.imgToAnns), dict(coco.catToImgs)],
            [coco.getAnnIds(), coco.getAnnIds(images[0]), coco.getAnnIds(images[::-1], CATEGORIES[:3], [500, 9216])],
            [coco.getAnnIds(iscrowd=False), coco.getAnnIds(catIds=np.int64(CATEGORIES[1]), iscrowd=1)],
            [coco.getCatIds(), coco.getCatIds([f"class {CATEGORIES[1]}"]), coco.getCatIds([], [1], CATEGORIES[1:])],
            [coco.getImgIds(), coco.getImgIds(images[:4]), coco.getImgIds(catIds=CATEGORIES[1])],
            [sorted(coco.getImgIds(images[:7], CATEGORIES[1:3]))],
            [coco.loadAnns([2, 1]), coco.loadCats(CATEGORIES[0]), coco.loadImgs(np.array(images[:2]))],
            coco.loadNumpyAnnotations(as_rows(RESULTS)),
        ]

    assert calls(OURS) == calls(THEIRS)


def test_a_subclass_may_build_its_own_index(tmp_path):
    class Indexed(compat.COCO):
        def createIndex(self):
            super().createIndex()
            self.by_name = {category["name"]: id for id, category in self.cats.items()}

    assert len(Indexed(annotation_file=saved(TRUTH, tmp_path / "gt.json")).by_name) == len(CATEGORIES)


def test_masks_of_annotations_and_their_drawing():
    figure = pytest.importorskip("matplotlib.pyplot")
    figure.switch_backend("agg")
    truth, _ = KINDS["masks"][0](2)
    ours, theirs = opened(OURS, truth), opened(THEIRS, truth)
    for annotation in truth["annotations"]:
        np.testing.assert_array_equal(ours.annToMask(annotation), theirs.annToMask(annotation))
    ours.showAnns(truth["annotations"], draw_bbox=True)
    drawn = len(figure.gca().patches) + len(figure.gca().images)
    assert drawn == 2 * len(truth["annotations"])
    truth, _ = KINDS["keypoints"][0](2)
    truth["categories"] = [category | {"skeleton": [[1, 2], [2, 3]]} for category in truth["categories"]]
    opened(OURS, truth).showAnns(truth["annotations"])
    assert figure.gca().lines
    figure.close("all")


def test_download(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.jpg").write_bytes(b"pixels")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.jpg"
            images = [("a.jpg", url), ("../b.jpg", url), ("c.jpg", (tmp_path / "a.jpg").as_uri())]
            coco = compat.COCO(
                {"images": [{"id": n, "file_name": f, "coco_url": u} for n, (f, u) in enumerate(images)]}
            )
            coco.download(tmp_path / "images", [0])
            for id in (1, 2):
                with pytest.raises(InvalidAnnotation, match="within tarDir"):
                    coco.download(tmp_path / "images", [id])
        finally:
            server.shutdown()
    assert {path.name: path.read_bytes() for path in (tmp_path / "images").iterdir()} == {"a.jpg": b"pixels"}


def test_the_spellings_of_faster_coco_eval(capsys):
    faster = pytest.importorskip("faster_coco_eval")

    def calls(api):
        coco, lines = api.COCO(copy.deepcopy(TRUTH)), []
        found = coco.loadRes(copy.deepcopy(RESULTS))
        run = api.COCOeval_faster(coco, found, iouType="bbox", lvis_style=False, print_function=lines.append)
        run.params.imgIds = image_ids(TRUTH)[1:]
        run.run()
        assert sum("Average" in line for line in lines) >= 12
        return run.stats_as_dict

    ours, theirs = calls(compat), calls(faster)
    assert ours == pytest.approx(theirs, abs=1e-12)
    assert "Average" not in capsys.readouterr().out


@pytest.mark.parametrize("images", [slice(None), slice(2)])
def test_lvis_style(images, tmp_path):
    truth = {
        "images": [
            i | {"neg_category_ids": CATEGORIES[:2], "not_exhaustive_category_ids": []} for i in TRUTH["images"]
        ],
        "categories": [c | {"frequency": "rcf"[n % 3]} for n, c in enumerate(TRUTH["categories"])],
        "annotations": TRUTH["annotations"],
    }
    coco = compat.COCO(saved(truth, tmp_path / "gt.json"))
    run = compat.COCOeval_faster(coco, coco.loadRes(RESULTS), "bbox", lvis_style=True)
    run.params.imgIds = image_ids(truth)[images]
    expected = gpucoco.evaluate(truth, RESULTS, gpucoco.Params(image_ids=run.params.imgIds))
    assert_same_bits(finished(run).stats, expected.stats)
    assert_same_bits(run.eval["precision"][..., 0], expected.precision)
    assert [run.stats_as_dict[name] for name in ("AP_all", "APr", "APc", "APf")] == list(expected.stats[[0, 6, 7, 8]])
    assert_same_results(finished(compat.COCOeval(coco, run.cocoDt, "bbox")), reference(TRUTH, RESULTS))
    later = compat.COCOeval_faster(coco, run.cocoDt, "bbox")
    later.lvis_style = True
    later.params.imgIds = run.params.imgIds
    assert_same_bits(finished(later).stats, expected.stats)
    later.lvis_style = False
    later.params.imgIds = image_ids(truth)
    assert_same_results(finished(later), reference(TRUTH, RESULTS))


def test_use_area_is_not_passed_over():
    truth, results = figures(0)
    coco = compat.COCO(truth)
    run = compat.COCOeval_faster(coco, coco.loadRes(results), "keypoints")
    run.use_area = False
    with pytest.raises(gpucoco.InvalidConfig, match="use_area=False needs faster-coco-eval"):
        run.evaluate()


@pytest.mark.parametrize("bad", [{"bbox": [1, 2, 3]}, {"area": "large"}, {"bbox": [0, 0, float("inf"), 1]}])
@pytest.mark.parametrize("chosen", [[1, 2, 3], [3]])
def test_an_error_numbers_a_record_as_the_file_does(tmp_path, bad, chosen):
    box = {"category_id": 1, "bbox": [0, 0, 5, 5], "area": 25, "iscrowd": 0}
    annotations = [box | {"id": id, "image_id": image} for id, image in enumerate([2, 3, 1, 1, 2], 1)]
    annotations[1] |= bad
    truth = {"images": [{"id": id} for id in (1, 2, 3)], "categories": [{"id": 1}], "annotations": annotations}
    coco = compat.COCO(saved(truth, tmp_path / "gt.json"))
    run = compat.COCOeval(coco, coco.loadRes([box | {"image_id": 3, "score": 1}]), "bbox")
    run.params.imgIds = chosen
    with pytest.raises(InvalidAnnotation, match="record 1:"):
        run.evaluate()
