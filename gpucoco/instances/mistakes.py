"""Names the likely cause when the input is valid but is probably not what was meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.backend import MOST_ROWS, Array, Backend, Packed
from gpucoco.backend.source import enum
from gpucoco.backend.status import Note
from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.dataset import ALL_AREAS_ZERO, Dataset
from gpucoco.data.reader import DeviceBatch
from gpucoco.errors import WarnOnce, box_format_option, option, warn, worded
from gpucoco.geometry.base import Geometry, GroundTruth
from gpucoco.instances.figures import list_figures
from gpucoco.instances.ground_truth import dataset_facts, evaluated_cells
from gpucoco.instances.match import MatchedBatch
from gpucoco.spec import Spec

Findings = Iterator[tuple[str, str]]  # Each is the kind of mistake, which is reported once, and its message.

# The names of the kernels' counters, in their order. The last member of each enum is its size.
_COUNTERS = [
    *[*enum("Clue")][:-1],
    *(f"{reading} {trial}" for reading in [*enum("Reading")][:-1] for trial in [*enum("Trial")][:-1]),
]
_SAMPLE_ROWS = 4096
_FEWEST_MATCHES = 5  # A young model matches nothing either, so another reading must really match before it is blamed.
_LOWEST_DEFAULT_CAP = 20  # Whoever sets a lower cap means to cut detections off.
_MANY_POSES = 20  # Fewer may be one batch of people who are too small to be labelled.
_ALL_IGNORED = {
    "IS_CROWD": "every annotation has iscrowd set, so all are ignored. It must be 0 for ordinary ones",
    "HAS_IGNORE": "every annotation is marked difficult or ignore, so all are ignored. It must be 0 for ordinary ones",
    "HAS_NO_KEYPOINTS": "every annotation has num_keypoints 0, so all are ignored. It must count the labelled points",
}


class Evidence:
    """Counters that matching adds to on the device, with no wait. They are read only when results are asked for."""

    def __init__(self, backend: Backend, spec: Spec) -> None:
        self._backend = backend
        self._spec = spec
        self._counts: Array | None = None
        self._restored: Counter[str] = Counter()
        self._rows_left = _SAMPLE_ROWS
        self.box_formats: tuple[str | None, str | None] = None, None  # The last batch's, on both sides.

    def inspect(
        self, geometry: Geometry, detections: DeviceBatch, matched: MatchedBatch, ground_truth: GroundTruth
    ) -> None:
        backend = self._backend
        spec = self._spec
        rows = detections.kept
        ranked = matched.tables["detections"]
        if self._counts is None:
            self._counts = backend.zeros(len(_COUNTERS), np.uint64)
        shared = {"ground_truth": ground_truth.struct, "use_cats": spec.params.use_cats, "counts": self._counts}
        if sampled := min(self._rows_left, rows):
            sample = backend.pack(
                "Sample",
                rows=rows,
                order=matched.order,
                **{name: ranked[name] for name in ("image", "rank", "score")},
                **{name: detections.columns[name] for name in ("category", "box")},
            )
            self._try_readings(sampled, sample=sample, **shared, cost=0)
            geometry.try_column_orders(sampled, sample=sample, **shared, cost=0)
            self._rows_left -= sampled
        if self._cap < min(rows, ground_truth.struct.count):
            cells = {name: ranked[name] for name in ("image", "category", "rank")}
            backend.launch("measure_cut_cells", -(-rows // self._cap), **cells, rows=rows, cap=self._cap, **shared)
        if spec.protocol.reads_detected_visibility:
            labelled = detections.columns["labelled"]
            poses = {"order": matched.order, "labelled": labelled, "joints": labelled.shape[1]}
            backend.launch("count_invisible_poses", rows, **poses, counts=self._counts)

    @cached_property
    def _cap(self) -> int:
        """The lowest cap at which an AP is reported, which need not be the largest one evaluated."""
        spec = self._spec
        figures = list_figures(spec.params, spec.caps, spec.strict)[0]
        caps = {figure.cap for figure in figures if figure.kind == "AP" and figure.cap in spec.caps}
        meant_to_hold_all = [cap for cap in (*caps, spec.cell_cap) if cap >= _LOWEST_DEFAULT_CAP]
        return min(meant_to_hold_all, default=MOST_ROWS) if spec.protocol.cap_scope == "cell" else MOST_ROWS

    def _try_readings(self, rows: int, **shared: Any) -> None:
        backend = self._backend
        spec = self._spec
        numbering = spec.shared(backend, "numbering", lambda: _numbering(backend, spec), spec.label_map is None)
        codes = [BOX_FORMATS[name or "xywh"] for name in self.box_formats]
        formats = {"detection_format": codes[0], "ground_truth_format": codes[1]}
        backend.launch("try_other_readings", rows, numbering=numbering, **formats, **shared)

    def saved(self) -> dict[str, Any]:
        """Plain data for `restore`. It waits for the device."""
        return {"counts": dict(self._totals()()), "rows_left": self._rows_left, "box_formats": self.box_formats}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Adds what `saved` gave, on any device."""
        self._restored = _joined(self._restored, saved["counts"])
        self._rows_left = min(self._rows_left, saved["rows_left"])
        if self.box_formats == (None, None):
            self.box_formats = tuple(saved["box_formats"])

    def _totals(self) -> Callable[[], Counter[str]]:
        if self._counts is None:
            return self._restored.copy
        downloaded = self._backend.download_later(self._counts)
        return lambda: _joined(self._restored, dict(zip(_COUNTERS, downloaded().tolist(), strict=True)))

    def findings(self) -> Findings:
        """The download is queued now, and waited for when the findings are first read, unless other work has waited."""
        return self._read(self._totals())

    def _read(self, totals: Callable[[], Counter[str]]) -> Findings:
        spec = self._spec
        counts = totals()
        if counts["LARGEST_CUT_CELL"]:
            yield "cap", _cap_message(spec, self._cap, counts["LARGEST_CUT_CELL"])
        if counts["INVISIBLE_POSES"]:
            from gpucoco.geometry.keypoints import invisible_pose_findings

            yield from invisible_pose_findings(counts["INVISIBLE_POSES"], counts["POSES"])
        formats = [name or "xywh" for name in self.box_formats]
        if message := _scale_message(counts):
            yield "scale", message
        elif message := _label_message(spec, counts) or _box_message(spec, counts, *formats):
            yield "reading", message


