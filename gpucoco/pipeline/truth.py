"""Prepares a dataset's annotations for matching."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.source import enum
from gpucoco.data.batches import Targets
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Ids
from gpucoco.errors import InvalidAnnotation, warn
from gpucoco.pipeline.faults import PERSON_SHARE_OF_BOX
from gpucoco.pipeline.intake import start_intakes
from gpucoco.pipeline.lvis import judged_cells
from gpucoco.pipeline.matching import Matcher
from gpucoco.pipeline.plan import Plan
from gpucoco.pipeline.rows import Rows
from gpucoco.profiling import stage

_FLAGS = enum("ObjectFlag")
ESTIMATED_AREAS = (
    f"object(s) have no area, which scales keypoint distances. {PERSON_SHARE_OF_BOX} of the box is used, as in "
    "xtcocotools. Give areas to choose another scale"
)


def _places(evaluated: Ids | None, listed: Ids, positions: NDArray[np.int32]) -> NDArray[np.int32]:
    """Turns positions in the dataset's list into positions among those evaluated, or -1."""
    assert evaluated is not None
    return positions if evaluated is listed else np.append(evaluated.find(listed.array), np.int32(-1))[positions]


def _evaluated(plan: Plan, dataset: Dataset) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.bool_]]:
    """[G] each: the position of each annotation's image and category, and whether the annotation is evaluated."""
    image = _places(plan.images, dataset.images, dataset.image)
    category = _places(plan.categories, dataset.categories, dataset.category)
    return image, category, (image >= 0) & (category >= 0) & ~((dataset.areas <= 0) & plan.lvis)


def scored_boxes(dataset: Dataset) -> NDArray[np.float64]:
    """[G, 4]. Exporters give a shape with no points the bounds [inf, inf, -inf, -inf].

    In pycocotools such a box overlaps nothing, so it becomes a box of size 0.
    """
    boxes = dataset.boxes
    empty = (boxes[:, 2] == -np.inf) & (boxes[:, 3] == -np.inf)
    return np.where(empty[:, None], 0.0, boxes) if empty.any() else boxes


def _last_with_same_id(ids: NDArray[Any]) -> NDArray[np.intp]:
    values = ids.tolist()
    last = dict(zip(values, range(len(values)), strict=True))
    return np.fromiter(map(last.__getitem__, values), np.intp, len(values))


def annotation_rows(plan: Plan, dataset: Dataset, evaluated: NDArray[np.bool_]) -> NDArray[np.intp] | None:
    """The annotations that the reference would load, if they are not simply the evaluated ones.

    It goes through the images in order and fetches their annotations by id, so a repeated id yields its last record.
    """
    if not plan.strict:
        return None
    if dataset.annotation_ids.dtype == object and None in (ids := dataset.annotation_ids.tolist()):
        raise InvalidAnnotation(
            f'{dataset.source}: annotations: record {ids.index(None)}: id is missing, which parity="strict" refuses as '
            "pycocotools does. Use the default parity"
        )
    last = _last_with_same_id(dataset.annotation_ids)
    if (last == np.arange(len(last))).all():
        return None
    rows = np.flatnonzero(evaluated)
    return last[rows[np.argsort(dataset.image[rows], kind="stable")]]


def object_flags(plan: Plan, dataset: Dataset) -> NDArray[np.uint8]:
    crowd = dataset.iscrowd & (not plan.lvis)
    ignored = crowd | (dataset.ignore & (plan.params.honor_ignore or plan.lvis))
    keypoints = plan.params.iou_type == "keypoints"
    flags = {
        "CROWD": crowd,
        "IGNORED": ignored | ((dataset.num_keypoints == 0) & keypoints),
        "UNCOUNTED": (dataset.annotation_ids == 0) & plan.strict,
        "COUNTED_JOINTS": (dataset.num_keypoints > 0) & keypoints,
    }
    return np.asarray(sum(flagged * _FLAGS[name] for name, flagged in flags.items()), np.uint8)


