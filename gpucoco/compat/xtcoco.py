"""xtcocotools' `COCO` and `COCOeval`, as mmpose calls them."""

import copy
import itertools
import operator
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpucoco.compat import coco, cocoeval, inputs
from gpucoco.compat.sources import Record, unread_source
from gpucoco.errors import InvalidConfig, WarnOnce
from gpucoco.geometry.keypoints import invisible_pose_findings
from gpucoco.params import Params
from gpucoco.protocols import PROTOCOLS

__all__ = ["COCO", "COCOeval"]

_PROTOCOL_NAMES = {"keypoints": "wholebody_body", "keypoints_wholebody": "wholebody", "keypoints_crowd": "crowdpose"}
_PROTOCOL_NAMES |= {f"keypoints_{p}": f"wholebody_{p}" for p in ("body", "foot", "face", "lefthand", "righthand")}
_POSE = Params(iou_type="keypoints").geometry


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

    For all of those, `params.iouType` reads "keypoints". Without `use_area`, a GT's area is a share of its box. That
    and `sigmas` are free under every type, so the records are brought into COCO's form by their protocol's rules.
    """

    def __init__(
        self,
        cocoGt: Any = None,
        cocoDt: Any = None,
        iouType: str = "keypoints",
        sigmas: ArrayLike | None = None,
        use_area: bool = True,
    ) -> None:
        super().__init__(cocoGt, cocoDt, "keypoints" if iouType in _PROTOCOL_NAMES else iouType)
        self._benchmark = _PROTOCOL_NAMES.get(iouType, "coco")
        self._fields = [part.field for part in PROTOCOLS[self._benchmark].pose_parts] or ["keypoints"]
        self.score_key = PROTOCOLS[self._benchmark].score_field or "score"
        self.sigmas = np.array(_POSE.default_sigmas) if sigmas is None else sigmas
        self.use_area = use_area

    def _with_keypoints(self, given: coco.COCO) -> Iterator[tuple[Record, bool]]:
        """A copy of each record with the scored part as its keypoints, and whether any of them is labelled."""
        fields = self._fields if self.params.iouType == "keypoints" else ()
        for record in inputs.annotations_on(given, set(self.params.imgIds)):
            keypoints: list[float] = []
            for field in fields:
                keypoints.extend(record[field])
            labelled = any(map(operator.gt, keypoints[2::3], itertools.repeat(0)))
            yield record | ({"keypoints": keypoints} if fields else {}), labelled

    def _scored_ground_truth(self) -> Iterator[Record]:
        for record, labelled in self._with_keypoints(self.cocoGt):
            if not PROTOCOLS[self._benchmark].reads_num_keypoints:
                record["num_keypoints"] = int(labelled)  # Only whether it is 0 counts.
            if not self.use_area or "area" not in record:
                record["area"] = record["bbox"][2] * record["bbox"][3] * _POSE.area_share
            yield record

    def _scored_detections(self) -> list[Record]:
        poses = list(self._with_keypoints(self.cocoDt))
        kept = [record for record, labelled in poses if labelled or self.params.iouType != "keypoints"]
        WarnOnce()(invisible_pose_findings(len(poses) - len(kept), len(poses)))
        return [record | {"score": record.get(self.score_key, record["score"])} for record in kept]

    def evaluate(self) -> None:
        """Match the detections on `params.imgIds`. One that has no keypoint above 0 in confidence is left out."""
        given = {"cocoGt": self.cocoGt, "cocoDt": self.cocoDt}
        self.params.kpt_oks_sigmas = np.asarray(self.sigmas)
        try:
            self.cocoGt = _holding(self.cocoGt, list(self._scored_ground_truth()))
            if self._fields != ["keypoints"] or not unread_source(self.cocoDt) or self._has_other_steps():
                self.cocoDt = _holding(self.cocoDt, self._scored_detections())
            super().evaluate()
        finally:
            vars(self).update(given)

    def _read_inputs(self, params: Params) -> inputs.Inputs:
        """Results that are still unread go straight into columns, so it is there that some are left out."""
        given = super()._read_inputs(params)
        if given.detections.keypoints is not None:
            # A pose that has a NaN stays, to be refused.
            invisible: Any = (np.asarray(given.detections.keypoints)[:, 2::3] <= 0).all(axis=1)
            WarnOnce()(invisible_pose_findings(int(invisible.sum()), len(invisible)))
            given.detections.valid = ~invisible if invisible.any() else None  # The others keep their numbers.
        return given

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
        levels = PROTOCOLS[self._benchmark].crowd_levels
        stats = []
        for figure, value, line in zip(summary.figures, summary.stats, str(summary).splitlines(), strict=True):
            if figure.area == "all" or not levels:
                self._print(re.sub(r"= (?=[\d.]+$)", "=  ", line))  # xtcocotools leaves room for a sign.
                stats.append(value)
        headline = str(summary).partition("] =")[0]
        edges = [-np.inf, *list(levels.values())[1:], np.inf]
        for name, (low, high) in zip(levels, itertools.pairwise(edges), strict=False):
            stats.append(self._ap_by_crowding(low, high))
            self._print(f"{headline.replace('area=   all', f'type={name:>6}')}] = {stats[-1]:0.3f}")
        self.stats = np.array(stats)
