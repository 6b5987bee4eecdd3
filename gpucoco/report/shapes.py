"""One model's detections and GTs on the host, with what each counts as and how it is drawn."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpucoco.analysis.by_cell import ByCell
from gpucoco.analysis.outcomes import OUTCOMES, classes_of
from gpucoco.backend import backend_for
from gpucoco.data.batches import Detections
from gpucoco.data.ids import id_array
from gpucoco.data.reach import within_reach
from gpucoco.errors import InvalidConfig
from gpucoco.geometry.base import Outline
from gpucoco.geometry.boxes import Boxes
from gpucoco.geometry.masks.codec import box_iou_matrix
from gpucoco.instances.match import Matches
from gpucoco.io.export import record_fields
from gpucoco.io.results import ResultsSource, read_results

Results: TypeAlias = ResultsSource | Sequence[Detections]
Drawn: TypeAlias = dict[str, Any]  # A shape, as the page's script takes it.

_FARTHEST = 1e7  # Browsers draw in single precision.
_KINDS = {OUTCOMES["TRUE_POSITIVE"]: "tp", OUTCOMES["FALSE_POSITIVE"]: "fp", OUTCOMES["NOT_COUNTED"]: "ignored"}


def _points(line: ArrayLike) -> NDArray[np.float64]:
    return np.nan_to_num(np.asarray(line, np.float64).reshape(-1, 2)).clip(-_FARTHEST, _FARTHEST).round(1)


def _path(lines: Iterable[NDArray[np.float64]], ending: str) -> str:
    return "".join("M" + " ".join(f"{value:g}" for value in line.ravel().tolist()) + ending for line in lines)


def as_paths(outline: Outline) -> Drawn | None:
    """An SVG `path` and its `bounds` (xyxy), perhaps with `dots` and `filled`. It is None without points."""
    lines, dots = ([points for points in map(_points, each) if len(points)] for each in (outline.lines, outline.dots))
    if not lines and not dots:
        return None
    points = np.concatenate([*lines, *dots])
    extras = {"dots": _path(dots, "h0"), "filled": outline.is_filled}
    bounds = [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
    return {"path": _path(lines, "Z" * outline.is_closed), "bounds": bounds} | {k: v for k, v in extras.items() if v}


def _read_shapes(matches: Matches, results: Results) -> Iterator[tuple[NDArray[Any], NDArray[Any], Any, Any]]:
    """For each batch that has shapes: its rows' image positions, labels, scores and shapes, flat and on the host."""
    spec = matches.spec
    is_batches = isinstance(results, list | tuple) and results and isinstance(results[0], Detections)
    sources: Any = results if is_batches else [results]
    for source in sources:
        batch = read_results(source, spec.params, spec.dataset, label_map=spec.label_map, strict=spec.strict)
        scores: Any
        if batch.source:
            image_ids, labels, scores = np.asarray(batch.image_ids), np.asarray(batch.category_ids), batch.scores
            shapes = getattr(batch, spec.geometry.column)
        else:
            batch, device = within_reach(batch, "auto", lambda _: None)
            backend = backend_for(device)
            with backend.active():
                fields = record_fields(backend, batch, None, spec.dataset, [spec.geometry])
            image_ids, labels = (id_array(fields.get(name, [])) for name in ("image_id", "category_id"))
            scores, shapes = fields.get("score"), fields.get(spec.geometry.record_field)
        if shapes is not None:
            images = matches.images.find(image_ids)
            if batch.source and batch.valid is not None:  # A reader pads with rows that were never results.
                images = np.where(np.asarray(batch.valid), images, -1)
            yield images, labels, scores, shapes


