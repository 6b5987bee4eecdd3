"""Finds out which parameter a partial was made with, although it holds only a hash of them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucoco.errors import InvalidAnnotation, InvalidConfig, option
from gpucoco.instances.hashes import params_hash
from gpucoco.params import Params
from gpucoco.protocols import PROTOCOLS
from gpucoco.spec import Spec

# The header states three parameters, so those are known to agree. Two more count only for a geometry that owns them.
_NOT_HASHED = "iou_type", "retain_iou", "error_analysis", "sigmas", "dilation_ratio"
_HASHED = [field.name for field in dataclasses.fields(Params) if field.name not in _NOT_HASHED]
_USUAL_CAPS = 1, 5, 10, 20, 30, 50, 100, 150, 200, 250, 300, 400, 500, 900, 1000, 1500, 2000, 3000, 5000, 10_000


def _even_steps(first: float, last: float, count: int) -> list[Any]:
    """The same steps as NumPy computes them, as people type them, and as float32 holds them."""
    steps = np.linspace(first, last, count)
    return [steps, steps.round(2), steps.astype(np.float32)]


def _usual_values(params: Params) -> dict[str, list[Any]]:
    single_thresholds = [[step / 20] for step in range(1, 20)]
    return {
        "iou_thresholds": [*single_thresholds, [0.5, 0.75], *_even_steps(0.5, 0.95, 10)],
        "recall_thresholds": [*_even_steps(0, 1, 11), *_even_steps(0, 1, 101)],
        "max_dets": [[*lower, cap] for lower in {(), (1, 10), (100, 300), params.caps[:-1]} for cap in _USUAL_CAPS],
        "use_cats": [False],
        "honor_ignore": [True],
        "detection_area": ["box", "mask"],
        "dilation_ratio": [0.005, 0.01, 0.03, 0.04, 0.05, 0.1],
    }


def _guesses(spec: Spec) -> Iterator[dict[str, Any]]:
    """Changes to the parameters: one at its default or at a usual value, and then the same with the rest at default."""
    own = spec.geometry.own_parameters(spec.for_geometry)
    defaults = {name: getattr(Params, name) for name in (*_HASHED, *own)}
    usual = _usual_values(spec.params)
    for rest in ({}, defaults):
        for name, default in defaults.items():
            for value in (default, *usual.get(name, ())):
                yield rest | {name: value}
        for protocol in PROTOCOLS:
            yield rest | {"protocol": protocol, "max_dets": None}


def _recovered(spec: Spec, their_hash: str) -> Params | None:
    for changes in _guesses(spec):
        try:
            guess = dataclasses.replace(spec.params, **changes)._resolved(
                spec.dataset.protocol if spec.dataset else "coco"
            )
            if params_hash(dataclasses.replace(spec, params=guess)) == their_hash:
                return guess
        except (InvalidAnnotation, InvalidConfig):  # No partial can have been made with such a combination.
            continue
    return None


def _shown(params: Params, names: list[str]) -> str:
    def brief(value: Any) -> object:
        if isinstance(value, tuple) and value[20:]:
            return *value[:20], "..."
        return dict(value) if isinstance(value, dict) else value

    return " and ".join(option(name, brief(getattr(params, name))) for name in names)


def describe_other_params(spec: Spec, their_hash: str, same_size_classes: bool, their_criteria: int) -> str:
    """A clause that names the parameters in which a partial differs from `spec`, or else those that it may."""
    ours = spec.params
    own = spec.geometry.own_parameters(spec.for_geometry)
    if theirs := _recovered(spec, their_hash):
        names = [name for name in (*_HASHED, *own) if getattr(theirs, name) != getattr(ours, name)]
        return f"it has {_shown(theirs, names)}, and this evaluation has {_shown(ours, names)}"
    if not same_size_classes:
        return "its area_ranges differ"
    if their_criteria != len(ours.areas) * len(ours.iou_thresholds):
        return f"it has another number of {option('iou_thresholds')}{'' if spec.dataset else ' or area_ranges'}"
    candidates = ["max_dets", "iou_thresholds", "recall_thresholds", "area_ranges", "image_ids", "category_ids"]
    candidates += own
    return f"compare its {', '.join(map(option, candidates))}"
