"""The tables of images, classes, detections, pairs and misses: the main area range, within the largest cap."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis import outcomes
from gpucoco.analysis.arrow import FILE_FORMATS, ArrowColumn, ArrowTable, arrow_column, make_table, write_table
from gpucoco.analysis.by_cell import BOX_COLUMNS, ByCell, file_names
from gpucoco.analysis.outcomes import checked_count, checked_number, classes_of, count_objects, judged_rows
from gpucoco.atomic import cached_property
from gpucoco.backend import MOST_ROWS, Array, index_key
from gpucoco.backend.source import enum
from gpucoco.errors import InvalidConfig, PerPairOverflow, worded
from gpucoco.instances.curves import Curves
from gpucoco.instances.match import Matches
from gpucoco.io.output import Replacement
from gpucoco.params import COCO_AREAS, check_choice
from gpucoco.profiling import stage
from gpucoco.protocols import cap_label
from gpucoco.showing import Shown
from gpucoco.spec import Spec

DEFAULT_TABLES = ("per_image", "per_class", "per_detection", "per_pair", "missed")
TABLE_NAMES = (*DEFAULT_TABLES, "label_errors")
RETAINED_TABLES = TABLE_NAMES[2:]
_STATUSES = ("tp", "fp", "ignored")  # in the order of `Outcome`
_TALLY_ROWS = 512  # A group of lanes counts this many consecutive rows.


def table_path(folder: str | os.PathLike[str], name: str, format: str) -> Path:
    return Path(folder, f"{name}.{format}")


class Tables(dict[str, ArrowTable], Shown):
    """A dict of Arrow tables by name: `tables["per_class"]`, or `tables.per_class`."""

    def __getattr__(self, name: str) -> ArrowTable:
        if name not in self:
            raise AttributeError(f"these tables are {', '.join(self)}; there is no {name}")
        return self[name]

    def write(self, folder: str | os.PathLike[str], format: str = "parquet") -> None:
        """Write each to `folder`, made if need be, in the `format` "parquet" or "csv". All are replaced, or none."""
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
    """The named tables, or by default those of `DEFAULT_TABLES` that the matches allow."""
    from gpucoco.analysis.label_errors import find_label_errors

    retained = matches.spec.params.retain_iou
    available = [name for name in TABLE_NAMES if retained or name not in RETAINED_TABLES]
    usual = [name for name in available if name in DEFAULT_TABLES]
    wanted = usual if names is None else [names] if isinstance(names, str) else list(names)
    for name in wanted:
        check_choice("a table's name", name, TABLE_NAMES)
        if name not in available:
            raise InvalidConfig(
                f"{name} needs the similarities, which only {worded('Params(retain_iou=True)', '--retain-iou')} keeps"
            )
    threshold = checked_number("per_pair_min_iou", per_pair_min_iou)
    most = checked_count("per_pair_max_rows", per_pair_max_rows, MOST_ROWS)
    listing = functools.cache(lambda: _Listing(matches))
    makers: dict[str, Callable[[], Mapping[str, ArrowColumn]]] = {
        "per_image": lambda: per_image(matches),
        "per_class": lambda: per_class(matches, curves),
        "per_detection": lambda: listing().per_detection(with_boxes),
        "per_pair": lambda: listing().per_pair(threshold, most),
        "missed": lambda: listing().missed(with_boxes),
        "label_errors": lambda: find_label_errors(matches),
    }
    return Tables({name: make_table(makers[name]()) for name in wanted})


def _reported_criteria(spec: Spec) -> dict[str, int]:
    """The main criterion and that of IoU 0.75, by their thresholds in percent."""
    criteria = [outcomes.criterion_at(spec, iou) for iou in (None, *{0.75} & set(spec.params.iou_thresholds))]
    return {f"{100 * outcomes.iou_of(spec, criterion):g}": criterion for criterion in criteria}


def per_image(matches: Matches) -> dict[str, NDArray[Any]]:
    backend = matches.backend
    criteria = _reported_criteria(matches.spec)
    *names, _ = enum("Tally")
    count = len(matches.detections["image"])
    tallies = backend.zeros((len(matches.images), len(names)), np.uint64)
    backend.launch(
        "tally_images",
        -(-count // _TALLY_ROWS),
        rows=judged_rows(matches),
        count=count,
        chunk_rows=_TALLY_ROWS,
        grid=matches.grid,
        criterion=matches.spec.main_criterion,
        other_criterion=[*criteria.values()][-1],
        counts=tallies,
        cost=2 * _TALLY_ROWS,
    )
    counts = dict(zip(names, backend.download(tallies).view(np.int64).T, strict=True))
    gt_counts = count_objects(matches, "image")
    columns = {"image_id": matches.images.array, "n_gt": gt_counts, "n_dt": counts["N_SCORED"]}
    for percent, suffix in zip(criteria, ("", "_OTHER"), strict=False):
        columns[f"tp_at_{percent}"] = counts[f"N_TP{suffix}"]
        columns[f"fp_at_{percent}"] = counts[f"N_FP{suffix}"]
        columns[f"fn_at_{percent}"] = gt_counts - counts[f"N_TP{suffix}"]
    columns["tp_mean_iou"] = counts["N_TP_IN_AREA"] // matches.grid.threshold_count
    columns["file_name"] = file_names(matches)
    return {name: column[matches.scored_images] for name, column in columns.items()}


def image_outcomes(matches: Matches) -> dict[str, NDArray[Any]]:
    """The columns of `per_image` that `worst_images` has. `tp`, `fp` and `fn` are those at the main criterion."""
    columns = per_image(matches)
    percent, *_ = _reported_criteria(matches.spec)
    counts = {name: columns[f"{name}_at_{percent}"] for name in ("tp", "fp", "fn")}
    return {name: columns[name] for name in ("image_id", "file_name", "n_gt")} | counts


def greatest_rows(columns: dict[str, NDArray[Any]], amounts: NDArray[np.int64], most: int | None = None) -> ArrowTable:
    """A table of the rows whose amount is positive, greatest first. Equal ones keep their order."""
    order = np.argsort(-amounts, kind="stable")[: np.count_nonzero(amounts > 0)][:most]
    return make_table({name: column[order] for name, column in columns.items()})


def class_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """[..., K] to [K], with the bits of np.mean over each class's slice."""
    by_class = np.ascontiguousarray(values.reshape(int(np.prod(values.shape[:-1])), values.shape[-1]).T)
    means: NDArray[np.float64] = by_class.mean(axis=1)
    return means


