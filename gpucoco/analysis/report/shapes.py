"""One model's detections and GTs on the host, with what each counts as and how it is drawn."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpucoco.analysis.by_cell import ByCell
from gpucoco.analysis.outcomes import OUTCOMES, classes_of, judged_rows, list_outcomes
from gpucoco.analysis.report.outlines import OUTLINES, box_outline
from gpucoco.atomic import cached_property
from gpucoco.backend import backend_for
from gpucoco.data.batches import Detections
from gpucoco.data.ids import id_array
from gpucoco.errors import InvalidConfig
from gpucoco.instances.match import Matches
from gpucoco.io.export import record_fields
from gpucoco.io.results import ResultsSource, read_results

Results: TypeAlias = ResultsSource | Sequence[Detections]

_KINDS = {OUTCOMES["TRUE_POSITIVE"]: "tp", OUTCOMES["FALSE_POSITIVE"]: "fp", OUTCOMES["NOT_COUNTED"]: "ignored"}


class _GivenShapes:
    """The scored geometry of the results, which the store does not keep."""

    def __init__(self, matches: Matches, results: Results) -> None:
        spec = matches.spec
        is_batches = isinstance(results, list | tuple) and results and isinstance(results[0], Detections)
        sources: Any = results if is_batches else [results]
        self._batches = []
        for source in sources:
            batch = read_results(
                source, spec.params, spec.dataset, has_label_map=spec.label_map is not None, strict=spec.strict
            )
            image_ids, labels, scores, shapes = self._columns(batch, matches)
            if shapes is not None:
                images = matches.images.find(image_ids)
                if batch.source and batch.valid is not None:  # A reader pads with rows that were never results.
                    images = np.where(np.asarray(batch.valid), images, -1)
                self._batches.append((images, labels, scores, shapes))
        self._matches = matches

    @staticmethod
    def _columns(batch: Detections, matches: Matches) -> tuple[Any, Any, Any, Any]:
        """What was read from records is flat and on the host already. Any other batch is brought to that form."""
        geometry = matches.spec.geometry
        if batch.source:
            return np.asarray(batch.image_ids), batch.category_ids, batch.scores, getattr(batch, geometry.column)
        backend = backend_for(batch.device())
        with backend.active():
            fields = record_fields(backend, batch, None)
        image_ids, labels = (id_array(fields.get(name, [])) for name in ("image_id", "category_id"))
        return image_ids, labels, fields.get("score"), fields.get(geometry.record_field)

    def on_image(self, image: int) -> dict[tuple[int, float], list[Any]]:
        """The shapes by category position and score. Those that share both are ranked in the order given."""
        spec = self._matches.spec
        label_map = spec.label_map or {}
        found = collections.defaultdict(list)
        for images, labels, scores, shapes in self._batches:
            rows = np.flatnonzero(images == image)
            for row, label in zip(rows.tolist(), np.asarray(labels)[rows].tolist(), strict=True):
                if spec.protocol.reads_detected_visibility and not (np.ravel(shapes[row])[2::3] > 0).any():
                    continue  # It was not scored, and must not stand in for a pose with the same score.
                category = self._matches.categories.position(label_map.get(label, label))
                found[category, float(scores[row])].append(shapes[row])
        return found


class Shapes:
    """It needs a dataset and `retain_iou`. Everything is at the main criterion.

    Attributes:
        detections: [D] columns of the scored detections, with their `outcome`.
        gts: [G] columns of the chosen images' GTs. `counts` is false for one that is ignored, and `score` is that of
            the detection which finds it, or -inf.
    """

    def __init__(self, matches: Matches, results: Results | None) -> None:
        backend = matches.backend
        spec = matches.spec
        assert spec.dataset is not None
        self.matches = matches
        self.dataset = spec.dataset
        self.class_names = classes_of(matches).names
        store = ByCell(matches)
        rows = backend.upload(store.scored)
        outcome = list_outcomes(matches, judged_rows(matches), rows, spec.main_criterion)
        described = {"matched_gt": backend.empty(len(rows), np.int32), "best_iou": backend.empty(len(rows), np.float64)}
        backend.launch(
            "describe_detections", len(rows), listed=rows, outcome=outcome, retained=store.retained, **described
        )
        diagnoses = ("diagnosis", "blamed_category", "paired_category") * spec.params.error_analysis
        self.detections = {
            name: store.detection_column(name) for name in ("image", "category", "score", "box", *diagnoses)
        }
        self.detections["outcome"] = backend.download(outcome)

        gts = {name: store.gt_column(name) for name in ("image", "category", "box", "id")}
        gts["counts"] = ~store.gt_ignored()[spec.main_area]
        gts["score"] = np.full(len(gts["id"]), -np.inf)
        matched_gt = backend.download(described["matched_gt"])
        gts["score"][matched_gt[matched_gt >= 0]] = self.detections["score"][matched_gt >= 0]
        chosen = np.isin(gts["image"], matches.scored_images)
        self.gts = {name: column[chosen] for name, column in gts.items()}

        self._outline = OUTLINES.get(spec.geometry.column)
        self._given = None if results is None or self._outline is None else _GivenShapes(matches, results)
        self._shapes_on: dict[int, dict[int, Any]] = {}

    @property
    def has_only_boxes(self) -> bool:
        """Whether boxes stand in for the detections' own geometry."""
        return self._outline is not None and self._given is None

    @cached_property
    def _gt_shapes(self) -> Any:
        spec = self.matches.spec
        if spec.protocol.pose_parts:
            return self.dataset.poses(spec.protocol.pose_parts)
        return spec.geometry.dataset_columns(self.dataset)[spec.geometry.column]

    def _given_shape(self, row: int) -> Any:
        if self._given is None:
            return None
        image = int(self.detections["image"][row])
        if image not in self._shapes_on:
            given = self._given.on_image(image)
            rows = self.detections_on(image).tolist()
            keys = zip(*(self.detections[name][rows].tolist() for name in ("category", "score")), strict=True)
            self._shapes_on[image] = {row: given[key].pop(0) for row, key in zip(rows, keys, strict=True) if given[key]}
        if row not in self._shapes_on[image] and self.matches.spec.non_finite == "error":
            raise InvalidConfig(
                f"results lacks a detection that was scored on image {self.matches.images.values[image]!r}; "
                "pass the results that the evaluator was given"
            )
        return self._shapes_on[image].get(row)

    def _drawn(self, columns: dict[str, NDArray[Any]], row: int, shape: Any) -> dict[str, Any]:
        outline = self._outline(shape) if self._outline and shape is not None else None
        score = float(columns["score"][row])
        return {
            "class": int(columns["category"][row]) if self.matches.spec.params.use_cats else 0,
            "score": score if np.isfinite(score) else None,
            **(outline or box_outline(columns["box"][row])),
        }

    def detection(self, row: int) -> dict[str, Any]:
        """A detection, as the page's script takes it."""
        return self._drawn(self.detections, row, self._given_shape(row)) | {
            "kind": _KINDS[self.detections["outcome"][row]]
        }

    def gt(self, row: int) -> dict[str, Any]:
        """A GT, as the page's script takes it. Whether one that counts is found depends on the slider."""
        shape = self._gt_shapes[self.gts["id"][row]] if self._outline else None
        return (
            self._drawn(self.gts, row, shape) | {"gt": True} | ({} if self.gts["counts"][row] else {"kind": "ignored"})
        )

    def detections_on(self, image: int) -> NDArray[np.intp]:
        """The rows of an image's detections."""
        return np.flatnonzero(self.detections["image"] == image)

    def on_image(self, image: int) -> list[dict[str, Any]]:
        """All that is drawn on an image."""
        gts = np.flatnonzero(self.gts["image"] == image)
        return [*map(self.gt, gts.tolist()), *map(self.detection, self.detections_on(image).tolist())]

    def nearest_gt(self, row: int, category: int | None) -> int | None:
        """The GT that counts, of this category or else of any other, whose box overlaps a detection's the most."""
        gts = np.flatnonzero((self.gts["image"] == self.detections["image"][row]) & self.gts["counts"])
        categories = self.gts["category"][gts]
        gts = gts[categories != self.detections["category"][row] if category is None else categories == category]
        boxes = self.gts["box"][gts]
        box = self.detections["box"][row]
        with np.errstate(all="ignore"):
            sides = np.minimum(boxes[:, :2] + boxes[:, 2:], box[:2] + box[2:]) - np.maximum(boxes[:, :2], box[:2])
            shared = sides.clip(0).prod(axis=1)
            iou = np.nan_to_num(shared / (boxes[:, 2:].prod(axis=1) + box[2:].prod() - shared))
        return int(gts[iou.argmax()]) if len(gts) else None
