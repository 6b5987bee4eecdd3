"""Annotations that are probably wrong or missing: confident false positives, paired with what nothing found."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.arrow import ArrowColumn, arrow_column
from gpucoco.analysis.by_cell import BOX_COLUMNS, ByCell, file_names
from gpucoco.analysis.operating_points import MinScore, from_score
from gpucoco.analysis.outcomes import OUTCOMES, classes_of
from gpucoco.backend import MOST_ROWS, backend_for
from gpucoco.backend.source import enum
from gpucoco.errors import InvalidConfig, worded
from gpucoco.geometry.base import GroundTruth, Similarities
from gpucoco.instances.error_types import BACKGROUND_IOU
from gpucoco.instances.ground_truth import index_cells
from gpucoco.instances.match import Matches, find_spans, match_greedily
from gpucoco.params import Params
from gpucoco.profiling import stage
from gpucoco.spec import make_grid

KINDS = ("not labelled", "wrong class", "badly placed")
_SAME_OBJECT_IOU = 0.5
_SECOND_GUESS_IOU = 0.75  # A rider and a horse often overlap by half, so across classes it takes more.


class _Side(NamedTuple):
    """Detections or GTs on the host. Without `use_cats` every category is 0."""

    image: NDArray[np.int32]
    category: NDArray[np.int32]
    box: NDArray[np.float64]

    def sorted(self, wanted: NDArray[np.bool_], by_class: bool) -> tuple[NDArray[np.intp], dict[str, NDArray[Any]]]:
        """The wanted rows by cell, and otherwise in their order; and their columns."""
        rows = np.flatnonzero(wanted)
        category = self.category * np.int32(by_class)
        rows = rows[np.lexsort((category[rows], self.image[rows]))]
        return rows, {"image": self.image[rows], "category": category[rows], "box": self.box[rows]}


def _pair(
    sides: tuple[_Side, _Side],
    wanted: tuple[NDArray[np.bool_], NDArray[np.bool_]],
    iou: float,
    *,
    by_class: bool,
    reusable: bool = False,
) -> NDArray[np.intp]:
    """[D]: the GT that each wanted detection takes among the wanted ones by box IoU, in turn, or -1."""
    (rows, ranked), (gts, columns) = (side.sorted(own, by_class) for side, own in zip(sides, wanted, strict=True))
    partners = np.full(len(wanted[0]), -1)
    if not len(rows) or not len(gts):
        return partners
    cpu = backend_for("cpu")
    grid = make_grid(cpu, Params(iou_thresholds=[iou], area_ranges={"all": (0, 1)}))
    columns["size"] = np.full(len(gts), grid.sizes_in_areas.argmax(), np.uint16)
    columns["flags"] = np.full(len(gts), enum("Treatment")["REUSABLE"] * reusable, np.uint8)
    unread = {"score": np.float64, "rank": np.int32, "size": np.uint16}
    ranked |= {name: np.zeros(len(rows), dtype) for name, dtype in unread.items()}
    own, theirs = ({name: cpu.upload(column) for name, column in side.items()} for side in (ranked, columns))
    struct = cpu.pack("GroundTruth", count=len(gts), **theirs)
    index = index_cells(cpu, struct, theirs["box"], use_cats=True)
    ious = cpu.pack("BoxIous", order=cpu.upload(np.arange(len(rows), dtype=np.int32)), boxes=own["box"], index=index)
    truth = GroundTruth(theirs, {}, struct, [index])
    spans = find_spans(cpu, own, ious, truth, use_cats=True, cap=MOST_ROWS, threshold=iou)
    matched = match_greedily(cpu, grid, struct, Similarities("boxes", ious, spans, None), 0, with_partners=True)
    partners[rows] = np.append(-1, gts)[cpu.download(matched["partner"])]
    return partners


def _judge(detections: _Side, gts: _Side, is_unfound: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """[D] each, for false positives that come best first: whether it is a suspect, and the GT it is about or -1."""
    sides = detections, gts
    about = np.full(len(detections.image), -1)
    for iou, by_class in ((_SAME_OBJECT_IOU, False), (BACKGROUND_IOU, True)):
        is_free = is_unfound.copy()
        is_free[about[about >= 0]] = False
        about = np.maximum(about, _pair(sides, (about < 0, is_free), iou, by_class=by_class))
    is_suspect = np.ones(len(about), np.bool_)
    for iou, by_class in ((_SAME_OBJECT_IOU, True), (_SECOND_GUESS_IOU, False)):
        is_suspect &= _pair(sides, (about < 0, np.ones_like(is_unfound)), iou, by_class=by_class, reusable=True) < 0
    return is_suspect, about


@stage("label errors")
def find_label_errors(everything: Matches, min_score: MinScore = "best") -> dict[str, ArrowColumn]:
    """The columns of the table, best score first. Equal scores go by image and then by detection id."""
    if not everything.spec.params.retain_iou:
        keeper = worded("Params(retain_iou=True)", "--retain-iou")
        raise InvalidConfig(f"label_errors needs the detections' boxes, which only {keeper} keeps")
    matches = from_score(everything, min_score)
    store = ByCell(matches)
    outcome, matched_gt, _ = store.describe(matches.backend.upload(store.scored))
    own = {name: store.detection_column(name) for name in ("id", "image", "category", "score", "box")}
    rows = np.flatnonzero((outcome == OUTCOMES["FALSE_POSITIVE"]) & np.isfinite(own["box"]).all(axis=1))
    rows = rows[np.lexsort((own["id"][rows], own["image"][rows], -own["score"][rows]))]
    category = own["category"] * np.int32(matches.spec.params.use_cats)
    gts = _Side(store.gt_column("image"), store.gt_classes().astype(np.int32), store.gt_column("box"))
    if np.isnan(gts.box).any():
        raise InvalidConfig(
            "label_errors needs the annotations' boxes, which gpucoco 0.2.0 did not record; evaluate again"
        )
    is_unfound = store.gt_counted()
    is_unfound[matched_gt[matched_gt >= 0]] = False
    is_suspect, about = _judge(_Side(own["image"][rows], category[rows], own["box"][rows]), gts, is_unfound)
    rows, about = rows[is_suspect], about[is_suspect]

    def of_label(values: NDArray[Any]) -> ArrowColumn:
        return arrow_column(values).take(arrow_column(about, about < 0))

    kind = np.where(about < 0, 0, np.where(np.append(gts.category, np.int32(-1))[about] != category[rows], 1, 2))
    classes = classes_of(matches)
    image = own["image"][rows]
    return {
        "kind": arrow_column(np.array(KINDS, object)).take(kind),
        "score": own["score"][rows],
        "file_name": arrow_column(file_names(matches)).take(image),
        "image_id": matches.images.array[image],
        "ground_truth_id": of_label(store.gt_ids()),
        **{
            name: column.take(arrow_column(np.append(gts.category, np.int32(0))[about], about < 0))
            for name, column in classes.repeated(np.arange(len(classes.ids))).items()
        },
        **{f"suggested_{name}": column for name, column in classes.repeated(category[rows]).items()},
        **dict(zip(BOX_COLUMNS, own["box"][rows].T, strict=True)),
        **{f"label_{name}": of_label(column) for name, column in zip(BOX_COLUMNS, gts.box.T, strict=True)},
        "detection_id": own["id"][rows],
    }
