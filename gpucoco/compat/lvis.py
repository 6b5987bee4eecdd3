"""The classes of the lvis package."""

import logging
import math
import os
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import gpucoco.params
from gpucoco.compat import inputs
from gpucoco.compat.coco import COCO, download_image
from gpucoco.compat.faster import COCOeval_faster
from gpucoco.compat.sources import AnnotationFile, Record, Results
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.protocols import Figure
from gpucoco.protocols.protocol import NO_CAP

__all__ = ["LVIS", "LVISEval", "LVISResults", "Params"]

Path = str | os.PathLike[str]


def lvis_name(figure: Figure, cap: int) -> str:
    """The lvis package's name for a figure: "AP50", "APr", "AR@300", "ARs@300" and so on."""
    return figure.name if figure.kind == "AP" else f"AR{'' if figure.area == 'all' else figure.area[0]}@{cap}"


def _records(by_id: dict[Id, Record], ids: Iterable[Id] | None) -> list[Record]:
    return [by_id[id] for id in (by_id if ids is None else ids)]


class LVIS(COCO):
    """The lvis package's annotation file. Its dicts are built when one is first read. A filter of None keeps all."""

    logger = logging.getLogger("lvis")

    def __init__(self, annotation_path: Path) -> None:
        self._source = AnnotationFile(annotation_path)

    @property
    def img_ann_map(self) -> dict[Id, list[Record]]:
        """Each image's annotations."""
        return self.imgToAnns

    @property
    def cat_img_map(self) -> dict[Id, list[Id]]:
        """The image of each of a category's annotations."""
        return self.catToImgs

    def get_ann_ids(
        self,
        img_ids: Iterable[Id] | None = None,
        cat_ids: Iterable[Id] | None = None,
        area_rng: Sequence[float] | None = None,
    ) -> list[Id]:
        """The annotations that pass every filter. With `cat_ids`, those without area are left out."""
        kept = self.dataset["annotations"] if img_ids is None else inputs.annotations_on(self, img_ids)
        if cat_ids is not None or area_rng is not None:
            categories = set(self.cats if cat_ids is None else cat_ids)
            low, high = (0, math.inf) if area_rng is None else area_rng
            kept = [each for each in kept if each["category_id"] in categories and low < each["area"] < high]
        return [annotation["id"] for annotation in kept]

    def get_cat_ids(self) -> list[Id]:
        """All categories, in the file's order."""
        return list(self.cats)

    def get_img_ids(self) -> list[Id]:
        """All images, in the file's order."""
        return list(self.imgs)

    def load_anns(self, ids: Iterable[Id] | None = None) -> list[Record]:
        """The annotations with these ids."""
        return _records(self.anns, ids)

    def load_cats(self, ids: Iterable[Id] | None) -> list[Record]:
        """The categories with these ids."""
        return _records(self.cats, ids)

    def load_imgs(self, ids: Iterable[Id] | None) -> list[Record]:
        """The images with these ids."""
        return _records(self.imgs, ids)

    def download(self, save_dir: Path, img_ids: Iterable[Id] | None = None) -> None:  # type: ignore[override]
        """Fetch the images that `save_dir` lacks from their `coco_url`."""
        for image in self.load_imgs(img_ids):
            download_image(image, save_dir, image["coco_url"].rpartition("/")[2])

    ann_to_rle = COCO.annToRLE
    ann_to_mask = COCO.annToMask


class _CappedResults(Results):
    """Results whose dicts hold only each image's best. The evaluator applies the same cap to the columns."""

    def __init__(self, ground_truth: LVIS, given: Path | list[Record], cap: int) -> None:
        super().__init__(ground_truth, given)
        self._cap = cap

    def expand(self) -> Record:
        dataset = super().expand()
        kept = LVISResults.limit_dets_per_image(dataset["annotations"], self._cap)
        for number, record in enumerate(kept):
            record["id"] = number + 1
        return dataset | {"annotations": kept}


class LVISResults(LVIS):
    """Results from a path or a list of records. Each image keeps its `max_dets` best, or all if that is negative."""

    def __init__(self, lvis_gt: LVIS | Path, results: Path | list[Record], max_dets: int = 300) -> None:
        self._cap = max_dets if max_dets >= 0 else NO_CAP
        self._source = _CappedResults(_as_coco(_opened(lvis_gt)), results, self._cap)
        if self._source.is_empty():
            raise IndexError("there are no results")  # Callers catch this error of the lvis package.

    @staticmethod
    def limit_dets_per_image(anns: list[Record], max_dets: int) -> list[Record]:
        """The records image by image. An image that has too many keeps its best, in order of score."""
        by_image = defaultdict(list)
        for record in anns:
            by_image[record["image_id"]].append(record)
        for records in by_image.values():
            if len(records) > max_dets:
                records.sort(key=lambda record: -record["score"])
        return [record for records in by_image.values() for record in records[:max_dets]]

    def get_top_results(self, img_id: Id, score_thrs: float) -> list[Record]:
        """An image's records that score above the threshold."""
        return [record for record in self.imgToAnns.get(img_id, ()) if record["score"] > score_thrs]


