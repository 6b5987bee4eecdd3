"""Serves code that calls `computeIoU` and `evaluateImg` cell by cell. All cells are evaluated at the first call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpucoco.compat import inputs
from gpucoco.compat.cells import Cell, Cells
from gpucoco.compat.sources import Record
from gpucoco.errors import InvalidConfig
from gpucoco.params import Params

Grouped = Mapping[Cell, list[Record]]


def _changed(what: str) -> InvalidConfig:
    return InvalidConfig(
        f"{what} changed between cells, but gpucoco evaluates all cells at once. Make the change in params or "
        "_prepare(), or run a gpucoco.StreamingEvaluator for each setting"
    )


def _essentials(records: list[Record]) -> list[Any]:
    return [
        (
            *map(record.get, ("id", "score", "area", "iscrowd", "ignore")),
            *(record["bbox"] if record.get("bbox") is not None else ()),
            *(record["keypoints"] if record.get("keypoints") is not None else ()),
            id(record.get("segmentation")),
        )
        for record in records
    ]


def _settings(p: Any) -> tuple[Any, ...]:
    return p.iouType, p.useCats, p.maxDets[-1], *p.iouThrs, *getattr(p, "kpt_oks_sigmas", ())


class PerCell:
    """The cells of one pair of `_gts` and `_dts`."""

    def __init__(
        self, coco_gt: Any, gts: Grouped, dts: Grouped, p: Any, params: Params, options: dict[str, Any]
    ) -> None:
        self.gts = gts
        self.dts = dts
        self._coco_gt = coco_gt
        self._params = params
        self._options = options
        self._settings = _settings(p)
        self._cells: Cells | None = None
        self._ious: dict[Cell, Any] | None = None
        self._entries: list[dict[Cell, Record]] | None = None
        self._matched_on: dict[Cell, Any] = {}
        self._areas = [list(ends) for ends in params.areas.values()]
        self._as_read = {cell: self._records(cell) for cell in (*gts, *dts)}

    def _records(self, cell: Cell) -> tuple[list[Any], list[Any]]:
        return _essentials(self.gts.get(cell, [])), _essentials(self.dts.get(cell, []))

    def _is_empty(self, cell: Cell, p: Any) -> bool:
        """Raises if the cell is no longer what was evaluated."""
        empty = True
        for part in [cell] if p.useCats else [(cell[0], id) for id in p.catIds]:
            if self.gts.get(part) or self.dts.get(part):
                empty = False
                if self._records(part) != self._as_read.get(part):
                    raise _changed("an annotation")
        if not empty and _settings(p) != self._settings:
            raise _changed("params")
        return empty

    def _evaluate(self, *, measured: bool) -> Cells:
        gts, detections = ([record for records in side.values() for record in records] for side in (self.gts, self.dts))
        given = inputs.from_cells(self._coco_gt, gts, detections, self._params, measured=measured)
        self._cells = Cells(given, given.evaluate(retain_iou=True, **self._options))
        return self._cells

    def ious(self, cell: Cell, p: Any) -> Any:
        """[D, G], or an empty list."""
        if self._is_empty(cell, p):
            return []
        if self._ious is None:
            self._ious = self._evaluate(measured=True).ious()
        return self._ious[cell].copy() if cell in self._ious else []

    def entry(self, cell: Cell, area: Any, cap: int, p: Any, ious: Mapping[Cell, Any]) -> Record | None:
        """The cell's entry of `evalImgs`, from matching on the caller's `ious`, whatever they were computed from."""
        if self._is_empty(cell, p):
            return None
        if self._entries is None:
            self._entries = (self._cells or self._evaluate(measured=False)).entries(ious)
            self._matched_on = {name: np.array(values) for name, values in ious.items() if len(values)}
        if cell in self._matched_on and not np.array_equal(self._matched_on[cell], ious[cell]):
            raise _changed("ious")
        if list(area) not in self._areas or cap != self._params.caps[-1] or cell not in self._entries[0]:
            raise _changed("the area range, the cap or the category")
        return dict(self._entries[self._areas.index(list(area))][cell])
