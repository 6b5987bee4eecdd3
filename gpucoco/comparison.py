"""Whether one model is better than another: a paired bootstrap over the images."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpucoco import pickling
from gpucoco.analyses import Analyses
from gpucoco.analysis.arrow import ArrowTable, make_table
from gpucoco.analysis.by_cell import ByCell
from gpucoco.analysis.operating_points import MinScore, from_score, score_threshold, short_among
from gpucoco.analysis.outcomes import classes_of, ratio
from gpucoco.analysis.pairing import in_terms_of, leading, order_of_ids
from gpucoco.analysis.reweighting import Bootstrap, Resampler
from gpucoco.analysis.tables import class_means, greatest_rows, image_outcomes
from gpucoco.errors import InvalidConfig
from gpucoco.instances.accumulate import Ranking
from gpucoco.instances.curves import Curves
from gpucoco.instances.figures import list_figures
from gpucoco.instances.hashes import dataset_hash, rules_hash
from gpucoco.instances.match import ImageIds, Matches
from gpucoco.instances.summary import Summary
from gpucoco.io.results import ResultsSource
from gpucoco.profiling import stage
from gpucoco.showing import Shown

if TYPE_CHECKING:
    from gpucoco.label_maps.analyses import MapAnalyses
    from gpucoco.label_maps.resampling import MapModel
    from gpucoco.label_maps.summary import MapSummary
    from gpucoco.report.page import Page


@pickling.public()
@dataclass(frozen=True, eq=False)
class Comparison(pickling.PickledByFields, Shown):
    """Two models on the same images. `print` it for a table.

    The tables have the columns `a`, `b`, `difference` (b - a), `ci_lo` and `ci_hi` (its percentile interval), and
    `b_better` (the share of draws in which b scored higher, ties counting half). What is undefined is null.

    Attributes:
        metrics: One row per `metric` of the summary.
        per_class: AP, IoU or PQ, for each class that has ground truth. `p_fall` is the chance of such a fall by luck.
        worse_images: Those on which b has more errors than a, by descending `more_errors`.
        min_scores: The score thresholds at which `worse_images` counts a's and b's. None keeps every detection.
        a: The first model's summary.
        b: The second model's.
        confidence: The share of the draws that each interval covers.
        draws: {metric: [n_bootstrap, 2]}, a's and b's figure in each draw. NaN where a draw has no GT for it.
    """

    metrics: ArrowTable = field(repr=False)
    per_class: ArrowTable = field(repr=False)
    a: Summary | MapSummary
    b: Summary | MapSummary
    draws: dict[str, NDArray[np.float64]] = field(repr=False)
    confidence: float
    worse_images: ArrowTable = field(repr=False)
    min_scores: tuple[float | None, float | None]
    _shown_scores: tuple[float | None, ...] = field(default=(), repr=False)  # These keep the same detections.

    @property
    def class_figure(self) -> str:
        """What `per_class` compares: "AP", "IoU" or "PQ"."""
        return "AP" if isinstance(self.a, Summary) else self.a._terms.class_figure

    @property
    def worse_classes(self) -> ArrowTable:
        """The rows of `per_class` that fell, greatest fall first."""
        difference = self.per_class["difference"].to_numpy()
        return self.per_class.take(np.argsort(difference, kind="stable")[: np.count_nonzero(difference < 0)])

    @property
    def fallen_classes(self) -> ArrowTable:
        """The rows of `worse_classes` whose fall is beyond chance, allowing for the number of classes."""
        worse = self.worse_classes
        if "p_fall" not in worse.column_names:
            raise InvalidConfig("this comparison was pickled by release 0.2.0, which had no p_fall; compare again")
        # The classes share the one tail that `confidence` leaves on the side of a fall (Bonferroni's correction).
        return worse.filter(worse["p_fall"].to_numpy() * len(self.per_class) < (1 - self.confidence) / 2)

    def __str__(self) -> str:
        rows = [row for row in self.metrics.to_pylist() if row["difference"] is not None]
        width = max((len(row["metric"]) for row in rows), default=0)
        lines = [f"{'':{width}}       a       b    b - a  {100 * self.confidence:g}% interval"]
        for row in rows:
            interval = "" if row["ci_lo"] is None else f"[{row['ci_lo']:+.4f}, {row['ci_hi']:+.4f}]"
            mark = "  *" if interval and not row["ci_lo"] <= 0 <= row["ci_hi"] else ""
            lines.append(
                f"{row['metric']:{width}}  {row['a']:.4f}  {row['b']:.4f}  {row['difference']:+.4f}  {interval}{mark}"
            )
        return "\n".join([*lines, "* the interval excludes 0"])

    def write_report(
        self,
        path: str | os.PathLike[str],
        a: Analyses | MapAnalyses | None = None,
        b: Analyses | MapAnalyses | None = None,
        *,
        title: str | None = None,
        images: str | os.PathLike[str] | None = None,
        file_names: Mapping[Any, str | os.PathLike[str]] | None = None,
        results: tuple[ResultsSource | None, ResultsSource | None] = (None, None),
        pictures: int = 24,
        max_mb: float = 10,
        image_ids: ImageIds = None,
    ) -> None:
        """Write one HTML page, with both models drawn on the images that got worse. Needs the `report` extra.

        `a`, `b` and `image_ids` are those that `compare` was given, and `results` has an entry for each model. The rest
        is as in `Analyses.write_report`. The page on label maps has no pictures, and needs only `path` and `title`.
        """
        from gpucoco.report.label_maps import write_map_comparison  # It loads matplotlib, which is optional.
        from gpucoco.report.page import Page

        if not (isinstance(self.a, Summary) or isinstance(self.b, Summary)):
            tables = self.metrics, self.per_class, self.worse_images, self.confidence
            write_map_comparison(path, title, (self.a, self.b), *tables)
            return
        if not (isinstance(a, Analyses) and isinstance(b, Analyses)):
            raise InvalidConfig("write_report needs a and b, the two evaluators that compare was given")
        _write_page(Page(path, title, images, pictures, max_mb, file_names), [self], [a, b], results, image_ids)


class Comparisons(dict[str, Comparison]):
    """A dict of each model's `Comparison` with the baseline, by the model's name.

    Attributes:
        baseline: The baseline's name.
    """

    baseline: str

    @property
    def ranking(self) -> ArrowTable:
        """Each `model`'s first figure, best first, and its `difference` from the baseline with `ci_lo` and `ci_hi`."""
        rows = [each.metrics.to_pylist()[0] for each in self.values()]
        rows.insert(0, {"b": rows[0]["a"]})
        figure = rows[1]["metric"]
        sources = {figure: "b", "difference": "difference", "ci_lo": "ci_lo", "ci_hi": "ci_hi"}
        columns = {name: np.array([row.get(source) for row in rows], float) for name, source in sources.items()}
        names = np.array([*map(str, (self.baseline, *self))], object)
        return make_table({"model": names, **columns}, nan_is_null=True).sort_by([(figure, "descending")])

    def write_report(
        self,
        path: str | os.PathLike[str],
        models: Mapping[str, Analyses],
        *,
        title: str | None = None,
        images: str | os.PathLike[str] | None = None,
        file_names: Mapping[Any, str | os.PathLike[str]] | None = None,
        results: Mapping[str, ResultsSource] | None = None,
        pictures: int = 24,
        max_mb: float = 10,
        image_ids: ImageIds = None,
    ) -> None:
        """Write one HTML page, with every model drawn on the images that got worse. Needs the `report` extra.

        `models` and `image_ids` are those that `compare_all` was given, and `results` has the same names as `models`.
        The rest is as in `Analyses.write_report`.
        """
        from gpucoco.report.contents import letter_of  # It loads matplotlib, which is optional.
        from gpucoco.report.page import Page

        names = [self.baseline, *self]
        if not isinstance(models, Mapping) or not all(isinstance(models.get(name), Analyses) for name in names):
            raise InvalidConfig(
                "write_report needs the models that compare_all was given. For label maps, call it on each comparison"
            )
        if results is not None and (not isinstance(results, Mapping) or results.keys() - set(names)):
            raise InvalidConfig(f"results must be a mapping from the models' names: {', '.join(map(repr, names))}")
        title = title or ", ".join(f"{letter_of(number)}: {name}" for number, name in enumerate(names))
        page = Page(path, title, images, pictures, max_mb, file_names)
        given = [*map((results or {}).get, names)]
        ranking = None
        if len(self) > 1:
            letters = {str(name): letter_of(number) for number, name in enumerate(names)}
            ranking = self.ranking
            ranking = ranking.append_column("letter", [[letters[name] for name in ranking["model"].to_pylist()]])
        _write_page(page, [*self.values()], [models[name] for name in names], given, image_ids, ranking)


