"""`analyses()` of each interface. test_coco_evaluator.py has it on two ranks."""

import pickle

import numpy as np
import pytest

from gpucoco import InvalidConfig, Params, compare
from gpucoco.analyses import cells_in_order
from gpucoco.compat import COCOeval
from tests.analysis_scenes import fed
from tests.oracle import load_coco, reference
from tests.scenes import image_ids, scene
from tests.test_min_score import expected_missed, listed_missed
from tests.test_tables import expected_per_class, expected_per_image

TRUTH, RESULTS = scene(8, images=11)
IDS = image_ids(TRUTH)[2:]
RUN = reference(TRUTH, RESULTS, Params(image_ids=IDS))


def assert_analyses(cells):
    tables = cells.tables(with_boxes=True)
    assert tables.per_image.to_pylist() == expected_per_image(RUN)
    assert tables.per_class.to_pylist() == expected_per_class(RUN)
    assert listed_missed(tables) == expected_missed(RUN)
    assert (
        cells.error_types().counts == fed(TRUTH, RESULTS, Params(error_analysis=True)).error_types(image_ids=IDS).counts
    )


def test_cocoeval(device):
    coco = load_coco(TRUTH)
    run = COCOeval(coco, coco.loadRes([dict(result) for result in RESULTS]), "bbox", device=device)
    with pytest.raises(InvalidConfig, match="evaluate"):
        run.analyses()
    run.params.imgIds = IDS
    run.evaluate()
    assert_analyses(run.analyses())
    assert list(run.analyses(retain_iou=False).tables()) == ["per_image", "per_class"]
    run.params.useCats = 0
    run.evaluate()
    assert len(run.analyses().tables().per_class) == 1


def test_coco_evaluator():
    scenes = pytest.importorskip("tests.torch_scenes")
    from gpucoco.torch import CocoEvaluator

    evaluator = CocoEvaluator(TRUTH, ["bbox"], retain_iou=True, error_analysis=True)
    evaluator.update(scenes.predictions(RESULTS, IDS))
    cells = evaluator.analyses()
    with pytest.raises(InvalidConfig, match="iou_type"):
        evaluator.analyses("segm")
    evaluator.cleanup()
    assert_analyses(cells)


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_metric(average):
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import MeanAveragePrecision
    from tests.torch_scenes import metric_inputs

    preds, target = metric_inputs(8, images=11, masks=True)
    metric = MeanAveragePrecision(iou_type=("bbox", "segm"), average=average, retain_iou=True, error_analysis=True)
    metric.update(preds, [entry | {"image_id": 50 - number} for number, entry in enumerate(target)])
    with pytest.raises(InvalidConfig, match="iou_type"):
        metric.analyses()
    result = metric.compute()
    cells = metric.analyses("segm")
    metric.reset()
    assert cells.error_types().ap == pytest.approx(result["segm_map_50"].item(), abs=1e-7)
    tables = cells.tables()
    assert tables.per_image["image_id"].to_pylist() == list(range(40, 51))
    assert tables.per_image["n_dt"].to_pylist() == [len(entry["scores"]) for entry in preds[::-1]]
    assert len(tables.missed) == sum(tables.per_image["fn_at_50"].to_pylist())
    assert cells.operating_points(iou=0.6).iou == pytest.approx(0.6)
    assert not len(compare(cells, cells, 4).worse_images)


def test_images_that_are_left_out_take_no_part(device):
    evaluator = fed(TRUTH, RESULTS, Params(retain_iou=True, error_analysis=True), device=device)
    with evaluator._open_matches() as matches:
        assert_analyses(cells_in_order(matches, {id: matches.images.positions[id] for id in sorted(IDS)}))


def named_run(order, folder=None, **options):
    from gpucoco.torch import MeanAveragePrecision
    from tests.torch_scenes import metric_inputs

    preds, target = metric_inputs(8, images=11)
    if folder:
        target = [entry | {"file_name": folder / f"{n % 2}" / f"{n // 2}.jpg"} for n, entry in enumerate(target)]
    metric = MeanAveragePrecision(**options)
    for n in order:
        metric.update([preds[n] | {"scores": preds[n]["scores"].double() + n * 1e-9}], [target[n]])  # no ties
    return metric


def test_names_change_no_figure_and_last_through_a_pickle(tmp_path):
    pytest.importorskip("torchmetrics")
    plain = named_run(range(11)).compute()
    first = plain["classes"][0].item()
    metric = pickle.loads(pickle.dumps(named_run(range(11), tmp_path, class_names={first: "cat", 999: "absent"})))
    assert all(value.equal(plain[name]) for name, value in metric.compute().items())
    tables = metric.analyses().tables()
    assert tables.per_class["category_name"].to_pylist() == ["cat", *map(str, plain["classes"][1:].tolist())]
    files = [f"{n % 2}/{n // 2}.jpg" for n in range(11)]
    assert tables.per_image["image_id"].to_pylist() == tables.per_image["file_name"].to_pylist() == files
    by_option = named_run(range(11), file_names=files).analyses().tables().per_image
    assert by_option.equals(tables.per_image)


def test_micro_averaging_borrows_no_class_name():
    pytest.importorskip("torchmetrics")
    cells = named_run(range(11), average="micro", class_names=["cat", "dog"]).analyses()
    assert cells.tables().per_class["category_name"].to_pylist() == ["all"]


