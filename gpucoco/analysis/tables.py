"""The per-image, per-class, per-detection and per-pair tables: the main area range, within the largest cap."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.arrow import FILE_FORMATS, ArrowTable, Coded, Nullable, make_table, write_table
from gpucoco.analysis.outcomes import (
    checked_count,
    checked_number,
    classes_of,
    count_detections,
    count_objects,
    iou_of,
    judged_rows,
    lane_at,
    list_outcomes,
    main_area,
)
from gpucoco.backend import MOST_ROWS, Array, index_key
from gpucoco.config import Config
from gpucoco.errors import InvalidConfig, PerPairOverflow
from gpucoco.io.output import Replacement
from gpucoco.params import COCO_AREAS, check_choice
from gpucoco.profiling import stage
from gpucoco.stages.accumulate import Curves
from gpucoco.stages.match import Matches

TABLE_NAMES = ("per_image", "per_class", "per_detection", "per_pair")
RETAINED_TABLES = TABLE_NAMES[2:]
_STATUSES = ("tp", "fp", "ignored")  # in the order of `enum Outcome`


def table_path(folder: str | os.PathLike[str], name: str, format: str) -> Path:
    return Path(folder, f"{name}.{format}")


class Tables(dict[str, ArrowTable]):
    """Arrow tables by name: `tables["per_class"]`, or `tables.per_class`."""

    def __getattr__(self, name: str) -> ArrowTable:
        if name not in self:
            raise AttributeError(f"these tables are {', '.join(self)}; there is no {name}")
        return self[name]

    def write(self, folder: str | os.PathLike[str], format: str = "parquet") -> None:
        """Write each as NAME.parquet or NAME.csv, making the folder if need be. All are replaced, or none."""
        check_choice("format", format, FILE_FORMATS)
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Replacement() as replacement:
            for name, table in self.items():
                with replacement.open(table_path(folder, name, format)) as file:
                    write_table(table, file, format)


@stage("tables")
def make_tables(
    matches: Matches,
    curves: Curves,
    names: Iterable[str] | str | None,
    with_boxes: bool,
    per_pair_min_iou: float,
    per_pair_max_rows: int,
) -> Tables:
    retained = matches.config.params.retain_iou
    available = [name for name in TABLE_NAMES if retained or name not in RETAINED_TABLES]
    wanted = available if names is None else [names] if isinstance(names, str) else list(names)
    for name in wanted:
        check_choice("a table's name", name, TABLE_NAMES)
        if name not in available:
            raise InvalidConfig(f"{name} needs the similarities, which only Params(retain_iou=True) keeps")
    floor = checked_number("per_pair_min_iou", per_pair_min_iou)
    most = checked_count("per_pair_max_rows", per_pair_max_rows, MOST_ROWS)
    listing = _Listing(matches) if set(wanted) & set(RETAINED_TABLES) else None
    makers = {"per_image": lambda: per_image(matches), "per_class": lambda: per_class(matches, curves)}
    if listing is not None:
        makers["per_detection"] = lambda: listing.per_detection(with_boxes)
        makers["per_pair"] = lambda: listing.per_pair(floor, most)
    return Tables({name: make_table(makers[name]()) for name in wanted})


def _reported_lanes(config: Config) -> dict[str, int]:
    """The main lane and that of IoU 0.75, by their thresholds in percent."""
    lanes = [config.main_criterion, *([lane_at(config, 0.75)] if 0.75 in config.params.iou_thresholds else [])]
    return {f"{100 * iou_of(config, lane):g}": lane for lane in lanes}


def per_image(matches: Matches, min_score: float | None = None) -> dict[str, Any]:
    lanes = _reported_lanes(matches.config)
    objects = count_objects(matches, "image")
    counts = count_detections(matches, "image", [*lanes.values()][-1], min_score)
    columns = {"image_id": matches.images.array, "n_gt": objects, "n_dt": counts["N_SCORED"]}
    for at, suffix in zip(lanes, ("", "_OTHER"), strict=False):
        found = counts[f"N_FOUND{suffix}"]
        columns |= {f"tp_at_{at}": found, f"fp_at_{at}": counts[f"N_FALSE{suffix}"], f"fn_at_{at}": objects - found}
    columns["tp_mean_iou"] = counts["N_FOUND_IN_AREA"] // matches.grid.threshold_count
    return {name: column[matches.scored_images] for name, column in columns.items()}


def class_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """[..., K] to [K], with the bits of np.mean over each class's slice."""
    by_class = np.ascontiguousarray(values.reshape(int(np.prod(values.shape[:-1])), values.shape[-1]).T)
    means: NDArray[np.float64] = by_class.mean(axis=1)
    return means


