"""`compat.install` against the real packages: what could be imported and called before still can be."""

import copy
import importlib
import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpucoco import compat
from tests.scenes import scene
from tests.test_keypoints import figures as poses
from tests.test_lvis import federated, lvis_reference  # noqa: F401

TRUTH, RESULTS = scene(3)
PACKAGES = ("pycocotools", "faster_coco_eval", "lvis", "xtcocotools")


@pytest.fixture
def install(lvis_reference, monkeypatch):  # noqa: F811
    """Installs when it is called, until the end of the test."""
    faster = pytest.importorskip("faster_coco_eval")
    for module, names in ((faster, ["COCO", "COCOeval_faster"]), (sys.modules["lvis.vis"], ["LVIS", "LVISResults"])):
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name))

    def loaded():
        return {name: module for name, module in sys.modules.items() if name.partition(".")[0] in PACKAGES}

    importlib.import_module("pycocotools.cocoeval")
    before = loaded()
    yield lambda: compat.install(faster_coco_eval=True, lvis=True)
    for name in loaded().keys() - before.keys():
        del sys.modules[name]
    sys.modules.update(before)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_every_name_of_every_module_remains(install):
    modules = ["pycocotools", "pycocotools.coco", "pycocotools.cocoeval", "pycocotools.mask", "pycocotools._mask"]
    modules += ["lvis", "lvis.lvis", "lvis.results", "lvis.eval", "lvis.vis", "lvis.colormap"]
    modules += [f"faster_coco_eval{part}" for part in ("", ".core", ".core.mask", ".core.faster_eval_api")]
    before = {name: dict(vars(importlib.import_module(name))) for name in modules}
    install()
    install()
    for name, names in before.items():
        assert names.keys() <= vars(importlib.import_module(name)).keys()
        assert importlib.util.find_spec(name)
    assert sys.modules["pycocotools"].cocoeval.COCOeval is compat.COCOeval
    assert sys.modules["pycocotools.mask"].encode is compat.mask.encode
    assert before["pycocotools.coco"]["COCO"].loadRes.__globals__["COCO"] is not compat.COCO