def _write_page(
    page: Page,
    comparisons: Sequence[Comparison],
    models: Sequence[Analyses],
    results: Sequence[ResultsSource | None],
    image_ids: ImageIds,
    ranking: ArrowTable | None = None,
) -> None:
    """`models` and `results` begin with the baseline's."""
    from gpucoco.report.contents import Differences, letter_of, write_comparison

    image_ids = image_ids if isinstance(image_ids, str | None) else list(image_ids)
    lead = _lead(models, image_ids)
    thresholds = [comparisons[0].min_scores[0], *(each.min_scores[1] for each in comparisons)]
    for number, (model, threshold, given) in enumerate(zip(models, thresholds, results, strict=True)):
        with model._open_matches(image_ids) as own:
            matches = in_terms_of(own, lead)
            page.add_model(matches, given, threshold, letter_of(number))
    differences = [
        Differences(page, each.metrics, each.per_class, each.confidence, "AP", letter_of(number))
        for number, each in enumerate(comparisons, 1)
    ]
    write_comparison(page, matches, differences, [each.worse_images for each in comparisons], ranking)


def _lead(models: Sequence[Analyses], image_ids: ImageIds) -> Matches:
    runs = []
    for model in models:
        with model._open_matches(image_ids) as matches:
            runs.append(matches)
    return functools.reduce(leading, runs)


