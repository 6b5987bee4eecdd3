"""Names the likely cause when the input is valid but is probably not what was meant."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.backend.source import enum
from gpucoco.backend.status import Note
from gpucoco.config import Config, derived
from gpucoco.data.batches import BOX_FORMATS
from gpucoco.data.dataset import ALL_AREAS_ZERO, Dataset
from gpucoco.errors import warn
from gpucoco.geometry.base import DeviceBatch, GroundTruth
from gpucoco.stages.ground_truth import evaluated_cells
from gpucoco.stages.match import MatchedBatch

Findings = Iterator[tuple[str, str]]  # Each is the kind of mistake, which is reported once, and its message.

_READINGS = enum("Reading")
_CLUES = enum("Clue")
_SAMPLE_ROWS = 4096
_LOWEST_DEFAULT_CAP = 20  # Whoever sets a lower cap means to cut detections off.


class WarnOnce:
    """Gives each kind of warning once. One that is raised as an error does not count as given."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def __call__(self, findings: Iterable[tuple[str, str]]) -> None:
        """Each finding is a kind and its message."""
        for kind, message in findings:
            if kind not in self.given:
                warn(message)
                self.given.add(kind)

    def start_epoch(self) -> None:
        """Lets the warnings that describe one epoch's data, and no lasting mistake, be given again."""
        self.given -= {"budget", "non-finite"}


