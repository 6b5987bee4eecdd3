"""mmdetection's `CocoMetric` and `LVISMetric`, matching each batch where its tensors lie.

Importing this module registers them as "GpuCocoMetric" and "GpuLVISMetric".
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmdet.evaluation import CocoMetric, LVISMetric
from mmdet.registry import METRICS
from mmengine.dist import is_main_process
from mmengine.logging import print_log
from numpy.typing import NDArray
from terminaltables import AsciiTable

from gpucoco import Dataset, Detections, InvalidAnnotation, Params, Summary
from gpucoco.atomic import cached_property
from gpucoco.compat.lvis import lvis_name
from gpucoco.data.ids import Id, plain_ids
from gpucoco.group import EvaluatorGroup, Names
from gpucoco.integrations.analysable import Analysable
from gpucoco.integrations.versions import check_version

__all__ = ["GpuCocoMetric", "GpuLVISMetric"]

# mmdetection's names for pycocotools' `stats`, whatever the caps.
_PRECISIONS = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")
_RECALLS = ("AR@100", "AR@300", "AR@1000", "AR_s@1000", "AR_m@1000", "AR_l@1000")


def _log(message: str) -> None:
    if is_main_process():
        print_log(message, logger="current")


def _as_dict(instances: Mapping[str, Any], tasks: Sequence[str]) -> dict[str, Any]:
    columns = {"labels": instances["labels"], "scores": instances["scores"], "boxes": instances["bboxes"]}
    if "segm" in tasks:
        if "masks" not in instances:
            raise InvalidAnnotation("the metric 'segm' needs masks in pred_instances")
        columns["masks"] = instances["masks"]
    return columns


def _for_task(found: Sequence[Mapping[str, Any]], task: str, batch: Detections) -> Detections:
    boxes = torch.as_tensor(batch.boxes).double()  # mmdetection widens the corners before it subtracts them.
    scores = batch.scores
    if task == "segm" and any("mask_scores" in instances for instances in found):
        scores = torch.cat([instances.get("mask_scores", instances["scores"]) for instances in found]).to(boxes.device)
    return dataclasses.replace(batch, boxes=boxes, scores=scores)


def _rounded_mean(precision: NDArray[np.float64]) -> float:
    """NumPy's rounding, which mmdetection gets for a NumPy number, can differ from Python's."""
    defined = precision[precision > -1]
    return float(defined.mean().round(3)) if defined.size else math.nan


@METRICS.register_module()
class GpuCocoMetric(Analysable, CocoMetric):  # type: ignore[misc]
    """Takes the options of `CocoMetric`, and gives its results and tables.

    Attributes:
        summaries: Each metric's `Summary` from the last `evaluate`.
    """

    _streamed_metrics: tuple[str, ...] = ("bbox", "segm", "proposal")
    summaries: Mapping[str, Summary] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_version("mmdet")
        super().__init__(*args, **kwargs)

    @cached_property
    def _dataset(self) -> Dataset | None:
        """None where the options need the predictions on the host, which leaves everything to mmdetection."""
        is_served = set(self.metrics) <= set(self._streamed_metrics)
        if is_served and self._annotations() is not None and self.outfile_prefix is None:
            return Dataset.load(self._annotations().dataset)
        _log(
            f"{type(self).__name__} uses mmdetection's own evaluation. gpucoco's needs an ann_file, no outfile_prefix, "
            f"and metrics among {self._streamed_metrics}"
        )
        return None

    @cached_property
    def _group(self) -> EvaluatorGroup:
        params = {task: self._params(task) for task in self.metrics}
        return self._new_group(self._dataset, params, label_map=self._category_ids())

    def process(self, data_batch: object, data_samples: Sequence[Mapping[str, Any]]) -> None:
        """Match each sample's `pred_instances` on its `img_id`."""
        if self._dataset is None:
            super().process(data_batch, data_samples)
            return
        if any("pred_instances" not in sample for sample in data_samples):
            raise InvalidAnnotation("a sample has no pred_instances, so the model has another task than detection")
        found = [sample["pred_instances"] for sample in data_samples]
        dicts = [_as_dict(instances, self.metrics) for instances in found]
        batch = Detections.from_dicts(dicts, [sample["img_id"] for sample in data_samples], box_format="xyxy")
        ids, files = ([sample.get(key) for sample in data_samples] for key in ("img_id", "img_path"))
        self._group.update(
            batch,
            names=Names(plain_ids(ids), files=[file and str(file) for file in files]),
            adapt=functools.partial(_for_task, found),
        )

    def evaluate(self, size: int) -> dict[str, float]:
        """The figures of all ranks, on every rank. A sampler's padding is known by its image ids, not by `size`."""
        if self._dataset is None:
            return dict(super().evaluate(size))
        group = self._group
        del self._group
        group = group.gather()
        tasks = [task for task, evaluator in group.evaluators.items() if evaluator.detections_seen]
        self._last_group = group if tasks else None
        if not tasks:
            _log("The testing results of the whole dataset is empty.")
        self.summaries = group.summaries(tasks)
        results: dict[str, float] = {}
        for task, summary in self.summaries.items():
            _log(f"Evaluating {task}...")
            if is_main_process():
                print(summary)
            results |= self._figures(task, summary)
        return {f"{self.prefix}/{name}": value for name, value in results.items()}

    def _class_precisions(self, summary: Summary) -> list[tuple[str, NDArray[np.float64]]]:
        """Each label's name, and its precision [T, R, A] at the largest cap."""
        precision = summary.precision if summary.precision.ndim == 4 else summary.precision[..., -1]
        positions = {id: position for position, id in enumerate(summary.category_ids)}
        return [(self._annotations().cats[id]["name"], precision[:, :, positions[id]]) for id in self._category_ids()]

    def _annotations(self) -> Any:
        """The COCO or LVIS object that mmdetection has made from `ann_file`, or None."""
        return self._coco_api

    def _category_ids(self) -> list[Id]:
        """The category of each label."""
        return list(self.cat_ids or self._coco_api.get_cat_ids(cat_names=self.dataset_meta["classes"]))

    def _params(self, task: str) -> Params:
        return Params(
            protocol="coco",
            iou_type="bbox" if task == "proposal" else task,
            use_cats=task != "proposal",
            iou_thresholds=np.atleast_1d(self.iou_thrs).tolist(),
            max_dets=self.proposal_nums,
            category_ids=self._category_ids(),
        )

    def _figures(self, task: str, summary: Summary) -> dict[str, float]:
        stats = dict(zip((*_PRECISIONS, *_RECALLS), summary.stats, strict=False))
        if task == "proposal":
            return {name: float(f"{stats[name]:.3f}") for name in self.metric_items or _RECALLS}
        figures = self._by_class(summary) if self.classwise else {}
        _log(f"{task}_mAP_copypaste: {' '.join(f'{stats[name]:.3f}' for name in _PRECISIONS)}")
        return figures | {f"{task}_{name}": float(stats[name].round(3)) for name in self.metric_items or _PRECISIONS}

    def _by_class(self, summary: Summary) -> dict[str, float]:
        figures = {}
        table = [["category", *_PRECISIONS]]
        for name, precision in self._class_precisions(summary):
            by_iou = [precision[np.equal(summary.params.iou_thresholds, iou), :, 0] for iou in (0.5, 0.75)]
            by_area = [precision[..., area] for area in range(4)]
            means = [_rounded_mean(part) for part in (by_area[0], *by_iou, *by_area[1:])]
            figures[f"{name}_precision"] = means[0]
            table.append([name, *map(str, means)])
        _log(f"\n{AsciiTable(table).table}")
        return figures


