"""Puts two runs from different sources in the same terms, so that they can be compared."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.data.ids import Id, Ids
from gpucoco.instances.match import Matches


def leading(a: Matches, b: Matches) -> Matches:
    """The run whose terms count: the first, unless only the second has a dataset."""
    return b if a.spec.dataset is None and b.spec.dataset is not None else a


def in_terms_of(matches: Matches, lead: Matches) -> Matches:
    """The matches with the lead's grid and ids, wherever they mean the same. What really differs is left to differ."""
    matches = _on_grid_of(matches, lead)
    return matches if matches.spec.dataset is not None else _with_classes_of(_with_images_of(matches, lead), lead)


def _on_grid_of(matches: Matches, lead: Matches) -> Matches:
    """torchmetrics rounds its grids to float32. Rounded recall points alone would give one model two APs."""
    grids = {}
    for name in ("iou_thresholds", "recall_thresholds"):
        own, wanted = (getattr(each.spec.params, name) for each in (matches, lead))
        if own != wanted and len(own) == len(wanted) and np.allclose(own, wanted, rtol=2e-7, atol=0):
            grids[name] = wanted
    if not grids:
        return matches
    return replace(matches, spec=replace(matches.spec, params=replace(matches.spec.params, **grids)))


def _ids_by_file(matches: Matches) -> dict[str, Id]:
    """The scored images by their paths below the folder that all share. It is empty unless each has its own."""
    ids = [matches.images.values[position] for position in matches.scored_images]
    files = list(filter(None, map(matches.file_names.get, ids)))
    if len(set(files)) < len(ids):
        return {}
    shared = os.path.commonprefix(files).rfind("/") + 1  # noqa: RUF071 - It is cut at a whole folder.
    return {file[shared:]: id for file, id in zip(files, ids, strict=True)}


def _with_images_of(matches: Matches, lead: Matches) -> Matches:
    """Files outrank ids, which may only count the images as they came."""
    own, wanted = _ids_by_file(matches), _ids_by_file(lead)
    if own.keys() != wanted.keys() or own == wanted:
        return matches
    new_ids = {id: wanted[file] for file, id in own.items()}
    ids = [new_ids.get(id, f"not scored: {id!r}") for id in matches.images.values]
    files = {new_ids[id]: file for id, file in matches.captions.file_names.items() if id in new_ids}
    return replace(matches, images=Ids(ids, keep_order=True), captions=matches.captions._replace(file_names=files))


def _with_classes_of(matches: Matches, lead: Matches) -> Matches:
    """Names outrank a model's labels. The classes stay in their own order, and one that the lead lacks is kept."""
    names = matches.class_names
    own, wanted = _ids_by_name(names), _ids_by_name(lead.class_names)
    new_ids = {id: wanted[name] for name, id in own.items() if name in wanted}
    taken = set(new_ids.values())
    ids = tuple(new_ids.get(id, f"not paired: {id!r}" if id in taken else id) for id in matches.categories.values)
    if ids == matches.categories.values:
        return matches
    renamed = {new: names.get(id, str(id)) for id, new in zip(matches.categories.values, ids, strict=True)}
    captions = matches.captions._replace(class_names=renamed)
    return replace(matches, categories=Ids(ids, keep_order=True), captions=captions)


def _ids_by_name(names: Mapping[Id, str]) -> dict[str, Id]:
    """Without the names that several classes share."""
    uses = Counter(names.values())
    return {name: id for id, name in names.items() if uses[name] == 1}


def order_of_ids(ids: NDArray[Any]) -> NDArray[np.intp]:
    """A framework's matches may list images and classes in any order. Both sides pair them in order of id."""
    return np.argsort(Ids(ids.tolist()).find(ids))
