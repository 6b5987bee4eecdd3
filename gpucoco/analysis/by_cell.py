"""The store, grouped by cell. Every reader that wants a cell's detections, GTs or IoUs finds them through this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.outcomes import OUTCOMES, classes_of, judged_rows, list_outcomes
from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Table, index_key
from gpucoco.data.ids import Id
from gpucoco.geometry.base import Similarities
from gpucoco.instances.match import Matches, match_greedily

BOX_COLUMNS = ("bbox_x", "bbox_y", "bbox_w", "bbox_h")


class CellRuns(NamedTuple):
    """The C cells that have a scored detection or a GT, by class and image. A run is a first position and an end."""

    names: list[tuple[Id, Id]]  # [C]: a category id, which is -1 without `use_cats`, and an image id.
    detections: NDArray[np.int64]  # [C, 2]: runs of `ByCell.scored`.
    ground_truth: NDArray[np.int64]  # [C, 2]: runs of `ByCell.gt_order`.


def _runs_from(firsts: NDArray[Any], end: int) -> NDArray[np.int64]:
    return np.stack([firsts, np.append(firsts, end)[1:]], axis=1)


class ByCell:
    """Each part is made when it is first read, which must be while the matches' device is active.

    Arrays on the host have D scored detections in the order of `scored`, and G GTs in that of `gt_order`.
    """

    def __init__(self, matches: Matches) -> None:
        self.matches = matches
        self._backend = matches.backend
        self._count = len(matches.detections["image"])
        self.row_class = self._backend.empty(self._count, np.int32)  # -1 for a row that is not scored.
        self._backend.launch("list_classes", self._count, rows=judged_rows(matches), row_class=self.row_class)

    @cached_property
    def scored(self) -> NDArray[np.int32]:
        """[D]: the rows that are scored, as the store has them: cell after cell, and best first."""
        return np.flatnonzero(self._backend.download(self.row_class) >= 0).astype(np.int32)

    @cached_property
    def gt_order(self) -> Array:
        """int32 [G]: the GTs by image and class. Those that came with batches are stored in no order of images."""
        matches = self.matches
        keys = [index_key(matches.ground_truth["image"], len(matches.images))]
        if matches.spec.params.use_cats:
            keys.append(index_key(matches.ground_truth["category"], len(matches.categories)))
        return self._backend.order(keys, len(matches.ground_truth["image"]))

    def detection_column(self, name: str) -> NDArray[Any]:
        return self._backend.download(self.matches.detections[name])[self.scored]

    def gt_column(self, name: str) -> NDArray[Any]:
        return self._backend.download(self._backend.take(self.matches.ground_truth[name], self.gt_order))

    def gt_ids(self) -> NDArray[Any]:
        """[G]: the annotations' ids, or without a dataset their numbers. It needs `retain_iou`."""
        dataset = self.matches.spec.dataset
        return self.gt_column("id") if dataset is None else dataset.annotation_ids[self.gt_column("id")]

    def gt_ignored(self) -> NDArray[np.bool_]:
        """[A, G]: whether each area range ignores each GT."""
        return np.asarray(~self.matches.grid.sizes_in_areas.T[:, self.gt_column("size")])

    def gt_counted(self) -> NDArray[np.bool_]:
        """[G]: whether a GT is on a chosen image, and not ignored in the main area range."""
        is_chosen = np.isin(self.gt_column("image"), self.matches.scored_images)
        return np.asarray(is_chosen & ~self.gt_ignored()[self.matches.spec.main_area])

    def gt_classes(self) -> NDArray[np.int32]:
        """[G]: each GT's position among the `Classes`."""
        return np.asarray(self.gt_column("category") * self.matches.spec.params.use_cats)

    def ignored(self, flags: Table | None = None) -> NDArray[np.bool_]:
        """[A, T, D]: where each detection is neither a true nor a false positive, by these flags or the stored ones."""
        grid = self.matches.grid
        judged = judged_rows(self.matches) | (flags or {})
        outcome = list_outcomes(self.matches, judged, self._backend.upload(self.scored), 0, grid.criterion_count)
        ignored: NDArray[np.bool_] = self._backend.download(outcome) == OUTCOMES["NOT_COUNTED"]
        return ignored.reshape(grid.area_count, grid.threshold_count, len(self.scored))

    @cached_property
    def _heads(self) -> tuple[NDArray[np.intp], NDArray[np.int32], NDArray[np.int32]]:
        """The first row, the class and the image of each cell that has a scored detection, in the store's order."""
        row_class = self._backend.download(self.row_class)
        image, rank = (self._backend.download(self.matches.detections[name]) for name in ("image", "rank"))
        heads = np.flatnonzero((rank == 0) & (row_class >= 0))
        return heads, row_class[heads], image[heads]

    def _names(self, category: NDArray[Any], image: NDArray[Any]) -> list[tuple[Id, Id]]:
        category_ids = classes_of(self.matches).ids[category].tolist()
        return list(zip(category_ids, self.matches.images.array[image].tolist(), strict=True))

    @cached_property
    def runs(self) -> CellRuns:
        """Where each cell's detections and GTs lie. A cell's key, by which they are sorted, is class * I + image."""
        matches = self.matches
        images = np.int64(max(1, len(matches.images)))
        heads, category, image = self._heads
        gt_keys = self.gt_classes().astype(np.int64) * images + self.gt_column("image")
        gt_heads = np.flatnonzero(np.diff(gt_keys, prepend=-1))
        keys, cell = np.unique(np.append(category * images + image, gt_keys[gt_heads]), return_inverse=True)
        runs = np.zeros((2, len(keys), 2), np.int64)
        runs[0, cell[: len(heads)]] = _runs_from(np.searchsorted(self.scored, heads), len(self.scored))
        runs[1, cell[len(heads) :]] = _runs_from(gt_heads, len(gt_keys))
        chosen = slice(None) if matches.chosen is None else np.isin(keys % images, matches.chosen)
        return CellRuns(self._names(*np.divmod(keys[chosen], images)), *runs[:, chosen])

    def iou_runs(self) -> dict[tuple[Id, Id], tuple[int, int, int]]:
        """For each cell that has retained IoUs: their first position, their end, and the cell's number of GTs.

        A run holds the IoUs of the cell's scored rows, which come first in it. All the images must be chosen.
        """
        pairs = self.matches.detections["pairs"]
        offsets = self._backend.download(self._backend.offsets(pairs))
        filled = self._backend.download(pairs)[self._heads[0]] > 0
        heads, category, image = (column[filled] for column in self._heads)
        rows = np.diff(np.searchsorted(self.scored, self._heads[0]), append=len(self.scored))[filled]
        first, end, second_row = offsets[heads], offsets[heads + rows], offsets[heads + 1]
        runs = zip(first.tolist(), end.tolist(), (second_row - first).tolist(), strict=True)
        return dict(zip(self._names(category, image), runs, strict=True))

    def ious(self) -> NDArray[np.float64]:
        """[P]: a copy of the retained IoUs."""
        return self._backend.download(self.matches.ious["iou"]).copy()

    @cached_property
    def retained(self) -> Table:
        """The members of `Retained` in tables.cu."""
        backend = self._backend
        stored = self.matches.detections
        retained = {
            "offsets": backend.offsets(stored["pairs"]),
            "iou": self.matches.ious["iou"],
            "partner": stored["partner"],
            "first_gt": backend.empty(self._count, np.int32),
        }
        cells = {name: backend.take(self.matches.ground_truth[name], self.gt_order) for name in ("image", "category")}
        backend.launch(
            "find_first_gts",
            self._count,
            rows=judged_rows(self.matches),
            ground_truth={"count": len(self.gt_order), **cells},
            retained=retained,
            cost=2,
        )
        return retained

    def describe(self, rows: Array) -> list[NDArray[Any]]:
        """For these stored rows: the `Outcome`, a true positive's GT in `gt_order`, and the best IoU; -1 for none."""
        backend = self._backend
        outcome = list_outcomes(self.matches, judged_rows(self.matches), rows, self.matches.spec.main_criterion)
        found = {"matched_gt": backend.empty(len(rows), np.int32), "best_iou": backend.empty(len(rows), np.float64)}
        backend.launch(
            "describe_detections", len(rows), listed=rows, outcome=outcome, retained=self.retained, **found, cost=4
        )
        return [*map(backend.download, (outcome, *found.values()))]

    def similarities(self, ious: Array) -> Similarities:
        """IoUs [P] that are laid out like the retained ones, as the matcher takes them."""
        first_gt = self.retained["first_gt"]
        spans = {"span_first": first_gt, "span_length": self.matches.detections["pairs"]}
        pairs = self._backend.pack("Pairs", first=first_gt, offsets=self.retained["offsets"], similarity=ious)
        return Similarities("pairs", pairs, spans, pairs.similarity)

    def match_again(self, ious: NDArray[np.float64]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """[A, T, D] each: the GT that each detection takes on these IoUs [P], or -1, and whether it is then ignored.

        It needs a dataset, whose GTs are stored in `gt_order`. The matcher records partners at one criterion per run.
        """
        backend = self._backend
        grid = self.matches.grid
        ground_truth = backend.pack("GroundTruth", count=len(self.gt_order), **self.matches.ground_truth)
        similarities = self.similarities(backend.upload(ious))
        partners = np.empty((grid.criterion_count, len(self.scored)), np.int32)
        for criterion in range(grid.criterion_count):
            results = match_greedily(backend, grid, ground_truth, similarities, criterion, with_partners=True)
            partners[criterion] = backend.download(results["partner"]).take(self.scored) - 1
        ignored = self.ignored({name: results[name] for name in ("matched", "ignored")})
        return partners.reshape(ignored.shape), ignored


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

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain dict, since an address on a device means nothing to another process."""
        return dict, ([*self.items()],)


def column_by_image(matches: Matches, table: str, name: str) -> tuple[NDArray[Any], list[int]]:
    """A column of "detections" or of "ground_truth", image after image, and each image's number of rows.

    Rows beyond the cap are included, and categories are given as their ids.
    """
    image, values = (matches.backend.download(getattr(matches, table)[column]) for column in ("image", name))
    values = matches.categories.array[values] if name == "category" else values
    return values[np.argsort(image, kind="stable")], np.bincount(image, minlength=len(matches.images)).tolist()


def file_names(matches: Matches) -> NDArray[np.object_]:
    """[I]: each image's file name, or None."""
    return np.array([*map(matches.file_names.get, matches.images.values)], object)