@METRICS.register_module()
class GpuLVISMetric(GpuCocoMetric, LVISMetric):  # type: ignore[misc]
    """Takes the options of `LVISMetric`, and gives its results and tables."""

    _streamed_metrics = ("bbox", "segm")

    def _annotations(self) -> Any:
        return self._lvis_api

    def _category_ids(self) -> list[Id]:
        return list(self.cat_ids or self._lvis_api.get_cat_ids())

    def _params(self, task: str) -> Params:
        """Unlike `CocoMetric`, `LVISMetric` leaves each mask its box, which then decides its area range."""
        return Params(protocol="lvis", iou_type=task, detection_area="box")

    def _figures(self, task: str, summary: Summary) -> dict[str, float]:
        figures = self._by_class(summary) if self.classwise else {}
        for figure, value in zip(summary.figures, summary.stats, strict=True):
            name = lvis_name(figure, summary.max_dets[-1])
            if name in self.metric_items if self.metric_items else figure.kind == "AP":
                figures[f"{task}_{name}"] = float(f"{value:.3f}")
        return figures

    def _by_class(self, summary: Summary) -> dict[str, float]:
        means = [(name, _rounded_mean(precision[..., 0])) for name, precision in self._class_precisions(summary)]
        cells = [cell for name, mean in means for cell in (name, f"{mean:.3f}")]
        width = min(6, len(cells))
        rows = [cells[start : start + width] for start in range(0, len(cells), width)]
        _log("\n" + AsciiTable([["category", "AP"] * (width // 2), *rows]).table)
        return {f"{name}_precision": mean for name, mean in means}