def per_class(matches: Matches, curves: Curves) -> dict[str, ArrowColumn]:
    """A figure is null where the class has no GT that counts."""
    spec = matches.spec
    main = spec.main_area
    terms = curves.ap_terms()
    undefined = curves.gt_counts == 0

    def average_precision(area: int, threshold: int | slice = slice(None)) -> ArrowColumn:
        means = np.full(len(undefined), -1.0)
        means[~undefined[:, area]] = class_means(terms[area][threshold])
        return arrow_column(means, undefined[:, area])

    means = {"ap": average_precision(main)}
    for percent, criterion in _reported_criteria(spec).items():
        means[f"ap{percent}"] = average_precision(main, criterion % matches.grid.threshold_count)
    for area, label in enumerate(spec.params.areas):
        if area != main:
            shortened = label in COCO_AREAS and label[0] not in spec.params.areas  # "s" may be a label of its own.
            means[f"ap_{label[0] if shortened else label}"] = average_precision(area)
    recall = curves.recall[:, :, main]
    others = {f"ar_max_{cap_label(cap)}": class_means(recall[..., at]) for at, cap in enumerate(curves.caps)}
    means |= {
        name: arrow_column(values, undefined[:, main]) for name, values in (others | curves.class_figures()).items()
    }
    classes = classes_of(matches)
    count = len(matches.detections["image"])
    scored = matches.backend.zeros(len(classes.ids), np.uint64)
    matches.backend.launch(
        "count_scored_by_class", count, rows=judged_rows(matches), count=count, counts=scored, cost=0
    )
    counts = {"n_gt": curves.gt_counts[:, main], "n_dt": matches.backend.download(scored)}
    return classes.columns() | means | {name: each.astype(np.int64) for name, each in counts.items()}


def flat_figures(table: ArrowTable) -> dict[str, float]:
    """{"ap/person": 0.5, ...} from the per-class table, without the nulls. A name that is shared gets its id."""
    columns = table.to_pydict()
    names = outcomes.distinct_names(columns.pop("category_name"), columns.pop("category_id"))
    return {
        f"{figure}/{name}": value
        for figure, values in columns.items()
        for name, value in zip(names, values, strict=True)
        if value is not None and figure not in ("n_gt", "n_dt")
    }


