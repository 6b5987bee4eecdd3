"""A copy of an evaluator's matches that later updates leave alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.by_cell import ByCell
from gpucoco.analysis.methods import Analyses
from gpucoco.atomic import cached_property
from gpucoco.data.ids import Id
from gpucoco.instances.match import ImageIds, Matches


class Cell(NamedTuple):
    """One image's D detections of one class, best first and within `max_dets`, and its G GTs in the order given.

    Attributes:
        scores: [D]: the detections' scores.
        matched: [A, T, D]: whether a detection matched, at each area range and IoU threshold.
        ignored: [A, T, D]: whether it counts neither for nor against the model there.
        gt_ignored: [A, G]: whether a GT is ignored in each area range.
    """

    scores: NDArray[np.float64]  # [D]
    matched: NDArray[np.bool_]  # [A, T, D]
    ignored: NDArray[np.bool_]  # [A, T, D]
    gt_ignored: NDArray[np.bool_]  # [A, G]


class _HostCopy:
    """The scored detections and the GTs, cell after cell."""

    def __init__(self, store: ByCell) -> None:
        self.runs = store.runs
        self.positions = {name: position for position, name in enumerate(store.runs.names)}
        self.scores = store.detection_column("score")
        self.matched = store.detection_column("matched")
        self.ignored = store.ignored()
        self.gt_ignored = store.gt_ignored()


class Cells(Analyses, Mapping[tuple[Id, Id], Cell]):
    """The matches as of one snapshot, from `snapshot_with_cells` or an adapter's `analyses`. `compare` takes it.

    `cells[category_id, image_id]` is a `Cell`, for each category and image that has a detection or a GT.
    """

    def __init__(self, matches: Matches, submitted: NDArray[np.int32]) -> None:
        self._submitted = submitted
        self._matches = matches  # The store's arrays never change, so sharing them is as good as a copy.

    @contextmanager
    def _open_matches(self, image_ids: ImageIds = None) -> Iterator[Matches]:
        """The matches, with their device active."""
        with self._matches.backend.active():
            yield self._matches.on_images(image_ids, lambda: self._submitted)
        self._matches.backend.release_scratch()

    @cached_property
    def _host(self) -> _HostCopy:
        with self._open_matches() as matches:
            return _HostCopy(ByCell(matches))

    def __getitem__(self, cell: tuple[Id, Id]) -> Cell:
        host = self._host
        position = host.positions[cell]
        rows = slice(*host.runs.detections[position])
        gts = slice(*host.runs.ground_truth[position])
        ignored = host.ignored[..., rows].copy()
        matched = np.unpackbits(host.matched[rows], axis=1, count=self._matches.grid.criterion_count, bitorder="little")
        return Cell(
            scores=host.scores[rows].copy(),
            matched=matched.T.reshape(ignored.shape).astype(np.bool_),
            ignored=ignored,
            gt_ignored=host.gt_ignored[:, gts].copy(),
        )

    def __iter__(self) -> Iterator[tuple[Id, Id]]:
        return iter(self._host.positions)

    def __len__(self) -> int:
        return len(self._host.positions)

    def __reduce__(self) -> NoReturn:
        raise TypeError("cells lie on a device and cannot be pickled; pickle the evaluator, or take its partial")
