"""TIDE's error types and the confusion matrix, from the diagnoses that `Params(error_analysis=True)` stores."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analysis.arrow import ArrowColumn, ArrowTable, arrow_column, make_table
from gpucoco.analysis.outcomes import (
    Classes,
    ScoreLimits,
    classes_of,
    count_objects,
    iou_of,
    judged_rows,
    ratio,
    select,
)
from gpucoco.analysis.reweighting import Reweighted, mean_per_category, padded_weightings
from gpucoco.backend import Array
from gpucoco.backend.source import enum
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig, option, warn, worded
from gpucoco.instances.accumulate import Ranking, list_hits, make_chunks
from gpucoco.instances.ap_rules import ap_terms
from gpucoco.instances.match import Matches
from gpucoco.profiling import stage
from gpucoco.showing import Shown
from gpucoco.spec import make_grid

# TIDE's names. Its six types come first; the last two are its other view of the same errors.
_DETECTION_ERRORS = {
    "Cls": "WRONG_CLASS",
    "Loc": "WRONG_PLACE",
    "Both": "WRONG_BOTH",
    "Dupe": "DUPLICATE",
    "Bkg": "BACKGROUND",
}
MAIN_ERRORS = (*_DETECTION_ERRORS, "Miss")
_ERROR_ROWS = {
    "image": np.int32,
    "category": np.int32,
    "score": np.float64,
    "size": np.uint16,
    "matched": np.uint8,
    "kind": np.int32,
}
_FIXES = (None, *MAIN_ERRORS, "FalsePos", "FalseNeg")


@pickling.public()
@dataclass(frozen=True)
class ErrorTypes(pickling.PickledByFields, Shown):
    """TIDE's errors at one IoU threshold: "Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"; and "FalsePos", "FalseNeg".

    Attributes:
        iou: That threshold.
        ap: The AP there. NaN without ground truth.
        delta_ap: How much the AP would rise if all errors of a type, and no others, were fixed.
        counts: How many errors there are of each type.
        per_class: `ap`, and `delta_ap_cls`, `n_cls` and so on, for each class.
    """

    iou: float
    ap: float
    delta_ap: dict[str, float]
    counts: dict[str, int]
    per_class: ArrowTable = field(repr=False)
    _similarity: str = field(default="IoU", repr=False, compare=False)

    def __str__(self) -> str:
        lines = [f"{name:8}  {self.counts[name]:>11,}  {delta:+.4f}" for name, delta in self.delta_ap.items()]
        return "\n".join([f"{'Error':8}  {'Count':>11}  Cost in AP{100 * self.iou:g} (now {self.ap:.4f})", *lines])


@pickling.public()
@dataclass(frozen=True, eq=False)
class ConfusionMatrix(pickling.PickledByFields, Shown):
    """What each class was detected as.

    Attributes:
        iou: The IoU threshold of the matches.
        counts: [K + 1, K + 1], by true class and then by detected class. The last row holds the detections that found
            no GT, and the last column the GTs that nothing found.
    """

    iou: float
    counts: NDArray[np.int64]
    _classes: Classes = field(repr=False)
    _similarity: str = field(default="IoU", repr=False, compare=False)

    @property
    def category_ids(self) -> list[Id]:
        """The class of each row and column of `counts` but the last."""
        return list(self._classes.ids.tolist())

    @property
    def table(self) -> ArrowTable:
        """The entries that are not 0, greatest first. A null class is the background."""
        true, detected = np.nonzero(self.counts)
        order = np.argsort(-self.counts[true, detected], kind="stable")
        columns = {}
        for side, places in (("true", true[order]), ("detected", detected[order])):
            background = places == len(self._classes.ids)
            for name, values in self._classes.columns(np.where(background, 0, places)).items():
                columns[f"{side}_{name}"] = arrow_column(values, background)
        return make_table(columns | {"count": self.counts[true, detected][order]})


def mix_ups(matrix: ConfusionMatrix) -> NDArray[np.intp]:
    """[n, 2]: the true and the detected class of each entry that is between two classes, greatest first."""
    pairs = np.argwhere(matrix.counts[:-1, :-1])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return np.asarray(pairs[np.argsort(-matrix.counts[tuple(pairs.T)], kind="stable")])


def error_type_column(diagnosis: NDArray[np.uint8], is_false: NDArray[np.bool_]) -> ArrowColumn:
    """TIDE's name for the error of each false positive, and null for the other detections."""
    names = {enum("ErrorType")[member]: name for name, member in _DETECTION_ERRORS.items()}
    by_type = arrow_column(np.array([*map(names.get, range(enum("ErrorType")["ERROR_TYPES"]))], object))
    return by_type.take((diagnosis & enum("DiagnosisFlag")["ERROR_TYPE_BITS"]) * is_false)