def _joined(counts: Mapping[str, int], more: Mapping[str, int]) -> Counter[str]:
    joined = Counter(counts)
    for name, count in more.items():
        if count:
            joined[name] = max(joined[name], count) if name == "LARGEST_CUT_CELL" else joined[name] + count
    return joined


def _labels_are_ids(spec: Spec) -> bool:
    """Whether the caller's labels are the integer ids of listed categories, with no map between them."""
    return spec.label_map is None and spec.categories is not None and spec.categories.array.dtype == np.int64


def _numbering(backend: Backend, spec: Spec) -> Packed:
    if not _labels_are_ids(spec) or not spec.categories:
        return backend.pack("Numbering", count=0)
    ids = spec.categories.array
    positions = (spec.dataset.categories if spec.dataset else spec.categories).find(ids)
    return backend.pack("Numbering", count=len(ids), ids_and_positions=backend.upload(np.stack([ids, positions], 1)))


def _cap_message(spec: Spec, cap: int, most_detections: int) -> str:
    """Further caps beside the default one would leave AP at that one, so the advice is a whole list."""
    caps = [*(spec.protocol.caps or spec.geometry.default_caps)[:-1], most_detections]
    return (
        f"some images have more than {cap} annotations of one category, but AP counts only that many detections for "
        f"each, so recall is cut short. Raise {option('max_dets')}, with no {cap} left in the list: "
        f"{option('max_dets', caps)}" + f" with {option('parity', 'corrected')}" * spec.strict
    )


def _scale_message(counts: Counter[str]) -> str | None:
    for clue, side in (("DETECTION", "detections"), ("GROUND_TRUTH", "annotations")):
        if counts[f"ONLY_{clue}_WITHIN_ONE"] >= max(3, 0.9 * counts["SAMPLED"]) and not counts["AS_GIVEN FOUND"]:
            return (
                f"the {side} lie between 0 and 1, and the other side does not, so nothing matches. If they are "
                "normalised, multiply them by each image's width and height"
            )
    return None


def _best_reading(counts: Counter[str], readings: Iterable[str], least: Callable[[str], float]) -> str | None:
    """Of those that match far better than the input as given, and at `least` so often, the first that gains most."""
    gains = {
        reading: counts[f"{reading} FOUND"] - counts[f"{reading} LOST"]
        for reading in readings
        if counts[f"{reading} FOUND"] >= max(_FEWEST_MATCHES, 4 * counts[f"{reading} LOST"], least(reading))
    }
    return max(gains, key=gains.__getitem__, default=None)