def per_class(matches: Matches, curves: Curves) -> dict[str, Any]:
    config, main, thresholds = matches.config, main_area(matches.config), matches.grid.threshold_count
    precision, undefined = curves.precision(), curves.objects == 0

    def average_precision(area: int, threshold: int | slice = slice(None)) -> Nullable:
        means = np.full(len(undefined), -1.0)
        means[~undefined[:, area]] = class_means(precision[area][threshold])
        return Nullable(means, undefined[:, area])

    means = {"ap": average_precision(main)}
    means |= {f"ap{at}": average_precision(main, lane % thresholds) for at, lane in _reported_lanes(config).items()}
    for area, label in enumerate(config.params.areas):
        if area != main:
            shortened = label in COCO_AREAS and label[0] not in config.params.areas  # "s" may be a label of its own
            means[f"ap_{label[0] if shortened else label}"] = average_precision(area)
    for place, cap in enumerate(curves.caps):
        means[f"ar_max_{cap}"] = Nullable(class_means(curves.recall[:, :, main, place]), undefined[:, main])
    return {
        **classes_of(matches).columns(),
        **means,
        "n_gt": curves.objects[:, main].astype(np.int64),
        "n_dt": count_detections(matches, "category", config.main_criterion)["N_SCORED"],
    }


class _Listing:
    """The scored detections by class, image and rank, with the objects that their retained similarities are to."""

    def __init__(self, matches: Matches) -> None:
        backend, rows = matches.backend, matches.detections
        self._matches, self._classes, self._judged = matches, classes_of(matches), judged_rows(matches)
        count, classes = len(rows["image"]), len(self._classes.ids)
        self._class = backend.empty(count, np.int32)
        backend.launch("list_classes", count, self._judged, self._class)
        by_class = index_key(self._class, classes)
        order = backend.order([by_class, index_key(rows["image"], len(matches.images))], count)
        self._rows = order[: int(backend.download(backend.segment_starts(by_class, order, classes))[-1])]

        # Objects that came with the batches are stored in no particular order of images.
        objects = matches.ground_truth
        keys = [index_key(objects["image"], len(matches.images)), index_key(objects["category"], classes)]
        by_cell = backend.order(keys[: 1 + matches.config.params.use_cats], len(objects["image"]))
        image, category, ids = (backend.take(objects[name], by_cell) for name in ("image", "category", "id"))
        dataset, numbers = matches.config.dataset, backend.download(ids)
        self._object_ids = numbers if dataset is None else dataset.annotation_ids[numbers]
        offsets, first_object = backend.offsets(rows["pairs"]), backend.empty(count, np.int32)
        self._retained = offsets, matches.ious["iou"], rows["partner"], first_object
        cells = len(image), image, category, None, None, None
        backend.launch("find_paired_objects", count, self._judged, cells, self._retained, cost=2)

    def _column(self, column: Array, rows: Array) -> NDArray[Any]:
        return self._matches.backend.download(self._matches.backend.take(column, rows))

    def _labels(self, rows: Array) -> dict[str, NDArray[Any]]:
        stored = self._matches.detections
        return {
            "detection_id": self._column(stored["id"], rows),
            "image_id": self._matches.images.array.take(self._column(stored["image"], rows)),
            "category_id": self._classes.ids.take(self._column(self._class, rows)),
        }

    def per_detection(self, with_boxes: bool) -> dict[str, Any]:
        matches, rows = self._matches, self._rows
        backend, stored, at = matches.backend, matches.detections, next(iter(_reported_lanes(matches.config)))
        outcome = list_outcomes(matches, self._judged, rows, matches.config.main_criterion)
        described = backend.empty(len(rows), np.int32), backend.empty(len(rows), np.float64)
        backend.launch("describe_detections", len(rows), rows, outcome, self._retained, *described, cost=4)
        found, best_iou = map(backend.download, described)
        columns = {
            **self._labels(rows),
            **{name: self._column(stored[name], rows) for name in ("score", "area")},
            f"match_status_at_{at}": Coded(backend.download(outcome).view(np.int8), _STATUSES),
            f"matched_gt_id_at_{at}": Nullable(np.append(self._object_ids, 0).take(found), found < 0),
            "best_iou": Nullable(best_iou, best_iou < 0),
        }
        if with_boxes:
            columns |= zip(("bbox_x", "bbox_y", "bbox_w", "bbox_h"), self._column(stored["box"], rows).T, strict=True)
        return columns

    def per_pair(self, floor: float, most_rows: int) -> dict[str, Any]:
        backend, rows = self._matches.backend, self._rows
        counts = backend.empty(len(rows), np.int32)
        backend.launch("count_close_pairs", len(rows), rows, self._retained, floor, counts, cost=4)
        before = backend.offsets(counts)
        if (total := int(backend.download(before[-1:])[0])) > most_rows:
            raise PerPairOverflow(
                f"per_pair would have {total:,} rows, over the limit of {most_rows:,}; raise per_pair_min_iou or "
                "per_pair_max_rows, or ask only for the other tables"
            )
        row, object, iou = (backend.empty(total, dtype) for dtype in (np.int32, np.int32, np.float64))
        backend.launch("list_close_pairs", len(rows), rows, self._retained, floor, before, row, object, iou, cost=4)
        labels = self._labels(row)
        return {
            "detection_id": labels.pop("detection_id"),
            "ground_truth_id": self._object_ids.take(backend.download(object)),
            **labels,
            "iou": backend.download(iou),
        }