class Evidence:
    """Counters that matching adds to on the device, with no wait. They are read only when results are asked for."""

    def __init__(self, backend: Backend, config: Config) -> None:
        self._backend = backend
        self._config = config
        self._counts: Array | None = None
        self._rows_left = _SAMPLE_ROWS
        self.box_formats: tuple[str | None, str | None] = None, None  # These are the last batch's, on both sides.

    def _format_codes(self) -> list[int]:
        return [BOX_FORMATS[name or "xywh"] for name in self.box_formats]

    def inspect(self, detections: DeviceBatch, matched: MatchedBatch, ground_truth: GroundTruth) -> None:
        backend = self._backend
        cap = self._config.cell_cap
        rows = detections.kept
        ranked = matched.tables["detections"]
        if self._counts is None:
            self._counts = backend.zeros(_CLUES["CLUES"], np.uint32)
        shared = {
            "rank": ranked["rank"],
            "ground_truth": ground_truth.struct,
            "use_cats": self._config.params.use_cats,
            "counts": self._counts,
        }
        if sample := min(self._rows_left, rows):
            given = {name: detections.columns[name] for name in ("image", "category", "box")}
            formats = dict(zip(("detection_format", "ground_truth_format"), self._format_codes(), strict=True))
            backend.launch("try_other_readings", sample, order=matched.order, **given, **formats, **shared, cost=0)
            self._rows_left -= sample
        if _LOWEST_DEFAULT_CAP <= cap < min(rows, ground_truth.struct.count):
            cells = {"image": ranked["image"], "category": ranked["category"]}
            backend.launch("count_cut_cells", -(-rows // cap), **cells, rows=rows, cap=cap, **shared)

    def saved(self) -> dict[str, Any]:
        """Plain data for `restore`. It waits for the device."""
        counts = [] if self._counts is None else self._backend.download(self._counts).tolist()
        return {"counts": counts, "rows_left": self._rows_left, "box_formats": self.box_formats}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Adds what `saved` gave, on any device."""
        if saved["counts"]:
            own = 0 if self._counts is None else self._backend.download(self._counts)
            self._counts = self._backend.upload(np.array(saved["counts"], np.uint32) + own)
        self._rows_left = min(self._rows_left, saved["rows_left"])
        if self.box_formats == (None, None):
            self.box_formats = tuple(saved["box_formats"])

    def findings(self) -> Findings:
        """The download is queued now, and waited for when the findings are first read, unless other work has waited."""
        return iter(()) if self._counts is None else self._read(self._backend.download_later(self._counts))

    def _read(self, downloaded: Callable[[], NDArray[np.uint32]]) -> Findings:
        counts = downloaded().tolist()
        if counts[_CLUES["CUT_CELLS"]]:
            yield (
                "cap",
                f"some images have more than {self._config.cell_cap} annotations of one category, but only that many "
                "detections are scored for each, so recall is cut short. Raise max_dets",
            )
        as_given = counts[2 * _READINGS["AS_GIVEN"] + 1]
        sampled = counts[_CLUES["SAMPLED"]]
        for clue, side in (("DETECTION", "detections"), ("GROUND_TRUTH", "annotations")):
            if counts[_CLUES[f"ONLY_{clue}_WITHIN_ONE"]] >= max(3, 0.9 * sampled) and not as_given:
                yield (
                    "scale",
                    f"the {side} lie between 0 and 1, and the other side does not, so nothing matches. If they are "
                    "normalised, multiply them by each image's width and height",
                )
                return
        # A young model matches nothing either, so another reading must really match before it is blamed.
        matched = {
            message: counts[2 * reading + 1]
            for reading, message in self._other_readings()
            if counts[2 * reading + 1] >= max(5, 0.1 * counts[2 * reading], 4 * as_given)
        }
        for message, count in matched.items():
            if count >= 0.8 * max(matched.values()):  # Moving either side's boxes may fit. The detections come first.
                yield "reading", message
                return

    def _other_readings(self) -> Iterator[tuple[int, str]]:
        for name, direction in (("LABELS_PLUS_ONE", "next"), ("LABELS_MINUS_ONE", "previous")):
            yield (
                _READINGS[name],
                f"the detections match the {direction} category far better than their own, so their labels are "
                "probably off by one. Shift them, or pass a label_map",
            )
        if not self._config.geometry.is_box_iou:
            return
        names = list(BOX_FORMATS)
        sides = ("DETECTION_FORMATS", "detections'"), ("GROUND_TRUTH_FORMATS", "ground truth's")
        for (reading, side), declared in zip(sides, self._format_codes(), strict=True):
            for other in range(2):
                yield (
                    _READINGS[reading] + other,
                    f"the {side} boxes were read as {names[declared]}, but match far better as "
                    f"{names[(declared + 1 + other) % 3]}. Check their box_format",
                )


def estimated_areas(config: Config, subject: str) -> tuple[str, str]:
    return (
        "estimated areas",
        f"{subject} object(s) have no area, which scales keypoint distances. {config.geometry.area_share} of the box "
        "is used, as in xtcocotools. Give areas to choose another scale",
    )


def warn_of_corrections(config: Config) -> None:
    """Says where the default parity departs from a figure that pycocotools would give. A dataset says so once."""
    if config.strict:
        return
    WarnOnce()(config.geometry.corrections(config))
    if (dataset := config.dataset) is not None:
        if config.estimates_areas:
            derived(dataset, "area warning", None, lambda: _warn_of_areas(config, dataset))
        derived(dataset, "id warning", None, lambda: _warn_of_ids(dataset))


def _warn_of_areas(config: Config, dataset: Dataset) -> None:
    if count := np.count_nonzero(np.isnan(dataset.areas) & (evaluated_cells(config, dataset)[:, 0] >= 0)):
        warn(estimated_areas(config, f"{dataset.source}: {count}")[1])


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
        f'{dataset.source}: {defect}; gpucoco treats ids as labels, so its figures differ. parity="strict" copies that'
    )


def ground_truth_findings(config: Config, notes: int, count: int, box_format: str | None) -> Findings:
    """`notes` and `count` describe the ground truth that came with the batches."""
    if config.dataset is None:
        all_crowds = count > 1 and not notes & Note.NOT_CROWD
    else:
        all_crowds = (
            len(config.dataset.iscrowd) > 1 and config.protocol.has_crowds and bool(config.dataset.iscrowd.all())
        )
    if all_crowds:
        yield "crowds", "every annotation has iscrowd set, so all are ignored. It must be 0 for ordinary ones"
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
            "xyxy. Check their box_format",
        )


def coverage_findings(config: Config, given: NDArray[np.int32]) -> Findings:
    """`given` has the positions of the images that were given. An image with no ground truth is not missed."""
    assert config.dataset is not None
    assert config.images is not None
    annotated = np.zeros(len(config.dataset.images) + 1, np.bool_)
    annotated[config.dataset.image] = True
    annotated = annotated[config.dataset.images.find(config.images.array)]
    total = np.count_nonzero(annotated)
    missing = total - np.count_nonzero(annotated[given])
    if len(given) and missing >= max(10, 0.2 * total):
        yield (
            "coverage",
            f"{missing:,} of the {total:,} images with ground truth were never given, and count as misses. If the "
            'results cover only a part of the dataset, select it with image_ids="submitted"',
        )