def _diagnoses(matches: Matches) -> Array:
    if not matches.spec.params.error_analysis:
        raise InvalidConfig(
            "this needs matches across classes: evaluate with "
            f"{worded('Params(error_analysis=True)', '--error-analysis')}"
        )
    return matches.detections["diagnosis"]


@stage("confusion matrix")
def count_confusions(matches: Matches, min_score: ScoreLimits = None) -> ConfusionMatrix:
    backend = matches.backend
    criterion = matches.spec.main_criterion
    diagnosis = _diagnoses(matches)
    found = backend.zeros((len(matches.categories) + 1,) * 2, np.uint32)
    backend.launch(
        "count_confusions",
        len(diagnosis),
        rows=judged_rows(matches, min_score=min_score),
        grid=matches.grid,
        criterion=criterion,
        diagnosis=diagnosis,
        paired_category=matches.detections["paired_category"],
        counts=found,
        cost=0,
    )
    counts = backend.download(found).astype(np.int64)
    counts[:-1, -1] = count_objects(matches, "category") - counts[:-1].sum(axis=1)
    return ConfusionMatrix(
        iou_of(matches.spec, criterion), counts, classes_of(matches), matches.spec.geometry.similarity_name
    )


def _rank_with_fixes(matches: Matches, min_score: ScoreLimits) -> tuple[Reweighted, NDArray[np.int64]]:
    """The detections and the true positives that fixes would add, grouped by kind; and the counts [K, kinds]."""
    backend = matches.backend
    spec = matches.spec
    stored = len(_diagnoses(matches))
    shared = {
        "rows": judged_rows(matches, min_score=min_score),
        **{name: matches.detections[name] for name in ("diagnosis", "blamed_category")},
    }
    flags = backend.empty(stored, np.uint8)
    unrecorded = backend.zeros(1, np.uint32)
    finder_score = matches.detections["finder_score"]
    backend.launch("flag_fixable", stored, **shared, finder_score=finder_score, fixable=flags, unrecorded=unrecorded)
    if min_score is not None and backend.download(unrecorded)[0]:
        warn(
            "some matches come from a partial or a pickle of gpucoco 0.1.0, which did not record what "
            f"{option('min_score')} needs. "
            "Miss may be too high, and the gains of Loc and Cls too low; evaluate those images again"
        )
    fixable, _ = select(backend, flags)
    count = stored + len(fixable)
    grid = spec.shared(backend, "main grid", lambda: make_grid(backend, spec.params, spec.main_criterion))
    rows = {name: backend.empty(count, dtype) for name, dtype in _ERROR_ROWS.items()}
    backend.launch(
        "list_error_rows",
        count,
        **shared,
        grid=matches.grid,
        criterion=spec.main_criterion,
        stored=stored,
        fixable=fixable,
        size_inside=int(grid.sizes_in_areas.argmax()),
        out=rows,
    )
    rows |= {"rank": backend.zeros(count, np.int32), "ignored": backend.zeros(count, np.uint8)}
    ranking = Ranking(replace(matches, grid=grid, detections=rows), max_dets=spec.caps[-1:])
    ranked_kind = backend.take(rows["kind"], ranking.order)
    counts = backend.zeros((len(matches.categories), enum("ErrorKind")["ERROR_KINDS"]), np.uint32)
    chunks, chunk_count = make_chunks(ranking.starts, count, 8 * backend.chunk_rows)
    cost = 1 + count // (chunk_count + 1)
    backend.launch("count_error_kinds", chunk_count, kind=ranked_kind, chunks=chunks, counts=counts, cost=cost)
    kinds = backend.download(counts).astype(np.int64)
    hit_count = kinds[:, 0].sum() + kinds[:, enum("ErrorKind")["FIXED_KINDS"] :].sum()
    hits = list_hits(ranking, None, int(hit_count))
    return Reweighted(ranking, hits, ranked_kind, area=0, cap=0, with_precision=True), kinds


