"""detectron2's `COCOEvaluator` and `LVISEvaluator`, matching each batch where its tensors lie."""

from __future__ import annotations

import logging
import math
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from detectron2 import evaluation
from detectron2.data import MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_json
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import create_small_table

from gpucoco import Dataset, Detections, InvalidAnnotation, InvalidConfig, Params, Summary
from gpucoco.data.ids import Id
from gpucoco.distributed import exchange_json
from gpucoco.group import EvaluatorGroup, WarnOncePerTraining
from gpucoco.integrations.analysable import Analysable
from gpucoco.integrations.versions import check_version
from gpucoco.params import check_choice

__all__ = ["COCOEvaluator", "LVISEvaluator"]

_FIELDS = {"bbox": "pred_boxes", "segm": "pred_masks", "keypoints": "pred_keypoints"}


def _as_dict(instances: Any, tasks: Sequence[str]) -> dict[str, Any]:
    columns = {"labels": instances.pred_classes, "scores": instances.scores}
    if "segm" in tasks:
        columns["masks"] = instances.pred_masks
    if "bbox" in tasks or "keypoints" in tasks:
        columns["boxes"] = instances.pred_boxes.tensor
    if "keypoints" in tasks:
        # The model gives coordinates, and COCO the indices of pixels.
        columns["keypoints"] = instances.pred_keypoints.clone()
        columns["keypoints"][..., :2] -= 0.5
    return columns


class _Evaluator(Analysable, evaluation.DatasetEvaluator):  # type: ignore[misc]
    """What the two protocols share.

    Attributes:
        summaries: Each task's `Summary` from the last `evaluate`, on the main process.
    """

    _logger = logging.getLogger("detectron2.evaluation.gpucoco")  # detectron2 shows only the loggers under its name.

    def __init__(
        self, dataset_name: str, tasks: Sequence[str] | None, distributed: bool, params: Mapping[str, Params]
    ) -> None:
        check_version("detectron2")
        self._metadata = MetadataCatalog.get(dataset_name)
        self._known = {"image_folder": self._metadata.get("image_root")}
        self._dataset = Dataset.load(PathManager.get_local_path(self._metadata.json_file))
        if not len(self._dataset.image):
            raise InvalidConfig(f"{dataset_name} has no annotations. To write results, use detectron2's own evaluator")
        self._named_tasks = () if isinstance(tasks, Mapping) else tasks or ()  # Older code passes its whole config.
        for task in self._named_tasks:
            check_choice("task", task, tuple(params))
        self._distributed = distributed
        self._params = params
        self._warn_once = WarnOncePerTraining(self._metadata)
        self.reset()

    def _label_map(self) -> Mapping[int, Id] | None:
        labels = self._metadata.get("thing_dataset_id_to_contiguous_id")
        return labels and {label: id for id, label in labels.items()}

    def reset(self) -> None:
        """Start an epoch."""
        self._group: EvaluatorGroup | None = None  # The first detections show which tasks there are.
        self.summaries: dict[str, Summary] = {}

    def _started(self, tasks: Sequence[str]) -> EvaluatorGroup:
        if self._group is None:
            params = {task: self._params[task] for task in tasks}
            self._group = self._new_group(self._dataset, params, label_map=self._label_map())
        return self._group

    def process(self, inputs: Sequence[Mapping[str, Any]], outputs: Sequence[Mapping[str, Any]]) -> None:
        """Match the `instances` of each output on its input's `image_id`."""
        if any("instances" not in output for output in outputs):
            raise InvalidAnnotation("an output has no instances. To score proposals, use detectron2's own evaluator")
        images = zip(inputs, outputs, strict=True)
        found = [(image["image_id"], output["instances"]) for image, output in images if len(output["instances"])]
        if found:
            group = self._started(
                self._named_tasks or [task for task in self._params if found[0][1].has(_FIELDS[task])]
            )
            dicts = [_as_dict(instances, list(group.evaluators)) for _, instances in found]
            group.update(Detections.from_dicts(dicts, [id for id, _ in found], box_format="xyxy"))

    def evaluate(self, img_ids: Sequence[Id] | None = None) -> dict[str, dict[str, float]]:
        """{task: {figure: percent}} over all the dataset's images or over `img_ids`. Other ranks than 0 get {}."""
        tasks = list(self._group.evaluators) if self._group else []
        if self._distributed:  # A rank may have had no detections.
            tasks = max(exchange_json(tasks), key=len)
        is_main = not self._distributed or comm.is_main_process()
        self._last_group = None
        if tasks:
            self._last_group = group = self._started(tasks).gather() if self._distributed else self._started(tasks)
            self.summaries = group.summaries(tasks if is_main else (), img_ids)
        results = OrderedDict()
        for task in sorted(self._named_tasks or tasks or ["bbox"]) if is_main else ():
            if summary := self.summaries.get(task):
                print(summary)
            results[task] = self._figures(task, summary)
        return results

    def _figures(self, task: str, summary: Summary | None) -> dict[str, float]:
        raise NotImplementedError