def warn_of_corrections(plan: Plan) -> None:
    """Says, once per dataset, where the default parity departs from a figure that pycocotools would give."""
    if plan.params.iou_type == "keypoints" and not plan.params.use_cats and not plan.strict:
        message = 'without categories pycocotools matches no keypoints; gpucoco does. parity="strict" copies its zeros'
        warn(message)
    dataset = plan.dataset
    if dataset is None or plan.strict:
        return
    if plan.params.iou_type == "keypoints" and not dataset.cache.get("warned of areas"):
        *_, evaluated = _evaluated(plan, dataset)
        if count := np.count_nonzero(np.isnan(dataset.areas) & evaluated):
            warn(f"{dataset.source}: {count} {ESTIMATED_AREAS}")
            dataset.cache["warned of areas"] = True
    if dataset.cache.get("warned of ids"):
        return
    dataset.cache["warned of ids"] = True
    ids = dataset.annotation_ids.tolist()
    distinct = set(ids)
    if None in distinct:  # pycocotools gives no figure at all
        return
    if len(distinct) < len(ids):
        defect = "annotation ids repeat. pycocotools would replace each by the last annotation with that id"
    elif 0 in distinct:
        defect = "an annotation has id 0. pycocotools would count a match with it as a false positive"
    else:
        return
    warn(
        f'{dataset.source}: {defect}; gpucoco treats ids as labels, so its figures differ. parity="strict" copies that'
    )


def dataset_objects(matcher: Matcher) -> Rows:
    """The evaluated annotations on the device, sorted. `id` is the annotation's place in the dataset.

    The dataset keeps the last such preparation per device and IoU type, so masks are rasterised once.
    """
    plan, dataset = matcher.plan, matcher.plan.dataset
    assert dataset is not None
    return plan.shared(matcher.backend, "objects", lambda: _prepare(matcher, dataset))


def _evaluated_pairs(plan: Plan, dataset: Dataset, pairs: NDArray[np.int32] | None) -> NDArray[np.int32]:
    image, category = (np.empty((0, 2), np.int32) if pairs is None else pairs).T
    places = _places(plan.images, dataset.images, image), _places(plan.categories, dataset.categories, category)
    return np.stack(places, axis=1)


@stage("prepare ground truth")
def _prepare(matcher: Matcher, dataset: Dataset) -> Rows:
    backend, plan = matcher.backend, matcher.plan
    image, category, evaluated = _evaluated(plan, dataset)
    rows = annotation_rows(plan, dataset, evaluated)

    def chosen(column: Any) -> Any:
        if rows is None:
            return column
        return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]

    iou_type = plan.params.iou_type
    targets = Targets(
        category_ids=chosen(category),
        boxes=chosen(scored_boxes(dataset)),
        box_format="xywh",
        masks=chosen(dataset.segmentations) if iou_type in ("segm", "boundary") else None,
        keypoints=chosen(dataset.keypoints) if iou_type == "keypoints" else None,
        areas=chosen(dataset.areas),
        source=f"{dataset.source}: annotations",
    )
    labels = {
        "image": np.where(evaluated, image, np.int32(-1)),
        "category": np.maximum(category, 0),
        "flags": object_flags(plan, dataset),
    }
    status, (intake,) = start_intakes(backend, targets)
    given = Rows({name: backend.upload(chosen(column)) for name, column in labels.items()})
    given.kept = int(np.count_nonzero(chosen(evaluated)))
    matcher.read_geometry(intake, given)
    intake.check(backend.download(status)[0].tolist())
    objects = matcher.sort_objects(given, len(plan.images or ()), first_id=0)
    if rows is not None:
        objects.columns["id"] = backend.upload(rows.astype(np.int64)[backend.download(objects["id"])])
    if plan.lvis:
        present = chosen(np.stack([labels["image"], category], axis=1))
        listed = (_evaluated_pairs(plan, dataset, p) for p in (dataset.negative_pairs, dataset.incomplete_pairs))
        objects.pools |= judged_cells(backend, present, *listed)
    return objects
