"""`analyses()` of each interface. test_coco_evaluator.py has it on two ranks."""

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