@pytest.mark.filterwarnings("ignore:.*have ignore set")
def test_the_classes_have_the_real_ones_names_and_arguments(install, tmp_path):
    truth, results = federated(0)
    path = tmp_path / "gt.json"
    path.write_text(json.dumps(truth))

    def objects():
        import faster_coco_eval
        import lvis
        from pycocotools import coco, cocoeval

        made = []
        for reader, evaluation in (
            (coco.COCO, cocoeval.COCOeval),
            (faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
        ):
            ground_truth = reader(str(path))
            found = ground_truth.loadRes(copy.deepcopy(results))
            run = evaluation(ground_truth, found, "bbox")
            run.evaluate()
            run.accumulate()
            run.summarize()
            made += ground_truth, found, run, run.params
        run = lvis.LVISEval(str(path), copy.deepcopy(results), "bbox")
        return [*made, run.lvis_gt, run.lvis_dt, run, run.params]

    def arguments(method):
        parameters = inspect.signature(method).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    real = objects()
    install()
    missing = set()
    for theirs, ours in zip(real, objects(), strict=True):
        assert type(ours) is not type(theirs)
        for name in public(theirs):
            is_method = getattr(getattr(theirs, name), "__self__", None) is theirs
            wanted = arguments(getattr(theirs, name)) if is_method else []
            if not hasattr(ours, name) or (wanted and arguments(getattr(ours, name))[: len(wanted)] != wanted):
                missing.add(f"{type(theirs).__module__}.{name}")
    assert missing == {f"lvis.eval.{name}" for name in ("compute_iou", "evaluate_img", "eval_imgs", "ious")}


def test_faster_coco_eval_does_what_gpucoco_does_not(install):
    import faster_coco_eval as faster

    def calls():
        ground_truth = faster.COCO(TRUTH, use_deepcopy=True)
        runs = []
        for options in ({}, {"ranges": {"tiny": [0, 600], "other": [600, 1e10]}}, {"extra_calc": True}):
            runs.append(
                faster.COCOeval_faster(ground_truth, ground_truth.loadRes(copy.deepcopy(RESULTS)), "bbox", **options)
            )
            runs[-1].run()
        figures = [*runs[0].all_stats, runs[0].extended_metrics["map"], *runs[1].stats, runs[2].compute_mIoU()]
        return runs[0], [*figures, len(ground_truth.loadRes(copy.deepcopy(RESULTS), min_score=0.6).anns)]

    _, expected = calls()
    install()
    run, figures = calls()
    assert isinstance(run, compat.COCOeval)
    np.testing.assert_allclose(figures, expected, rtol=0, atol=1e-12)
    assert pickle.loads(pickle.dumps(run)).stats_as_dict == run.stats_as_dict


@pytest.mark.parametrize(("name", "value"), [("use_area", False), ("extra_calc", True)])
def test_an_option_that_is_set_later_counts(install, name, value):
    import faster_coco_eval as faster

    truth, results = poses(0) if name == "use_area" else (TRUTH, RESULTS)

    def calls(*later):
        ground_truth = faster.COCO(truth, use_deepcopy=True)
        found = ground_truth.loadRes(copy.deepcopy(results))
        run = faster.COCOeval_faster(ground_truth, found, "keypoints" if name == "use_area" else "bbox")
        params = run.params
        for option in later:
            setattr(run, option, value)
        params.imgIds = params.imgIds[1:]
        run.run()
        return run.stats.tolist(), run.matched

    expected = calls(name)
    assert expected != calls()
    install()
    assert calls(name) == expected


def quoted(truth):
    images = [image | {"id": str(image["id"])} for image in truth["images"]]
    annotations = [each | {"image_id": str(each["image_id"])} for each in truth["annotations"]]
    return truth | {"images": images, "annotations": annotations}


def test_faster_coco_evals_habits_give_its_figures(install, tmp_path):
    import faster_coco_eval as faster

    path = tmp_path / "gt.json"
    path.write_text(json.dumps(quoted(TRUTH)))
    crowded = [result | {"score": result["score"] / 2 + 0.5} for result in RESULTS[:1] * 120] + RESULTS
    some = [image["id"] for image in TRUTH["images"][::2]]

    def calls():
        seen = []
        for source in (TRUTH, quoted(TRUTH), str(path)):
            truth = faster.COCO(source, use_deepcopy=True)
            for caps in ([1, 10, 100], [100, 300, 1000], [1, 100, 300]):
                lines = []
                found = truth.loadRes(copy.deepcopy(crowded))
                run = faster.COCOeval_faster(truth, found, "bbox", print_function=lines.append)
                run.params.maxDets = caps
                if caps[-1] == 300:
                    run.params.imgIds = some
                run.evaluate()
                seen.append(run.eval["recall"].ravel())
                str(run)
                seen += run.stats, [run.stats_as_dict["AP_all"], any("Average Precision" in line for line in lines)]
            seen += sorted(truth.getImgIds()), sorted(truth.get_ann_ids(img_ids=some)), sorted(truth.get_cat_ids())
            seen += sorted(truth.get_img_ids()), sorted(truth.getAnnIds(None, None, None, False))
        return np.concatenate(seen)

    expected = calls()
    install()
    np.testing.assert_allclose(calls(), expected, rtol=0, atol=1e-12)
    assert "1" in sys.modules["pycocotools.coco"].COCO({"images": [{"id": "1"}]}).imgs


def test_without_the_real_packages():
    script = f"""
import sys
class Absent:
    def find_spec(self, name, path, target=None):
        if name in {PACKAGES}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
from gpucoco import compat
compat.install()
assert not {{"faster_coco_eval", "lvis", "torch"}} & sys.modules.keys()
compat.install(faster_coco_eval=True, lvis=True, xtcocotools=True)
import pycocotools.coco, pycocotools.mask as mask, faster_coco_eval.core.mask, xtcocotools.mask
from pycocotools.cocoeval import COCOeval, Params, maskUtils
from faster_coco_eval import COCO, COCOeval_faster, init_as_pycocotools
from lvis import LVIS, LVISEval, LVISResults
from xtcocotools.cocoeval import COCOeval as PoseEval
init_as_pycocotools()
assert (mask.iou, pycocotools.coco.COCO, COCOeval) == (compat.mask.iou, compat.COCO, compat.COCOeval)
assert issubclass(COCO, compat.COCO) and issubclass(COCOeval_faster, compat.COCOeval_faster)
assert pycocotools.__version__ == compat.__version__ and issubclass(PoseEval, COCOeval)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