class _Model:
    """One side's summary, and what its draws need. It keeps only the classes that have objects, which both share."""

    errors: tuple[str, ...] = "fp", "fn"

    def __init__(self, source: Analyses, lead: Matches, min_score: MinScore, image_ids: ImageIds) -> None:
        with source._open_matches(image_ids) as own:
            matches = in_terms_of(own, lead)
            self.matches, spec, ranking = matches, matches.spec, Ranking(matches)
            curves = Curves(ranking, matches.chosen_weights)
            self.summary = Summary(spec, curves, matches.backend.device)
            listed = itertools.chain(*list_figures(spec.params, curves.caps, spec.strict))
            figures = {figure.name: figure for figure in listed if figure.kind in ("AP", "AR")}
            self.names = list(figures)
            self.resampler = Resampler(ranking, curves, list(figures.values()))
            present = np.flatnonzero(curves.gt_counts[:, spec.main_area])
            classes_by_id = order_of_ids(classes_of(matches).ids[present])
            present = present[classes_by_id]
            self.classes = classes_of(matches).columns(present)
            self.images_per_class = _images_per_class(matches, len(curves.category_ids))[present]
            self._kept = np.append(np.arange(len(figures)), len(figures) + present)
            class_ap = class_means(curves.ap_terms()[spec.main_area])[classes_by_id]
            observed = np.append([self.summary.metrics[name] for name in figures], class_ap)
            self.observed = np.where(observed < 0, np.nan, observed)
            self.min_score = self.shown_score = score_threshold(matches, min_score)
            if self.min_score is not None:
                self.shown_score = short_among(self.min_score, matches.backend.download(matches.detections["score"]))
            ids = matches.images.array[matches.scored_images]
            by_id = order_of_ids(ids)
            self._images = matches.scored_images[by_id]
            outcomes = image_outcomes(from_score(matches, self.min_score))
            self.outcomes = {name: column[by_id] for name, column in outcomes.items()}
            self.setup = {
                "IoU types, parity or parameters": (spec.params.iou_type, spec.parity, rules_hash(spec)),
                "images": ids[by_id].tolist(),
                "ground truth": (
                    dataset_hash(spec) or dataset_hash(lead.spec),  # Of one that came in batches, the counts must do.
                    self.classes["category_id"].tolist(),
                    curves.gt_counts[present].tolist(),
                    self.outcomes["n_gt"].tolist(),
                ),
            }

    def score(self, drawn: NDArray[np.uint32]) -> NDArray[np.float64]:
        """[draws, figures + classes], from how often each chosen image was drawn [draws, images]."""
        with self.matches.backend.active():
            return self.resampler.score(drawn, self._images)[:, self._kept]


