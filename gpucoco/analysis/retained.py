"""The IoU matrices that `Params(retain_iou=True)` keeps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.by_cell import ByCell
from gpucoco.data.ids import Id
from gpucoco.instances.match import Matches


class RetainedIous(Mapping[tuple[Id, Id], NDArray[np.float64]]):
    """{(category id, image id): [D, G]} for every cell with both detections and GTs, as of when it was made.

    Rows are the detections within the largest cap, best first; columns are the GTs in the order given. Without
    `use_cats` the category id is -1. Reading another evaluated cell gives an empty matrix.
    """

    def __init__(self, matches: Matches) -> None:
        self._backend = matches.backend
        self._ious = matches.ious["iou"]
        self._image_ids = matches.images.positions
        self._category_ids = matches.categories.positions if matches.spec.params.use_cats else [-1]
        self._cells = ByCell(matches).iou_runs()

    def __getitem__(self, cell: tuple[Id, Id]) -> NDArray[np.float64]:
        if cell in self._cells:
            first, end, gt_count = self._cells[cell]
            with self._backend.active():
                return self._backend.download(self._ious[first:end]).reshape(-1, gt_count).copy()
        category_id, image_id = cell
        if image_id in self._image_ids and category_id in self._category_ids:
            return np.empty((0, 0))
        raise KeyError(cell)

    def __contains__(self, cell: object) -> bool:
        return cell in self._cells

    def __iter__(self) -> Iterator[tuple[Id, Id]]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)
