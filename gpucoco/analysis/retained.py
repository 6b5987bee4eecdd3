"""The IoU matrices that `Params(retain_iou=True)` keeps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.ids import Id
from gpucoco.stages.match import Matches


class RetainedIous(Mapping[tuple[Id, Id], NDArray[np.float64]]):
    """{(category id, image id): [D, G]} for every cell with both detections and objects, as of when it was made.

    Rows are the detections within the largest cap, best first; columns are the objects in the order given. Without
    `use_cats` the category id is -1. Reading another evaluated cell gives an empty matrix.
    """

    def __init__(self, matches: Matches) -> None:
        backend, rows = matches.backend, matches.detections
        image, category, rank, pairs = (backend.download(rows[n]) for n in ("image", "category", "rank", "pairs"))
        self._backend, self._ious = backend, matches.ious["iou"]
        self._images, self._categories = matches.images, matches.categories if matches.config.params.use_cats else None
        heads = np.flatnonzero(rank == 0)
        offsets = np.append(0, np.cumsum(pairs, dtype=np.int64))[np.append(heads, len(rank))]
        filled = pairs[heads] > 0
        heads = heads[filled]
        category_ids = matches.categories.array[category[heads]].tolist() if self._categories else [-1] * len(heads)
        keys = zip(category_ids, matches.images.array[image[heads]].tolist(), strict=True)
        places = zip(offsets[:-1][filled].tolist(), offsets[1:][filled].tolist(), pairs[heads].tolist(), strict=True)
        self._cells = dict(zip(keys, places, strict=True))

    def __getitem__(self, cell: tuple[Id, Id]) -> NDArray[np.float64]:
        if cell in self._cells:
            begin, end, objects = self._cells[cell]
            with self._backend.active():
                return self._backend.download(self._ious[begin:end]).reshape(-1, objects).copy()
        category_id, image_id = cell
        if image_id in self._images.positions and category_id in (
            self._categories.positions if self._categories else [-1]
        ):
            return np.empty((0, 0))
        raise KeyError(cell)

    def __contains__(self, cell: object) -> bool:
        return cell in self._cells

    def __iter__(self) -> Iterator[tuple[Id, Id]]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)