def _models(a: object, b: object, min_score: MinScore, image_ids: ImageIds) -> list[_Model | MapModel]:
    if isinstance(a, Analyses) and isinstance(b, Analyses):
        lead = _lead((a, b), image_ids)
        return [_Model(each, lead, min_score, image_ids) for each in (a, b)]
    from gpucoco.label_maps.analyses import MapAnalyses  # The commands on detections do not load these.
    from gpucoco.label_maps.resampling import MapModel

    if not (isinstance(a, MapAnalyses) and isinstance(b, MapAnalyses)):
        unfit = [each for each in (a, b) if not isinstance(each, Analyses | MapAnalyses)] or [a, b]
        raise InvalidConfig(
            "compare takes two StreamingEvaluators, or cells from snapshot_with_cells, or two evaluators or "
            f"summaries of label maps, not {' and '.join(type(each).__name__ for each in unfit)}"
        )
    if min_score not in ("best", None):
        raise InvalidConfig("label maps have no scores, so their comparison takes no min_score")
    return [MapModel(each._chosen(image_ids)) for each in (a, b)]


def _images_per_class(matches: Matches, classes: int) -> NDArray[np.int64]:
    """[K]: on how many of the chosen images each class has a GT that counts."""
    store = ByCell(matches)
    counted = store.gt_counted()
    category, image = store.gt_classes()[counted], store.gt_column("image")[counted]
    begins_cell = np.diff(category, prepend=-1) | np.diff(image, prepend=-1)  # A cell's GTs are neighbours.
    return np.bincount(category[begins_cell != 0], minlength=classes)


@stage("compare")
def compare(
    a: Analyses | MapAnalyses,
    b: Analyses | MapAnalyses,
    n_bootstrap: int = 1000,
    seed: int = 0,
    *,
    confidence: float = 0.95,
    min_score: MinScore = "best",
    image_ids: ImageIds = None,
) -> Comparison:
    """Compare two models on the same ground truth and parameters, and return a `Comparison`.

    Each draw takes as many images as there are, with replacement, and scores both models on them.

    Args:
        a: The baseline, as a `StreamingEvaluator` or as `Cells`; or an evaluator or a summary of label maps.
        b: The other model. Differences are b - a.
        n_bootstrap: How many draws to make.
        seed: The same seed gives the same result on every device.
        confidence: The share of the draws that each interval covers.
        min_score: The score from which `worse_images` counts errors. "best" is each model's own best threshold.
        image_ids: Compare on these images only, as in `StreamingEvaluator.snapshot`.
    """
    bootstrap = Bootstrap(n_bootstrap, seed, confidence)
    image_ids = image_ids if isinstance(image_ids, str | None) else list(image_ids)
    first, second = models = _models(a, b, min_score, image_ids)
    for what, value in first.setup.items():
        if second.setup[what] != value:
            raise InvalidConfig(f"the two evaluations have different {what}; a paired comparison needs the same")

    step = min(model.resampler.draws_at_once for model in models)
    draws = np.empty((bootstrap.count, len(first.observed), 2))
    for part_number, drawn in enumerate(bootstrap.draws(len(first.outcomes["image_id"]), step)):
        for side, model in enumerate(models):
            draws[part_number * step :][:step, :, side] = model.score(drawn)

    columns, names = _differences(first.observed, second.observed, draws, bootstrap), first.names
    figures, classes = slice(len(names)), slice(len(names), None)
    p_fall = _chance_of_fall(columns["difference"][classes], draws[:, classes], first.images_per_class)

    def part(rows: slice) -> dict[str, NDArray[np.float64]]:
        return {name: column[rows] for name, column in columns.items()}

    return Comparison(
        metrics=make_table({"metric": np.array(names, object)} | part(figures), nan_is_null=True),
        per_class=make_table(first.classes | part(classes) | {"p_fall": p_fall}, nan_is_null=True),
        a=first.summary,
        b=second.summary,
        draws={name: draws[:, place].copy() for place, name in enumerate(names)},
        confidence=confidence,
        worse_images=_worse_images(first.outcomes, second.outcomes, first.errors),
        min_scores=(first.min_score, second.min_score),
        _shown_scores=(first.shown_score, second.shown_score),
    )