@stage("error types")
def weigh_errors(matches: Matches, min_score: ScoreLimits = None) -> ErrorTypes:
    """A fix drops the false positives of its type, and may add true positives or drop objects: it is a weighting."""
    backend = matches.backend
    reweighted, kinds = _rank_with_fixes(matches, min_score)
    objects = count_objects(matches, "category")
    types = {name: enum("ErrorType")[member] for name, member in _DETECTION_ERRORS.items()}
    ignored, fixed = (enum("ErrorKind")[name] for name in ("IGNORED_KINDS", "FIXED_KINDS"))
    counts = {name: kinds[:, type] + kinds[:, ignored + type] for name, type in types.items()}
    unfound = objects - kinds[:, 0]
    counts["Miss"] = unfound - kinds[:, fixed:].sum(axis=1)
    counts |= {"FalsePos": kinds[:, 1:ignored].sum(axis=1), "FalseNeg": unfound}

    weights = np.zeros((kinds.shape[1], padded_weightings(len(_FIXES))), np.uint32)
    weights[:ignored, : len(_FIXES)] = 1
    weights[1:ignored, _FIXES.index("FalsePos")] = 0
    for name, type in types.items():
        weights[type, _FIXES.index(name)] = 0
    for name in ("Cls", "Loc"):
        weights[fixed + types[name], _FIXES.index(name)] = 1
    remaining = np.zeros((len(objects), weights.shape[1]), np.uint32)
    for place, fix in enumerate(_FIXES):
        remaining[:, place] = objects - counts[fix] if fix in ("Miss", "FalseNeg") else objects

    tracer = reweighted.tracer(*backend.upload_all([weights, remaining]))
    precision = ap_terms(matches.spec, tracer, range(weights.shape[1]))
    ap = backend.download(mean_per_category(backend, precision))[:, : len(_FIXES)].copy()
    # As in TIDE, a class whose objects a fix has all dropped stays in the mean, at 0, if it has false positives.
    ap[np.isnan(ap) & ((objects > 0) & (counts["FalsePos"] > 0))[:, None]] = 0
    overall = ratio(np.nansum(ap, axis=0), np.count_nonzero(~np.isnan(ap), axis=0))

    columns = {**classes_of(matches).columns(), "ap": ap[:, 0]}
    gains = dict(zip(counts, (ap[:, 1:] - ap[:, :1]).T, strict=True))
    columns |= {f"delta_ap_{name.lower()}": gain for name, gain in gains.items()}
    columns |= {f"n_{name.lower()}": count for name, count in counts.items()}
    return ErrorTypes(
        iou=iou_of(matches.spec, matches.spec.main_criterion),
        ap=float(overall[0]),
        delta_ap=dict(zip(counts, (overall[1:] - overall[0]).tolist(), strict=True)),
        counts={name: int(count.sum()) for name, count in counts.items()},
        per_class=make_table(columns, nan_is_null=True),
        _similarity=matches.spec.geometry.similarity_name,
    )
