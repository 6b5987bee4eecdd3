"""A young model's NaN is a false positive where that is asked for, and always in the torch classes."""

import json

import numpy as np
import pytest
from pycocotools import mask

import gpucoco
from gpucoco import Detections, EvalWarning, InvalidAnnotation, Params, StreamingEvaluator, Targets
from gpucoco.cli import main
from gpucoco.state import manager
from tests.compat_calls import KINDS, masked
from tests.oracle import assert_same_bits, reference
from tests.scenes import as_detections, as_dicts, column, image_ids, on_images, scene

pytestmark = pytest.mark.kernels

TRUTH, RESULTS = scene(3, "distinct")
LAST = float(np.finfo(np.float32).min)


def spoiled(results):
    """Results with numbers that are not finite, and the finite ones that they stand for: boxes far from everything."""
    given = [dict(result) for result in results]
    meant = [dict(result) for result in results]
    for row in range(0, len(results), 4):
        value = (np.nan, np.inf, -np.inf)[row % 3]
        width, height = results[row]["bbox"][2:]
        if row % 8:
            given[row]["score"] = value
            meant[row] |= {"score": LAST, "bbox": [1e6, 1e6, width, height]}
        else:
            given[row]["bbox"] = [0, 0, value, height]
            meant[row]["bbox"] = [0, 0, 0, 0]
    return given, meant


def assert_same_curves(summary, run):
    for name in ("precision", "recall"):
        assert_same_bits(getattr(summary, name), run.eval[name])


@pytest.mark.parametrize("params", [Params(), Params(retain_iou=True), Params(error_analysis=True)])
@pytest.mark.parametrize("pending_rows", [0, 10_000])
def test_boxes(device, monkeypatch, params, pending_rows):
    monkeypatch.setattr(manager, "PENDING_ROWS", pending_rows)
    given, meant = spoiled(RESULTS)
    evaluator = StreamingEvaluator(TRUTH, params, device=device, non_finite="false_positive")
    for id in image_ids(TRUTH):
        evaluator.update(as_detections(on_images(given, [id]), device.put))
    with pytest.warns(EvalWarning, match=f"^{len(RESULTS[::4])} detection.* not finite") as warned:
        summary, partial = evaluator.snapshot(), evaluator.snapshot_to_partial()
    assert len(warned) == 1
    assert_same_curves(summary, reference(TRUTH, meant))
    assert_same_curves(StreamingEvaluator.from_partials(TRUTH, params, [partial]).snapshot(), reference(TRUTH, meant))


def test_other_faults_are_still_refused(device):
    given, _ = spoiled(RESULTS)
    given[9]["category_id"] = 777
    with pytest.raises(InvalidAnnotation, match="record 9: category_ids is 777"):
        gpucoco.evaluate(TRUTH, as_detections(given, device.put), device=device, non_finite="false_positive")
    with pytest.raises(InvalidAnnotation, match="record 0: boxes"):
        gpucoco.evaluate(TRUTH, as_detections(given, device.put), device=device)
    found = Detections.from_dicts(as_dicts(RESULTS, image_ids(TRUTH)), box_format="xywh")
    targets = Targets(
        counts=found.counts, category_ids=found.category_ids, boxes=found.boxes * np.nan, box_format="xywh"
    )
    with pytest.raises(InvalidAnnotation, match="targets"):
        StreamingEvaluator(device=device, non_finite="false_positive").update(found, targets)


def labels_of(results, put):
    names = {"image_ids": "image_id", "category_ids": "category_id", "scores": "score"}
    return {field: put(column(results, name)) for field, name in names.items()}


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("iou_type", ["segm", "boundary"])
def test_masks(device, iou_type, on_host):
    truth, results = masked(6)
    put = np.asarray if on_host else device.put
    pixels = np.array([mask.decode(result["segmentation"]) for result in results], np.float32)
    areas = pixels.sum(axis=(1, 2))
    blank, given = pixels.copy(), pixels.copy()
    blank[::3] = 0
    given[::3, 0, 0] = np.nan

    def summary(masks, **options):
        detections = Detections(**labels_of(results, put), masks=put(masks), areas=put(areas))
        return gpucoco.evaluate(truth, detections, Params(iou_type=iou_type), device=device, **options)

    with pytest.warns(EvalWarning, match=f"^{len(results[::3])} detection"):
        assert_same_bits(summary(given, non_finite="false_positive").precision, summary(blank).precision)


@pytest.mark.parametrize("detection_area", [None, "box"])
def test_keypoints(device, detection_area):
    truth, results = KINDS["keypoints"][0](6)
    points = column(results, "keypoints").reshape(-1, 17, 3)
    far, given = points.copy(), points.copy()
    far[::3] = 1e9
    given[::3, 5, 0] = np.nan
    params = Params(iou_type="keypoints", detection_area=detection_area)

    def summary(keypoints, **options):
        geometry = {"keypoints": device.put(keypoints), "boxes": device.put(np.full((len(points), 4), 50.0))}
        detections = Detections(**labels_of(results, device.put), **geometry, box_format="xywh")
        return gpucoco.evaluate(truth, detections, params, device=device, **options)

    with pytest.warns(EvalWarning, match="not finite"):
        assert_same_bits(summary(given, non_finite="false_positive").precision, summary(far).precision)


def test_the_command(tmp_path, capsys):
    given, meant = spoiled(RESULTS)
    (tmp_path / "gt.json").write_text(json.dumps(TRUTH))
    (tmp_path / "dt.json").write_text(json.dumps(given))
    command = ["eval", str(tmp_path / "gt.json"), str(tmp_path / "dt.json"), "--json"]
    assert main(command) == 1
    assert "--non-finite false_positive" in capsys.readouterr().err
    assert main([*command, "--non-finite", "false_positive"]) == 0
    printed = capsys.readouterr()
    assert_same_bits(json.loads(printed.out)["stats"], reference(TRUTH, meant).stats)
    assert "not finite" in printed.err


def test_the_torch_classes_warn_once_an_epoch():
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchmetrics")
    from gpucoco.torch import CocoEvaluator, MeanAveragePrecision
    from tests.torch_scenes import predictions

    truth, results = masked(6, boxes=True)
    batch = predictions(results, image_ids(truth))
    best = max(batch.values(), key=lambda entry: len(entry.get("scores", ())))
    best["scores"][:2] = torch.nan
    evaluator = CocoEvaluator(truth, ["bbox", "segm"])
    metric = MeanAveragePrecision(average="micro")
    for _ in range(2):
        evaluator.update(batch)
        metric.update([best], [{"boxes": best["boxes"], "labels": best["labels"]}])
        for finish in (evaluator.accumulate, metric.compute):
            with pytest.warns(EvalWarning, match="^2 detection") as warned:
                finish()
            assert len(warned) == 1
        assert metric.compute()["mar_100"] < 1
        evaluator.cleanup()
        metric.reset()