def _opened(ground_truth: LVIS | Path) -> LVIS:
    return LVIS(ground_truth) if isinstance(ground_truth, str | os.PathLike) else ground_truth


def _as_coco(given: Any) -> Any:
    """The lvis package's own objects get a `COCO` that shares their dicts."""
    if hasattr(type(given), "getImgIds"):
        return given
    if not hasattr(given, "img_ann_map"):
        raise TypeError(f"a {type(given).__name__} was given in the place of a path, an LVIS or an LVISResults")
    view = COCO()
    vars(view).update({name: getattr(given, name) for name in ("dataset", "anns", "imgs", "cats")})
    vars(view).update(imgToAnns=given.img_ann_map, catToImgs=given.cat_img_map)
    return view


class Params:
    """What `LVISEval` evaluates. `LVISResults` have a cap of their own, and `max_dets` then only names the figures."""

    def __init__(self, iou_type: str) -> None:
        defaults = gpucoco.params.Params(iou_type=iou_type, protocol="lvis")
        self.iou_type = iou_type
        self.img_ids: list[Id] = []
        self.cat_ids: list[Id] = []
        self.iou_thrs = np.array(defaults.iou_thresholds)
        self.rec_thrs = np.array(defaults.recall_thresholds)
        self.max_dets = defaults.caps[0]
        self.area_rng = [list(ends) for ends in defaults.areas.values()]
        self.area_rng_lbl = list(defaults.areas)
        self.use_cats = 1
        self.img_count_lbl = ["r", "c", "f"]


class LVISEval:
    """The lvis package's evaluator. Set `params`, then call `run`. It has no steps or results for single images."""

    logger = LVIS.logger

    def __init__(
        self, lvis_gt: LVIS | Path, lvis_dt: LVISResults | Path | list[Record], iou_type: str = "segm"
    ) -> None:
        self.params = Params(iou_type)
        self.lvis_gt = _opened(lvis_gt)
        self.lvis_dt = LVISResults(self.lvis_gt, lvis_dt) if isinstance(lvis_dt, str | os.PathLike | list) else lvis_dt
        self._run = self._new_run()
        self.params.img_ids, self.params.cat_ids = self._run.params.imgIds, self._run.params.catIds
        self.eval: Record = {}
        self.results: dict[str, float] = OrderedDict()
        self._summary: gpucoco.Summary | None = None

    def _new_run(self) -> COCOeval_faster:
        return COCOeval_faster(_as_coco(self.lvis_gt), lvis_style=True, print_function=self.logger.debug)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2.0 kept an evaluator in the place of `_run`. Its inputs are matched again."""
        was_evaluated = state.pop("_evaluator", None) is not None
        vars(self).update(state)
        if "_run" not in state:
            self._run = self._new_run()
        if was_evaluated:
            self.evaluate()

    def evaluate(self) -> None:
        """Match the detections on `params.img_ids`."""
        run = self._run
        run.cocoGt, run.cocoDt = _as_coco(self.lvis_gt), _as_coco(self.lvis_dt)
        for name, value in vars(self.params).items():  # img_ids is imgIds, and so on.
            setattr(run.params, re.sub("_(.)", lambda found: found[1].upper(), name), value)
        # The lvis package's own results are capped already, and those of `loadRes` are not.
        is_capped = not isinstance(self.lvis_dt, COCO) and hasattr(self.lvis_dt, "img_ann_map")
        cap = NO_CAP if is_capped or self.params.max_dets < 0 else self.params.max_dets
        run.params.maxDets = [getattr(self.lvis_dt, "_cap", cap)]
        run.evaluate()
        self.params.img_ids = list(run.params.imgIds)

    def accumulate(self) -> None:
        """Set `eval`, with `precision` [T, R, K, A] and `recall` [T, K, A]. K follows `params.cat_ids`."""
        self._run.accumulate()
        summary = self._summary = self._run._summary
        assert summary is not None
        self.eval = {"params": self.params, "precision": summary.precision, "recall": summary.recall}
        if list(self.params.cat_ids) != list(summary.category_ids):
            order = np.searchsorted(summary.category_ids, self.params.cat_ids)
            self.eval |= {name: self.eval[name].take(order, axis=-2) for name in ("precision", "recall")}
        self.eval["counts"] = list(self.eval["precision"].shape)

    def summarize(self) -> None:
        """Set `results`."""
        if self._summary is None:
            raise InvalidConfig("Please run accumulate() first")
        for figure, value in zip(self._summary.figures, self._summary.stats, strict=True):
            self.results[lvis_name(figure, self.params.max_dets)] = value

    def run(self) -> None:
        """Evaluate, accumulate and summarize."""
        self.evaluate()
        self.accumulate()
        self.summarize()

    def print_results(self) -> None:
        """Print the familiar lines."""
        if self._summary is not None:
            print(re.sub(r"maxDets= *\d+", f"maxDets={self.params.max_dets:>3}", str(self._summary)))

    def get_results(self) -> dict[str, float]:
        """`results`, which is empty before `summarize`."""
        return self.results