def test_runs_compare_whatever_their_order_and_folder(tmp_path):
    pytest.importorskip("torchmetrics")
    a = named_run(range(11), tmp_path / "here").analyses()
    b = named_run([5, 2, 9, 0, 1, 10, 3, 4, 8, 7, 6], tmp_path / "a" / "copy").analyses()
    comparison = compare(a, b, 20)
    assert (comparison.draws["AP"][:, 0] == comparison.draws["AP"][:, 1]).all()
    assert (comparison.draws["AP"] == compare(b, a, 20).draws["AP"]).all()
    assert not len(comparison.worse_images)


def test_runs_compare_whatever_their_source(tmp_path):
    """The metric knows only the files, and numbers the classes from 0. Its grid is rounded to float32."""
    torch = pytest.importorskip("torch")
    from gpucoco.torch import CocoEvaluator, MeanAveragePrecision
    from tests import test_flat_tables as flat
    from tests.test_ecosystem_objects import columns

    def image(records, id, labels=None):
        boxes, scores, ids = columns(records, id)
        ids = ids if labels is None else np.searchsorted(labels, ids)
        return {"boxes": torch.tensor(boxes), "scores": torch.tensor(scores), "labels": torch.tensor(ids)}

    def by_files(files, results):
        labels = sorted(flat.NAMES)
        metric = MeanAveragePrecision(class_names=[flat.NAMES[id] for id in labels], retain_iou=True)
        for id, file in reversed(files.items()):
            target = image(flat.TRUTH["annotations"], id, labels) | {"file_name": f"copy/{file}"}
            metric.update([image(results, id, labels)], [target])
        return metric.analyses()

    files = {each["id"]: each["file_name"] for each in flat.TRUTH["images"]}
    fewer = flat.RESULTS[::2]
    whole, half = (fed(flat.TRUTH, results, Params(retain_iou=True)) for results in (flat.RESULTS, fewer))
    loop = CocoEvaluator(flat.TRUTH, ["bbox"])
    loop.update({id: image(fewer, id) for id in files})
    metric = by_files(files, fewer)
    for other in (loop.analyses(), metric):
        assert compare(whole, other, 20).metrics == compare(whole, half, 20).metrics
        assert compare(other, whole, 20).per_class == compare(half, whole, 20).per_class
    with pytest.raises(InvalidConfig, match="different images"):
        compare(whole, by_files({id: f"other {file}" for id, file in files.items()}, fewer))
    compare(whole, metric, 20).write_report(tmp_path / "page.html", whole, metric)
    assert "Images that got worse" in (tmp_path / "page.html").read_text("utf-8")


def by_labels(results, order, extra=None):
    """A metric whose labels are the positions of the classes in `order`. It finds one object of the `extra` label."""
    import torch

    from gpucoco.torch import MeanAveragePrecision
    from tests import test_flat_tables as flat
    from tests.test_ecosystem_objects import IDS, columns

    def image(records, id):
        boxes, scores, ids = columns(records, id)
        labels = torch.tensor([order.index(each) for each in ids], dtype=int)
        return {"boxes": torch.tensor(boxes), "scores": torch.tensor(scores), "labels": labels, "image_id": id}

    metric = MeanAveragePrecision(class_names=[flat.NAMES.get(id, f"other {id}") for id in order], retain_iou=True)
    results = results + [results[0] | {"category_id": extra, "score": 1e-9}] * (extra is not None)
    metric.update([image(results, id) for id in IDS], [image(flat.TRUTH["annotations"], id) for id in IDS])
    return metric.analyses()


@pytest.mark.parametrize(("order", "extra"), [([8, 3, 7], None), ([7, 8, 3, 50], 50), ([50, 8, 7, 3], 50)])
def test_runs_compare_whatever_the_order_of_their_classes(order, extra, tmp_path):
    """An extra class has no ground truth, and its label may be the other run's id of another class."""
    pytest.importorskip("torchmetrics")
    from tests import test_flat_tables as flat

    fewer = flat.RESULTS[::2]
    other = by_labels(fewer, order, extra)
    runs = [fed(flat.TRUTH, results, Params(retain_iou=True)) for results in (flat.RESULTS, fewer)]
    for whole, half in (runs, [by_labels(results, [3, 7, 8]) for results in (flat.RESULTS, fewer)]):
        found, expected = compare(whole, other, 20), compare(whole, half, 20)
        assert found.per_class == expected.per_class
        assert found.draws["AP"] == pytest.approx(expected.draws["AP"], abs=1e-15)  # The mean has another order.
        found.write_report(tmp_path / "page.html", whole, other)
        turned = compare(other, whole, 20).per_class.sort_by("category_name")
        assert turned["a"] == expected.per_class.sort_by("category_name")["b"]


def test_coco_evaluator_takes_names():
    scenes = pytest.importorskip("tests.torch_scenes")
    from gpucoco.torch import CocoEvaluator

    names = {category["id"]: f"kind {category['id']}" for category in TRUTH["categories"]}
    evaluator = CocoEvaluator(TRUTH, ["bbox"], class_names=names, file_names={id: f"{id}.png" for id in IDS})
    evaluator.update(scenes.predictions(RESULTS, IDS))
    tables = evaluator.analyses().tables()
    assert tables.per_class["category_name"].to_pylist() == [names[id] for id in sorted(names)]
    assert tables.per_image["file_name"].to_pylist() == [f"{id}.png" for id in sorted(IDS)]