class COCOEvaluator(_Evaluator):
    """Takes the arguments of detectron2's class, and gives its results and tables. It writes no predictions.

    `output_dir` only receives the conversion of a dataset that is not in COCO's format. `use_fast_impl` changes
    nothing: the figures are pycocotools'.
    """

    def __init__(
        self,
        dataset_name: str,
        tasks: Sequence[str] | None = None,
        distributed: bool = True,
        output_dir: str | None = None,
        *,
        max_dets_per_image: int | None = None,
        use_fast_impl: bool = True,
        kpt_oks_sigmas: Sequence[float] = (),
        allow_cached_coco: bool = True,
    ) -> None:
        metadata = MetadataCatalog.get(dataset_name)
        if metadata.get("json_file") is None:
            if output_dir is None:
                raise InvalidConfig(f"{dataset_name} is not in COCO's format, so output_dir is needed to convert it")
            converted = os.path.join(output_dir, f"{dataset_name}_coco_format.json")
            convert_to_coco_json(dataset_name, converted, allow_cached=allow_cached_coco)
            metadata.json_file = converted
        if isinstance(tasks, Mapping) and not len(kpt_oks_sigmas):
            kpt_oks_sigmas = tasks["TEST"]["KEYPOINT_OKS_SIGMAS"]
        caps = (1, 10, max_dets_per_image or 100)
        sigmas = list(kpt_oks_sigmas) or None
        params = {
            "bbox": Params(protocol="coco", max_dets=caps),
            "segm": Params(protocol="coco", iou_type="segm", max_dets=caps),
            "keypoints": Params(protocol="coco", iou_type="keypoints", sigmas=sigmas, detection_area="box"),
        }
        super().__init__(dataset_name, tasks, distributed, params)

    def _figures(self, task: str, summary: Summary | None) -> dict[str, float]:
        run = summary and SimpleNamespace(stats=summary.stats, eval={"precision": summary.precision})
        names = self._metadata.get("thing_classes")
        return dict(evaluation.COCOEvaluator._derive_coco_results(self, run, task, names))


class LVISEvaluator(_Evaluator):
    """Takes the arguments of detectron2's class, and gives its results. It writes nothing to `output_dir`."""

    def __init__(
        self,
        dataset_name: str,
        tasks: Sequence[str] | None = None,
        distributed: bool = True,
        output_dir: str | None = None,
        *,
        max_dets_per_image: int | None = None,
    ) -> None:
        caps = [max_dets_per_image or 300]
        params = {task: Params(protocol="lvis", iou_type=task, max_dets=caps) for task in ("bbox", "segm")}
        super().__init__(dataset_name, tasks, distributed, params)

    def _label_map(self) -> Mapping[int, Id]:
        """LVIS numbers its categories from 1."""
        return super()._label_map() or {int(id) - 1: id for id in self._dataset.category_ids}

    def _figures(self, task: str, summary: Summary | None) -> dict[str, float]:
        names = ("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf")
        if summary is None:
            self._logger.warning("No predictions from the model!")
            return dict.fromkeys(names, math.nan)
        figures = {name: summary.metrics[name] * 100 for name in names}
        self._logger.info(f"Evaluation results for {task}: \n{create_small_table(figures)}")
        return figures