class _Listing:
    """The scored detections by class, image and rank, with the GTs that their retained IoUs are with."""

    def __init__(self, matches: Matches) -> None:
        backend = matches.backend
        self._matches = matches
        self._classes = classes_of(matches)
        self._store = store = ByCell(matches)
        self._gt_ids = store.gt_ids()
        classes = len(self._classes.ids)
        keys = [index_key(store.row_class, classes), index_key(matches.detections["image"], len(matches.images))]
        order = backend.order(keys, len(store.row_class))
        self._rows = order[: int(backend.download(backend.segment_starts(keys[0], order, classes))[-1])]

    def _column(self, column: Array, rows: Array) -> NDArray[Any]:
        return self._matches.backend.download(self._matches.backend.take(column, rows))

    def _labels(self, rows: Array) -> dict[str, NDArray[Any]]:
        stored = self._matches.detections
        return {
            "detection_id": self._column(stored["id"], rows),
            "image_id": self._matches.images.array.take(self._column(stored["image"], rows)),
            "category_id": self._classes.ids.take(self._column(self._store.row_class, rows)),
        }

    @cached_property
    def _described(self) -> list[NDArray[Any]]:
        return self._store.describe(self._rows)

    def per_detection(self, with_boxes: bool) -> dict[str, ArrowColumn]:
        import pyarrow as pa

        from gpucoco.analysis.errors import error_type_column

        stored = self._matches.detections
        rows = self._rows
        percent, *_ = _reported_criteria(self._matches.spec)
        outcome, matched_gt, best_iou = self._described
        columns = {
            **self._labels(rows),
            **{name: self._column(stored[name], rows) for name in ("score", "area")},
            f"match_status_at_{percent}": pa.DictionaryArray.from_arrays(outcome.view(np.int8), _STATUSES),
            f"matched_gt_id_at_{percent}": arrow_column(np.append(self._gt_ids, 0).take(matched_gt), matched_gt < 0),
            "best_iou": arrow_column(best_iou, best_iou < 0),
        }
        if "diagnosis" in stored:
            is_false = outcome == outcomes.OUTCOMES["FALSE_POSITIVE"]
            columns["error_type"] = error_type_column(self._column(stored["diagnosis"], rows), is_false)
        if with_boxes:
            columns |= zip(BOX_COLUMNS, self._column(stored["box"], rows).T, strict=True)
        names = arrow_column(file_names(self._matches))  # Each is converted once, however many rows have it.
        return columns | {"file_name": names.take(self._column(stored["image"], rows))}

    def missed(self, with_boxes: bool) -> dict[str, ArrowColumn]:
        """The GTs that count and that no true positive found, by image and class."""
        store = self._store
        dataset = self._matches.spec.dataset
        _, matched_gt, _ = self._described
        is_missed = store.gt_counted()
        is_missed[matched_gt[matched_gt >= 0]] = False
        gts = np.flatnonzero(is_missed)
        image, classes = store.gt_column("image")[gts], store.gt_classes()[gts]
        # Ground truth that comes with the batches is stored without its area, and only with the box that was scored.
        unknown = np.full((4, len(gts)), np.nan)
        columns = {
            "ground_truth_id": self._gt_ids[gts],
            "image_id": self._matches.images.array[image],
            **self._classes.repeated(classes),
            "area": arrow_column(unknown[0], np.isnan(unknown[0])) if dataset is None else store.gt_column("area")[gts],
        }
        if with_boxes:
            boxes = unknown if dataset is None else dataset.boxes[store.gt_column("id")[gts]].T
            columns |= zip(BOX_COLUMNS, map(arrow_column, boxes, np.isnan(boxes)), strict=True)
        return columns | {"file_name": arrow_column(file_names(self._matches)).take(image)}

    def per_pair(self, threshold: float, most_rows: int) -> dict[str, NDArray[Any]]:
        backend = self._matches.backend
        count = len(self._rows)
        close = {"listed": self._rows, "retained": self._store.retained, "threshold": threshold}
        counts = backend.empty(count, np.int32)
        backend.launch("count_close_pairs", count, **close, counts=counts, cost=4)
        before, total = backend.offsets_and_total(counts)
        if total > most_rows:
            raise PerPairOverflow(
                f"per_pair would have {total:,} rows, over the limit of {most_rows:,}; "
                + worded(
                    "raise per_pair_min_iou or per_pair_max_rows, or ask only for the other tables",
                    "choose others with --table",
                )
            )
        row, gt, iou = (backend.empty(total, dtype) for dtype in (np.int32, np.int32, np.float64))
        backend.launch(
            "list_close_pairs", count, **close, before=before, pair_row=row, pair_gt=gt, pair_iou=iou, cost=4
        )
        labels = self._labels(row)
        return {
            "detection_id": labels.pop("detection_id"),
            "ground_truth_id": self._gt_ids.take(backend.download(gt)),
            **labels,
            "iou": backend.download(iou),
        }
