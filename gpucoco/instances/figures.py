"""Which figures a summary has, and where their values lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.ids import Id
from gpucoco.errors import InvalidConfig
from gpucoco.params import COCO_AREAS, Params
from gpucoco.protocols import PROTOCOLS, Figure
from gpucoco.spec import Spec


def _stats(params: Params, caps: tuple[int, ...], strict: bool) -> list[Figure]:
    protocol = PROTOCOLS[params.protocol or "coco"]
    cap = caps[-1]
    if protocol.figures == "by threshold":
        by_iou = [Figure(f"AP{100 * iou:g}", "AP", cap, iou=iou) for iou in params.iou_thresholds]
        return [Figure("AP", "AP", cap), *by_iou] if len(by_iou) > 1 else by_iou
    if protocol.figures == "best f1":
        by_iou = [Figure("AP50", "AP", cap, iou=0.5), Figure("AP75", "AP", cap, iou=0.75)]
        return [
            Figure("AP", "AP", cap),
            *by_iou,
            *(Figure(name, name, cap, iou=0.5) for name in ("precision", "recall")),
        ]
    precision, recall = params.geometry.coco_figures(caps, strict)
    cap = precision[-1].cap
    precision += [Figure(f"AP{frequency}", "AP", cap, frequency=frequency) for frequency in protocol.frequencies]
    if by_level := [Figure(f"AP_{level}", "AP", cap, images=level) for level in protocol.crowd_levels]:
        return [figure for figure in precision + recall if figure.area == "all"] + by_level
    return precision + recall


def list_figures(params: Params, caps: tuple[int, ...], strict: bool) -> tuple[list[Figure], list[Figure]]:
    """The figures of `stats`, in the reference's order, and the further ones that `metrics` adds.

    Two figures have the same name only if they are the same figure, as when a cap is repeated.
    """
    stats = _stats(params, caps, strict)
    main_cap = stats[:2][-1].cap
    further = params.geometry.further_caps(caps, main_cap)
    if PROTOCOLS[params.protocol or "coco"].figures != "coco":
        further = tuple(cap for cap in caps if cap != main_cap)
    taken = {figure.name for figure in stats if figure.iou}  # For keypoints, AR50 is the recall at OKS 0.5.
    by_cap = [Figure(f"AP_at_{cap}", "AP", cap) for cap in further]
    by_cap += [Figure(f"AR_at_{cap}" if f"AR{cap}" in taken else f"AR{cap}", "AR", cap) for cap in further]
    suffixes = _area_suffixes([area for area in params.areas if area not in COCO_AREAS], further)
    by_area = [Figure(f"{kind}_{suffixes[area]}", kind, main_cap, area) for kind in ("AP", "AR") for area in suffixes]
    return stats, [*by_area, *by_cap]


def figure_names(params: Params, protocol: str, parity: str) -> list[str]:
    """The keys that `Summary.metrics` will have under a protocol. There are none if it refuses the parameters."""
    try:
        params = params._resolved(protocol)
    except InvalidConfig:
        return []
    return [figure.name for listed in list_figures(params, params.caps, parity == "strict") for figure in listed]


def _area_suffixes(labels: list[str], further_caps: tuple[int, ...]) -> dict[str, str]:
    """Each label's part of its figures' names. That is the label, unless it reads like a further cap's "at_300"."""
    suffixes = {label: label for label in labels}
    for label in suffixes.keys() & {f"at_{cap}" for cap in further_caps}:
        while suffixes[label] in labels:
            suffixes[label] += "_area"
    return suffixes


class Place(NamedTuple):
    """Where a figure's values lie, as indices along the axes of the results."""

    cap: int
    area: int
    thresholds: slice | list[int]
    categories: NDArray[np.bool_] | None  # None stands for all.


def place_of(figure: Figure, spec: Spec, caps: tuple[int, ...], category_ids: Sequence[Id]) -> Place | None:
    """None if the grid lacks the figure, or if it is no mean of precision or recall."""
    params = spec.params
    if figure.kind not in ("AP", "AR") or figure.images not in (None, *spec.image_subsets):
        return None
    if figure.cap not in caps or figure.area not in params.areas:
        return None
    thresholds: slice | list[int] = slice(None)
    if figure.iou is not None:
        equal = [place for place, iou in enumerate(params.iou_thresholds) if iou == figure.iou]
        thresholds = slice(equal[0], equal[0] + 1) if len(equal) == 1 else equal  # A slice takes no copy.
    categories = None
    if figure.frequency and (dataset := spec.dataset):
        listed = dict(zip(dataset.category_ids, dataset.frequencies, strict=True))
        categories = np.array([listed.get(id) == figure.frequency for id in category_ids], np.bool_)
    return Place(caps.index(figure.cap), [*params.areas].index(figure.area), thresholds, categories)