def compare_all(models: Mapping[str, Analyses | MapAnalyses], **options: Any) -> Comparisons:
    """Compare each of the `models` after the first with the first, on the same draws. `options` are `compare`'s."""
    if not isinstance(models, Mapping) or len(models) < 2:
        raise InvalidConfig("compare_all takes {name: evaluator} with at least two models, the baseline first")
    if not isinstance(options.get("image_ids"), str | None):
        options["image_ids"] = list(options["image_ids"])
    comparisons = Comparisons()
    (comparisons.baseline, baseline), *others = models.items()
    comparisons.update((name, compare(baseline, model, **options)) for name, model in others)
    return comparisons


def _worse_images(a: dict[str, NDArray[Any]], b: dict[str, NDArray[Any]], errors: tuple[str, ...]) -> ArrowTable:
    columns = {name: column for name, column in a.items() if name in ("image_id", "file_name", "n_gt", "pixels")}
    columns |= {f"{name}_{side}": own[name] for side, own in (("a", a), ("b", b)) for name in errors}
    columns["more_errors"] = np.sum([b[name] - a[name] for name in errors], axis=0)
    return greatest_rows(columns, columns["more_errors"])


def _chance_of_fall(
    difference: NDArray[np.float64], draws: NDArray[np.float64], images: NDArray[np.int64]
) -> NDArray[np.float64]:
    """[K]: the one-sided p-value of each class's difference, from its draws [B, K, 2] and its number of images.

    The draws give only the variance, since 1,000 of them cannot resolve the tail that 1,000 classes call for. They
    understate it for a rare class: one object that b misses is missed in every draw. So the variance is taken about 0,
    as in a score test, which adds difference^2 / images; the last term allows likewise for few draws. No p-value is
    below that of the sign test when b loses on every image.
    """
    gains = np.ma.masked_invalid(draws[..., 1] - draws[..., 0])
    variance = gains.var(axis=0).filled(0) + difference**2 * (1 / images + 1 / np.maximum(gains.count(axis=0), 1))
    z = np.nan_to_num(ratio(difference, np.sqrt(variance)))
    tails = [math.erfc(-value / math.sqrt(2)) / 2 for value in z.tolist()]
    return np.asarray(np.maximum(tails, 0.5**images))


def _differences(
    a: NDArray[np.float64], b: NDArray[np.float64], draws: NDArray[np.float64], bootstrap: Bootstrap
) -> dict[str, NDArray[np.float64]]:
    gains = draws[..., 1] - draws[..., 0]
    counted = np.count_nonzero(~np.isnan(gains), axis=0)
    interval = bootstrap.interval(gains)
    better = ratio((gains > 0).sum(axis=0) + (gains == 0).sum(axis=0) / 2, counted)
    return {"a": a, "b": b, "difference": b - a, "ci_lo": interval[0], "ci_hi": interval[1], "b_better": better}
