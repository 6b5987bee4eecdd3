"""Sorts ground truth into cells, applies the protocol's treatments, and builds the spatial index."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend, Packed, index_key
from gpucoco.backend.source import enum
from gpucoco.data.batches import Targets
from gpucoco.data.dataset import Dataset
from gpucoco.data.reader import BatchReader, DeviceBatch
from gpucoco.errors import InvalidAnnotation, option
from gpucoco.geometry.base import Geometry, GroundTruth
from gpucoco.geometry.spatial_index import INDEX_SIZES, index_boxes
from gpucoco.instances.intake import Intake
from gpucoco.instances.rules import judged_cells
from gpucoco.profiling import stage
from gpucoco.spec import Spec

_FACTS = enum("Fact")


def evaluated_cells(spec: Spec, dataset: Dataset) -> NDArray[np.int32]:
    """[G, 2]: each annotation's image and category index. The image is -1 for one that is not evaluated."""
    image, category = spec.indices_of(dataset.image, dataset.category)
    is_evaluated = (category >= 0) & ~(spec.protocol.is_federated & (dataset.areas <= 0))
    return np.stack([np.where(is_evaluated, image, np.int32(-1)), np.maximum(category, 0)], axis=1)


def annotation_rows(spec: Spec, dataset: Dataset, evaluated: NDArray[np.bool_]) -> NDArray[np.intp] | None:
    """The annotations that the reference would load, if they are not simply the evaluated ones.

    It goes through the images in order and fetches their annotations by id, so a repeated id yields its last record.
    """
    if not spec.strict:
        return None
    ids = dataset.annotation_ids.tolist()
    if dataset.annotation_ids.dtype == object and None in ids:
        raise InvalidAnnotation(
            f"{dataset.source}: annotations: record {ids.index(None)}: id is missing, which "
            f"{option('parity', 'strict')} refuses as pycocotools does. Use the default parity"
        )
    last_with_id = dict(zip(ids, itertools.count()))
    if len(last_with_id) == len(ids):
        return None
    last = np.fromiter(map(last_with_id.__getitem__, ids), np.intp, len(ids))
    rows = np.flatnonzero(evaluated)
    return last[rows[np.argsort(dataset.image[rows], kind="stable")]]


def dataset_facts(spec: Spec, dataset: Dataset) -> NDArray[np.uint8]:
    """[G]: the `Fact` bits of each annotation."""
    facts = dataset.iscrowd * _FACTS["IS_CROWD"] | dataset.ignore * _FACTS["HAS_IGNORE"]
    facts |= ((dataset.annotation_ids == 0) & spec.strict) * _FACTS["HAS_ID_ZERO"]
    if spec.protocol.reads_num_keypoints:
        facts |= spec.geometry.dataset_facts(dataset)
    return np.asarray(facts, np.uint8)


def index_cells(backend: Backend, cells: Packed, boxes: Array, *, use_cats: bool) -> Packed:
    """The index for searches within the cells of sorted GTs. It reorders crowded cells so that neighbours meet."""
    count = len(boxes)
    if count <= INDEX_SIZES["FEW_GTS"]:
        return index_boxes(backend, boxes, cells.flags)
    keys = {name: backend.empty(count, np.int32) for name in ("cell_first", "key_high", "key_low")}
    backend.launch(
        "make_locality_keys", count, ground_truth=cells.members, boxes=boxes, use_cats=use_cats, **keys, cost=4
    )
    order = backend.order(list(map(index_key, keys.values(), (count, None, None))), count)
    return index_boxes(backend, boxes, cells.flags, order)


def number_rows(backend: Backend, order: Array, first_id: int) -> Array:
    """int64: an id for each row of an order, counting from `first_id` in the order given."""
    ids = backend.empty(len(order), np.int64)
    backend.launch("number_rows", len(order), order=order, first_id=first_id, id=ids)
    return ids


class GroundTruthSorter:
    """The second stage, for one configuration on one device. There is an index for each of the `geometries`."""

    def __init__(self, backend: Backend, spec: Spec, grid: Packed, geometries: Sequence[Geometry]) -> None:
        self._backend = backend
        self._spec = spec
        self._grid = grid
        self._geometries = geometries

    @stage("prepare ground truth")
    def sort(self, given: DeviceBatch, image_count: int, first_id: int) -> GroundTruth:
        backend = self._backend
        spec = self._spec
        count = given.kept
        keys = [
            index_key(given.columns["image"], image_count),
            index_key(given.columns["category"], spec.category_count),
        ]
        order = backend.order(keys, len(given.columns["image"]))[:count]
        columns = {name: backend.take(column, order) for name, column in given.columns.items()}
        columns["box"] = self._geometries[0].scored_boxes(columns["box"])
        columns["id"] = number_rows(backend, order, first_id)
        columns["flags"] = backend.empty(count, np.uint8)
        columns["size"] = backend.empty(count, np.uint16)
        backend.launch(
            "classify_ground_truth",
            count,
            facts=columns.pop("facts"),
            area=columns["area"],
            treatments=backend.upload(spec.protocol.gt_flags(spec.honors_ignore)),
            grid=self._grid,
            flags=columns["flags"],
            size=columns["size"],
        )
        # Ground truth that comes with a batch has few of the images so far, and a table of all would outgrow it.
        image_starts = backend.segment_starts(keys[0], order, image_count) if spec.dataset else None
        struct = backend.pack("GroundTruth", count=count, image_starts=image_starts, **columns)
        indexes = [
            index_cells(backend, struct, geometry.bounds(columns), use_cats=use_cats)
            for geometry, use_cats in zip(self._geometries, (spec.params.use_cats, False), strict=False)
        ]
        return GroundTruth(columns, given.pools, struct, indexes, image_sizes=given.image_sizes)

    @stage("prepare ground truth")
    def of_dataset(self, intake: Intake, dataset: Dataset) -> GroundTruth:
        """The evaluated annotations. Each one's `id` is its position in the dataset."""
        backend = self._backend
        spec = self._spec
        cells = evaluated_cells(spec, dataset)
        rows = annotation_rows(spec, dataset, cells[:, 0] >= 0)

        def loaded(column: Any) -> Any:
            if rows is None:
                return column
            return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]

        cells = loaded(cells)
        columns = {"boxes": dataset.scored_boxes, "areas": dataset.areas, **spec.geometry.dataset_columns(dataset)}
        if spec.protocol.pose_parts:
            columns["keypoints"] = dataset.poses(spec.protocol.pose_parts)
        targets = Targets(
            category_ids=cells[:, 1],
            box_format="xywh",
            source=f"{dataset.source}: annotations",
            **{name: loaded(column) for name, column in columns.items()},
        )
        reader = BatchReader(backend, targets)
        facts = backend.upload(loaded(dataset_facts(spec, dataset))).view().column()
        (given,), _ = intake.read([reader], [backend.upload(cells[:, 0].copy())], facts=facts)
        reader.wait_and_check()
        given.kept = int(np.count_nonzero(cells[:, 0] >= 0))
        ground_truth = self.sort(given, spec.image_count, first_id=0)
        if rows is not None:
            ground_truth.columns["id"] = backend.upload(
                rows.astype(np.int64)[backend.download(ground_truth.columns["id"])]
            )
        if spec.protocol.is_federated:
            ground_truth.judged_cells = judged_cells(backend, spec, cells)
        return ground_truth
