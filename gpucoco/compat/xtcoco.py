"""xtcocotools' `COCO` and `COCOeval`, as mmpose calls them."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpucoco.compat import coco, cocoeval, inputs
from gpucoco.compat.sources import Record, unread_source
from gpucoco.errors import InvalidConfig
from gpucoco.instances.mistakes import WarnOnce, invisible_pose_findings
from gpucoco.params import Params

__all__ = ["COCO", "COCOeval"]

# Each type has the fields whose keypoints it joins, and the field of its score.
_PARTS = {
    **dict.fromkeys(("keypoints", "keypoints_body", "keypoints_crowd"), (("keypoints",), "score")),
    **{f"keypoints_{part}": ((f"{part}_kpts",), f"{part}_score") for part in ("foot", "face", "lefthand", "righthand")},
    "keypoints_wholebody": (
        ("keypoints", "foot_kpts", "face_kpts", "lefthand_kpts", "righthand_kpts"),
        "wholebody_score",
    ),
}
_CROWDING = {"easy": (-np.inf, 0.2), "medium": (0.2, 0.8), "hard": (0.8, np.inf)}  # These are ranges of `crowdIndex`.


class COCO(coco.COCO):
    """`ann_data` is the file's content, if it has been read already. `test_index` is not supported."""

    def __init__(
        self,
        annotation_file: str | os.PathLike[str] | None = None,
        test_index: None = None,
        ann_data: Record | None = None,
    ) -> None:
        if test_index is not None:
            raise InvalidConfig("test_index is not supported; select the keypoints in the annotations instead")
        super().__init__(annotation_file if ann_data is None else ann_data)
        self.anno_file = [annotation_file]
        self.test_index = test_index

    def loadRes(self, resFile: Any, resData: list[Record] | None = None) -> coco.COCO:
        """`resData` is the file's content, if it has been read already."""
        return coco.COCO.loadRes(self, resFile if resData is None else resData)


def _holding(original: Any, annotations: list[Record]) -> coco.COCO:
    """A COCO object with the original's images and categories."""
    holder = coco.COCO()
    holder._index({**original.dataset, "annotations": annotations})
    return holder


class COCOeval(cocoeval.COCOeval):
    """Also scores CrowdPose ("keypoints_crowd") and the parts of COCO-WholeBody ("keypoints_face" and so on).

    For all of those, `params.iouType` reads "keypoints". Without `use_area`, a GT's area is a share of its box.
    """

    def __init__(
        self,
        cocoGt: Any = None,
        cocoDt: Any = None,
        iouType: str = "keypoints",
        sigmas: ArrayLike | None = None,
        use_area: bool = True,
    ) -> None:
        super().__init__(cocoGt, cocoDt, "keypoints" if iouType in _PARTS else iouType)
        self._type = iouType
        self._fields, self.score_key = _PARTS.get(iouType, ((), "score"))
        self._pose = Params(iou_type="keypoints").geometry
        self.sigmas = np.array(self._pose.default_sigmas) if sigmas is None else sigmas
        self.use_area = use_area

    def _with_keypoints(self, given: Any) -> Iterator[tuple[Record, int]]:
        """A copy of each record with the scored part as its keypoints, and how many of them are labelled."""
        for record in inputs.annotations_on(given, set(self.params.imgIds)):
            keypoints = [*itertools.chain(*map(record.__getitem__, self._fields))]
            labelled = len([visibility for visibility in keypoints[2::3] if visibility > 0])
            yield record | ({"keypoints": keypoints} if self._fields else {}), labelled

    def _scored_ground_truth(self) -> Iterator[Record]:
        for record, labelled in self._with_keypoints(self.cocoGt):
            if self._type != "keypoints_crowd":
                record["num_keypoints"] = labelled
            if not self.use_area or "area" not in record:
                record["area"] = record["bbox"][2] * record["bbox"][3] * self._pose.area_share
            yield record

    def _scored_detections(self) -> list[Record]:
        poses = list(self._with_keypoints(self.cocoDt))
        kept = [record for record, labelled in poses if labelled or not self._fields]
        WarnOnce()(invisible_pose_findings(len(poses) - len(kept), len(poses)))
        return [record | {"score": record.get(self.score_key, record["score"])} for record in kept]

    def evaluate(self) -> None:
        """Match the detections on `params.imgIds`. One that has no keypoint above 0 in confidence is left out."""
        given = {"cocoGt": self.cocoGt, "cocoDt": self.cocoDt}
        self.params.kpt_oks_sigmas = np.asarray(self.sigmas)
        try:
            self.cocoGt = _holding(self.cocoGt, list(self._scored_ground_truth()))
            if self._fields != ("keypoints",) or not unread_source(self.cocoDt) or self._has_other_steps():
                self.cocoDt = _holding(self.cocoDt, self._scored_detections())
            super().evaluate()
        finally:
            vars(self).update(given)

    def _read_inputs(self, params: Params) -> inputs.Inputs:
        """Results that are still unread go straight into columns, so it is there that some are left out."""
        given = super()._read_inputs(params)
        if not self._fields or given.detections.keypoints is None:
            return given
        # A pose that has a NaN stays, to be refused.
        kept = np.flatnonzero(~(np.asarray(given.detections.keypoints)[:, 2::3] <= 0).all(axis=1))
        columns = {name: getattr(given.detections, name) for name in ("image_ids", *given.detections.COLUMNS)}
        WarnOnce()(invisible_pose_findings(len(columns["scores"]) - len(kept), len(columns["scores"])))
        if len(kept) == len(columns["scores"]):
            return given
        taken: dict[str, Any] = {name: column[kept] for name, column in columns.items() if column is not None}
        ids = kept + 1 if given.detection_ids is None else np.array(given.detection_ids)[kept]
        detections = dataclasses.replace(given.detections, **taken)
        return dataclasses.replace(given, detections=detections, detection_ids=ids.tolist())

    def _ap_by_crowding(self, low: float, high: float) -> float:
        """xtcocotools rounds this figure, and counts a category without GTs as -1."""
        part = copy.copy(self)
        part.params = copy.copy(self.params)
        part.params.imgIds = [id for id, image in self.cocoGt.imgs.items() if low <= image["crowdIndex"] < high]
        vars(part)["_print"] = lambda line: None
        part.evaluate()
        part.accumulate()
        return float(part.eval["precision"][:, :, :, 0].mean().round(4))

    def summarize(self) -> None:
        """Print the familiar lines, and set `stats`. CrowdPose has figures by crowding in place of those by area."""
        summary = self._figures()
        by_crowding = self._type == "keypoints_crowd"
        stats = []
        for figure, value, line in zip(summary.figures, summary.stats, str(summary).splitlines(), strict=True):
            if figure.area == "all" or not by_crowding:
                self._print(re.sub(r"= (?=[\d.]+$)", "=  ", line))  # xtcocotools leaves room for a sign.
                stats.append(value)
        headline = str(summary).partition("] =")[0]
        for name, (low, high) in _CROWDING.items() if by_crowding else ():
            stats.append(self._ap_by_crowding(low, high))
            self._print(f"{headline.replace('area=   all', f'type={name:>6}')}] = {stats[-1]:0.3f}")
        self.stats = np.array(stats)