def _label_message(spec: Spec, counts: Counter[str]) -> str | None:
    """A reading must give most of the well-placed detections their category, which random labels do not."""
    shifts = {"IDS_PLUS_ONE": ("next", "Add 1 to"), "IDS_MINUS_ONE": ("previous", "Subtract 1 from")}
    first_labels = {"POSITIONS_FROM_ZERO": 0, "POSITIONS_FROM_ONE": 1}
    ids = spec.dataset.category_ids if spec.dataset else spec.categories.values if spec.categories else ()
    numbers = sorted(id for id in ids if isinstance(id, int))
    # A shift mends positions only up to the first gap in the ids, beyond which the sample may not reach.
    has_gaps = bool(numbers) and numbers[-1] - numbers[0] >= len(numbers)
    readings = [*first_labels, *shifts] if has_gaps else [*shifts, *first_labels]
    best = _best_reading(counts, readings, lambda each: max(counts[f"{each} TRIED"] / 2, counts["SAMPLED"] / 20))
    if best in first_labels:
        first = first_labels[best]
        return (
            f"the detections match far better if their labels are positions in the list of categories, counted from "
            f"{first}, and not ids. Pass {worded('a label_map', '--label-map')} from each position to its id: {first} "
            f"to {ids[0]}, and so on up to {first + len(ids) - 1} to {ids[-1]}"
        )
    if best is None:
        return None
    direction, shift = shifts[best]
    is_shift_of_ids = spec.label_map is None and (spec.categories is None or _labels_are_ids(spec))
    remedy = (
        f"{shift} each, or pass {worded('a label_map', '--label-map')} that does"
        if is_shift_of_ids
        else "Check what each label is mapped to"
    )
    return (
        f"the detections match the {direction} category far better than their own, so their labels are probably off "
        f"by one. {remedy}"
    )


def _box_message(spec: Spec, counts: Counter[str], detected: str, true: str) -> str | None:
    """`detected` and `true` are the two sides' declared formats."""
    names = spec.geometry.box_formats
    sides = ("DETECTION", "detections'", detected), ("GROUND_TRUTH", "ground truth's", true)
    readings = {
        f"{prefix}_FORMAT_{step}": (side, declared, names[(names.index(declared) + step) % 3])
        for prefix, side, declared in sides
        for step in range(1, len(names))
    }
    best = _best_reading(counts, readings, lambda each: counts[f"{each} TRIED"] / 10)
    rivals = max(4 * counts["AS_GIVEN FOUND"], counts[f"{best} FOUND"])
    if counts["CONFIDENCE_SECOND"] >= max(_FEWEST_MATCHES, rivals, counts["SAMPLED"] / 10):
        return (
            "the detections match far better if the second number of each line is the confidence, and the box follows "
            "it. Move the confidence to the end: class, x, y, width, height, confidence"
        )
    if best is None:
        return None
    fitting = [readings[best]]
    if readings[best][2] in (detected, true):
        # Both sides' numbers are in one format, and they match in either one, often better in the wrong one.
        fitting = [reading for reading in readings.values() if reading[2] in (detected, true)]
        if counts["NOT_CORNERS"] > counts["SAMPLED"] / 10:
            fitting = [reading for reading in fitting if reading[2] != "xyxy"]
    told = [
        f"the {side} boxes were read as {declared}, but match far better as {real}" for side, declared, real in fitting
    ]
    if len(told) == 1:
        return f"{told[0]}. Check their {box_format_option()}"
    return f"either {told[0]}, or {told[1]}. The matches cannot tell which, so check the {box_format_option()} of both"


def warn_of_corrections(spec: Spec) -> None:
    """Says where the default parity departs from a figure that pycocotools would give. A dataset says so once."""
    if spec.strict:
        return
    WarnOnce()(spec.geometry.corrections(spec.for_geometry))
    if (dataset := spec.dataset) is not None:
        dataset._derived(
            ("area warning", spec.geometry, spec.protocol.reads_pose_areas),
            None,
            lambda: _warn_of_areas(spec, dataset),
        )
        dataset._derived("id warning", None, lambda: _warn_of_ids(dataset))


def _warn_of_areas(spec: Spec, dataset: Dataset) -> None:
    def subject() -> str | None:
        count = np.count_nonzero(np.isnan(dataset.areas) & (evaluated_cells(spec, dataset)[:, 0] >= 0))
        return f"{dataset.source}: {count}" if count else None

    WarnOnce()(spec.geometry.missing_area_findings(spec.for_geometry, subject))