class Shapes:
    """It needs `retain_iou`. Everything is at the main criterion.

    Attributes:
        detections: [D] columns of the scored detections, with their `outcome`.
        gts: [G] columns of the GTs. `counts` is `ByCell.gt_counted`, and `score` that of the finder, or -inf.
            `has_box` is false for one that came with a batch and then from a partial of release 0.2.0.
        has_only_boxes: Whether boxes stand in for the detections' own shapes, which the store does not keep.
        has_only_gt_boxes: The same for the GTs, whose own shapes only a dataset has.
    """

    def __init__(self, matches: Matches, results: Results | None) -> None:
        spec = matches.spec
        self.matches = matches
        self.class_names = classes_of(matches).names
        store = ByCell(matches)
        outcome, matched_gt, _ = store.describe(matches.backend.upload(store.scored))
        diagnoses = ("diagnosis", "blamed_category", "paired_category") * spec.params.error_analysis
        names = "id", "image", "category", "score", "box", *diagnoses
        self.detections = {name: store.detection_column(name) for name in names} | {"outcome": outcome}
        self.gts = {name: store.gt_column(name) for name in ("image", "category", "box", "id")}
        self.gts |= {"counts": store.gt_counted(), "score": np.full(len(store.gt_order), -np.inf)}
        self.gts |= {"class": store.gt_classes(), "has_box": ~np.isnan(self.gts["box"][:, 0])}
        self.gts["score"][matched_gt[matched_gt >= 0]] = self.detections["score"][matched_gt >= 0]

        needs_shapes = not spec.geometry.box_is_whole_shape
        self.has_only_boxes = needs_shapes and results is None
        self.has_only_gt_boxes = needs_shapes and spec.dataset is None
        self._gt_shapes = None
        if needs_shapes and spec.dataset is not None:
            self._gt_shapes = spec.geometry.dataset_shapes(spec.dataset, spec.protocol)
        self._batches = [*_read_shapes(matches, results)] if needs_shapes and results is not None else None
        self._shapes_on: dict[int, dict[int, Any]] = {}

    def _pair_shapes(self, image: int) -> dict[int, Any]:
        """The given shape of each of an image's rows. Those of one class and score are ranked in the order given."""
        spec = self.matches.spec
        given = collections.defaultdict(list)
        for images, labels, scores, shapes in self._batches or ():
            places = np.flatnonzero(images == image)
            for place, label in zip(places.tolist(), labels[places].tolist(), strict=True):
                if spec.geometry.takes_part(shapes[place], spec.protocol):
                    category = self.matches.categories.position((spec.label_map or {}).get(label, label))
                    given[category, float(scores[place])].append(shapes[place])
        rows = np.flatnonzero(self.detections["image"] == image).tolist()
        keys = zip(*(self.detections[name][rows].tolist() for name in ("category", "score")), strict=True)
        return {row: given[key].pop(0) for row, key in zip(rows, keys, strict=True) if given[key]}

    def _drawn(self, columns: dict[str, NDArray[Any]], row: int, shape: Any) -> Drawn:
        """A row without a shape, or whose shape is empty, is drawn as its box."""
        spec = self.matches.spec
        paths = None if shape is None else as_paths(spec.geometry.outline(shape))
        score = float(columns["score"][row])
        return {
            "class": int(columns["category"][row]) if spec.params.use_cats else 0,
            "score": score if np.isfinite(score) else None,
            **(paths or as_paths(Boxes.outline(columns["box"][row])) or {}),
        }

    def detection(self, row: int) -> Drawn:
        image = int(self.detections["image"][row])
        if image not in self._shapes_on:
            self._shapes_on[image] = {} if self._batches is None else self._pair_shapes(image)
        given = self._shapes_on[image]
        if self._batches is not None and row not in given and self.matches.spec.non_finite == "error":
            raise InvalidConfig(
                f"results lacks a detection that was scored on image {self.matches.images.values[image]!r}; "
                "pass the results that the evaluator was given"
            )
        return self._drawn(self.detections, row, given.get(row)) | {"kind": _KINDS[self.detections["outcome"][row]]}

    def gt(self, row: int) -> Drawn:
        """One that counts has no `kind`, since whether it is found depends on the slider."""
        drawn = self._drawn(self.gts, row, None if self._gt_shapes is None else self._gt_shapes[self.gts["id"][row]])
        return drawn | {"gt": True} | ({} if self.gts["counts"][row] else {"kind": "ignored"})

    def on_image(self, image: int) -> list[Drawn]:
        gts = np.flatnonzero((self.gts["image"] == image) & self.gts["has_box"]).tolist()
        detections = np.flatnonzero(self.detections["image"] == image).tolist()
        return [*map(self.gt, gts), *map(self.detection, detections)]

    def nearest_gt(self, row: int, category: int | None) -> int | None:
        """The GT that counts, of this category or else of any other, whose box has the greatest IoU with a row's."""
        is_near = self.gts["image"] == self.detections["image"][row]
        gts = np.flatnonzero(is_near & self.gts["counts"] & self.gts["has_box"])
        categories = self.gts["category"][gts]
        gts = gts[categories != self.detections["category"][row] if category is None else categories == category]
        if not len(gts):
            return None
        cpu = backend_for("cpu")
        box, boxes = cpu.upload(self.detections["box"][[row]]), cpu.upload(self.gts["box"][gts])
        flags = cpu.zeros(len(gts), np.uint8)
        return int(gts[box_iou_matrix(cpu, box, boxes, flags).argmax()])
