"""From COCO objects to a fed `StreamingEvaluator`, accepting what pycocotools accepts."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpucoco.compat.sources import Record, Results, unread_columns, unread_source
from gpucoco.data.batches import Detections
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidAnnotation, InvalidConfig, warn
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.io.results import as_detections
from gpucoco.params import Params


def new_evaluator(dataset: Dataset, params: Params, **options: Any) -> StreamingEvaluator:
    """An evaluator that scores ground truth of negative size as pycocotools does, whatever the parity."""
    options.setdefault("unknown_categories", "ignore")  # pycocotools takes any category in catIds.
    if options.get("parity") != "strict":
        dataset = _accepting_negative_boxes(dataset, params)
    return StreamingEvaluator(dataset, params, **options)


def _accepting_negative_boxes(dataset: Dataset, params: Params) -> Dataset:
    sizes = dataset.boxes[:, 2:]
    negative = np.unique(np.flatnonzero(sizes.ravel() < 0) // 2)
    negative = negative[np.isfinite(sizes[negative]).all(axis=1)]
    if not len(negative) or (boxes := params.geometry.accepting_negative_sizes(dataset.boxes)) is None:
        return dataset
    warn(
        f"{dataset.source}: {len(negative)} box(es) have a negative size, first that of annotation "
        f"{dataset.annotation_ids[negative[0]]}. They are scored as pycocotools scores them"
    )
    areas = dataset.areas.copy()
    unmeasured = negative[np.isnan(areas[negative])]
    areas[unmeasured] = sizes[unmeasured].prod(axis=1) * params.geometry.area_share
    return dataclasses.replace(dataset, boxes=boxes, areas=areas, _cache={})


def unlisted_findings(unlisted: Sequence[Any]) -> Iterator[tuple[str, str]]:
    """The warning for detections with these labels, which the ground truth does not list."""
    if unlisted:
        yield (
            "unlisted",
            f"detections in categories that the ground truth does not list ({str(unlisted[:10])[1:-1]}) are left out, "
            "as in pycocotools. If the model numbers its classes differently, the figures mean nothing",
        )


@dataclasses.dataclass
class Inputs:
    """Both sides as they were when they were read."""

    dataset: Dataset
    detections: Detections
    params: Params
    detection_ids: Sequence[Any] | None = None  # None stands for 1 to N.

    def evaluate(self, *, retain_iou: bool, **options: Any) -> StreamingEvaluator:
        params = dataclasses.replace(self.params, retain_iou=True) if retain_iou else self.params
        evaluator = new_evaluator(self.dataset, params, **options)
        evaluator.update(self.detections)
        return evaluator

    def warn_of_dropped(self, evaluator: StreamingEvaluator) -> None:
        labels = np.asarray(self.detections.category_ids)
        if evaluator.detections_seen < len(labels):
            given = set(labels.tolist()) if labels.dtype == object else np.unique(labels).tolist()
            unlisted = [label for label in given if self.dataset.categories.position(label) < 0]
            evaluator._warn_once(unlisted_findings(unlisted))


def annotations_on(coco: Any, image_ids: Iterable[Id]) -> list[Record]:
    by_image = coco.imgToAnns
    return [annotation for id in image_ids for annotation in by_image.get(id, ())]


def _dataset(coco: Any, annotations: list[Record], image_ids: Sequence[Id], category_ids: Sequence[Id]) -> Dataset:
    """An image or category that is asked for but not listed is empty, as in pycocotools."""
    images = coco.imgs
    categories = {id: {"id": id} for id in category_ids} | coco.cats
    return Dataset.load(
        {
            "images": [images.get(id) or {"id": id} for id in image_ids],
            "categories": list(categories.values()),
            "annotations": annotations,
        }
    )


def _with_records(dataset: Dataset, records: list[Record], params: Params) -> Inputs:
    """Records that a COCO object holds keep their own ids and areas."""
    detections = as_detections(SimpleNamespace(dataset={"annotations": records}), params, None)
    return Inputs(dataset, detections, params, [record.get("id") for record in records])


def from_objects(coco_gt: Any, results: Any, params: Params, parity: str) -> Inputs:
    """Dicts that have been handed out may have changed, so they are read anew; only those of the images asked for."""
    if coco_gt is None or results is None:
        raise InvalidConfig("cocoGt and cocoDt must be set before evaluate()")
    dataset = unread_columns(coco_gt)
    image_ids = params.image_ids or ()
    category_ids = params.category_ids or ()
    if dataset is None or 2 * len(image_ids) < len(dataset.images) or set(image_ids) - dataset.images.positions.keys():
        if parity == "strict" and len(coco_gt.anns) < len(coco_gt.dataset.get("annotations", ())):
            # Ids repeat, so an annotation on any image may take the place of one that is asked for.
            dataset = _dataset(coco_gt, coco_gt.dataset["annotations"], [*coco_gt.imgs, *image_ids], category_ids)
        else:
            dataset = _dataset(coco_gt, annotations_on(coco_gt, image_ids), image_ids, category_ids)
    return _read_results(results, dataset, params, image_ids)


def _read_results(results: Any, dataset: Dataset, params: Params, image_ids: Iterable[Id] | None) -> Inputs:
    source = unread_source(results)
    if isinstance(source, Results) and (detections := source.detections(params, dataset)):
        return Inputs(dataset, detections, params)
    records = results.dataset.get("annotations", []) if image_ids is None else annotations_on(results, image_ids)
    return _with_records(dataset, records, params)


@contextlib.contextmanager
def numbering_as_given(coco_gt: Any, results: Any, params: Params, options: dict[str, Any]) -> Iterator[None]:
    """Has an error name a record by its place in the caller's list, and not among those taken image by image.

    The whole lists are read again for that. They may have another fault first, and the first error then stands.
    """
    try:
        yield
    except InvalidAnnotation as error:
        try:
            image_ids = [*coco_gt.imgs, *(params.image_ids or ())]
            dataset = _dataset(coco_gt, coco_gt.dataset.get("annotations", []), image_ids, params.category_ids or ())
            _read_results(results, dataset, params, None).evaluate(retain_iou=False, **options)
        except InvalidAnnotation as renumbered:
            if str(renumbered).rpartition(": ")[2] == str(error).rpartition(": ")[2]:
                raise renumbered from None
        raise


def from_cells(coco_gt: Any, gts: list[Record], detections: list[Record], params: Params, *, measured: bool) -> Inputs:
    """From the lists that `_prepare` makes, whose `ignore` flags are final. Unless `measured`, without the geometry."""
    if any(annotation.get("iscrowd") and not annotation["ignore"] for annotation in gts):
        raise InvalidConfig("_prepare() left a crowd unignored, which gpucoco cannot score; set its iscrowd to 0")
    measured |= any(annotation.get("area") is None for annotation in gts)  # Such an area comes from the geometry.
    blank = {} if measured else {"bbox": [0, 0, 0, 0], "segmentation": None, "keypoints": None}
    params = dataclasses.replace(params, honor_ignore=True, iou_type=params.iou_type if measured else "bbox")
    gts = [annotation | blank | {"num_keypoints": 1} for annotation in gts]
    image_ids = list({record["image_id"]: None for record in (*gts, *detections)})
    dataset = _dataset(coco_gt, gts, image_ids, params.category_ids or ())
    return _with_records(dataset, [record | blank for record in detections], params)