def _warn_of_ids(dataset: Dataset) -> None:
    distinct = set(dataset.annotation_ids.tolist())
    if None in distinct:  # pycocotools gives no figure at all.
        return
    if len(distinct) < len(dataset.annotation_ids):
        defect = "annotation ids repeat. pycocotools would replace each by the last annotation with that id"
    elif 0 in distinct:
        defect = "an annotation has id 0. pycocotools would count a match with it as a false positive"
    else:
        return
    warn(
        f"{dataset.source}: {defect}; gpucoco treats ids as labels, so its figures differ. "
        f"{option('parity', 'strict')} copies that"
    )


def _ignoring_findings(spec: Spec, dataset: Dataset) -> Findings:
    """For ground truth that is all ignored, or that asks in vain to be."""
    could_be_all = len(dataset.image) > 1 and (dataset.iscrowd[0] or not dataset.num_keypoints[0])
    if not could_be_all and not dataset.ignore.any():
        return
    facts = dataset_facts(spec, dataset)
    ignored, ignored_if_honoured = (
        spec.protocol.gt_flags(honours)[facts] & enum("Treatment")["IGNORED"] > 0
        for honours in (spec.honors_ignore, True)
    )
    if len(facts) > 1 and ignored.all():
        having = {fact: np.count_nonzero(facts & enum("Fact")[fact]) for fact in _ALL_IGNORED}
        cause = max(having, key=having.__getitem__)
        if cause != "HAS_NO_KEYPOINTS" or len(facts) >= _MANY_POSES:
            yield "crowds", _ALL_IGNORED[cause]
    elif dataset.honors_ignore:  # Its difficult objects count only because the caller said so.
        return
    elif count := np.count_nonzero(ignored_if_honoured & ~ignored & (evaluated_cells(spec, dataset)[:, 0] >= 0)):
        yield (
            "ignore",
            f"{dataset.source}: {count:,} annotation(s) have ignore set. As in pycocotools that field is not read, so "
            "they count as objects to be found. To ignore them, evaluate with "
            f"{worded('gpucoco.Params(honor_ignore=True)', '--honor-ignore')}",
        )


def ground_truth_findings(spec: Spec, notes: int, count: int, box_format: str | None) -> Findings:
    """`notes` and `count` describe the ground truth that came with the batches."""
    if spec.dataset is not None:
        yield from _ignoring_findings(spec, spec.dataset)
    elif count > 1 and not notes & Note.NOT_CROWD:
        yield "crowds", _ALL_IGNORED["IS_CROWD"]
    elif count > 1 and not notes & Note.NOT_FLAGGED:
        yield "crowds", _ALL_IGNORED["HAS_IGNORE"]
    if count > 1 and notes & (Note.ZERO_AREA | Note.OTHER_AREA | Note.MISSING_AREA) == Note.ZERO_AREA:
        yield "areas", f"targets: {ALL_AREAS_ZERO}"
    if notes & Note.PLACEHOLDER_AREA and notes & (Note.ZERO_AREA | Note.OTHER_AREA):
        yield "areas", "targets: some areas are -1, and were taken from the geometry. pycocotools would ignore those"
    # If both sides have the same wrong format they still match, but the second corner is then always beyond the first.
    corners = notes & (Note.NO_CORNERS | Note.NEAR_ORIGIN | Note.FAR_FROM_ORIGIN)
    if count >= 100 and box_format == "xywh" and corners == Note.NEAR_ORIGIN | Note.FAR_FROM_ORIGIN:
        yield (
            "reading",
            "the targets' boxes were read as xywh, but in every one the last two numbers exceed the first two, as in "
            "xyxy. Check their box_format, and the detections' too",
        )


def coverage_findings(spec: Spec, given: NDArray[np.int32]) -> Findings:
    """`given` has the positions of the images that were given. An image with no ground truth is not missed."""
    assert spec.dataset is not None
    assert spec.images is not None
    annotated = np.zeros(len(spec.dataset.images) + 1, np.bool_)
    annotated[spec.dataset.image] = True
    annotated = annotated[spec.dataset.images.find(spec.images.array)]
    total = np.count_nonzero(annotated)
    missing = total - np.count_nonzero(annotated[given])
    if len(given) and missing >= max(10, 0.2 * total):
        yield (
            "coverage",
            f"{missing:,} of the {total:,} images with ground truth were never given, and count as misses. That is "
            "right if the model found nothing in them. If it was run on only a part of the dataset, select it with "
            f"{option('image_ids')}, and list also the images in which it found nothing",
        )
