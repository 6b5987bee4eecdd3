"""Puts two runs from different sources in the same terms, so that they can be compared."""

from __future__ import annotations

import os
from dataclasses import replace

import numpy as np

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
    """A model's labels count from 0, where a dataset's ids may have gaps. Both must list the classes in one order."""
    names, lead_names = matches.class_names, lead.class_names
    id_named = {name: id for id, name in lead_names.items()}
    ids = tuple(id_named[names[id]] for id in matches.categories.values if names.get(id) in id_named)
    is_complete = len(ids) == len(matches.categories) and len(id_named) == len(lead_names)
    if not is_complete or ids == matches.categories.values or ids != Ids(ids).values:
        return matches
    return replace(matches, categories=Ids(ids), captions=matches.captions._replace(class_names=lead_names))
