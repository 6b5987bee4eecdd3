"""The likely label errors: crops of the first ones, a list of them all, and that list as CSV."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucoco.analysis.arrow import ArrowTable, cell_text, write_table
from gpucoco.analysis.by_cell import BOX_COLUMNS
from gpucoco.analysis.label_errors import KINDS
from gpucoco.analysis.outcomes import classes_of
from gpucoco.report.galleries import Gallery, Picture
from gpucoco.report.page import table
from gpucoco.report.shapes import Shapes

_CROPS = 96  # Of each kind.
_HEADINGS = "Kind", "File", "Rank", "Image", "Annotation", "Labelled", "Suggested", "Score", "Suggested box (x y w h)"


class Suspects:
    """The rows of a `label_errors` table."""

    def __init__(self, shapes: Shapes, label_errors: ArrowTable) -> None:
        self._shapes = shapes
        self._table = label_errors
        self._rows: list[dict[str, Any]] = label_errors.to_pylist()

    def _crop(self, place: int) -> Picture:
        shapes, suspect = self._shapes, self._rows[place]
        row = int((shapes.detections["id"] == suspect["detection_id"]).argmax())
        image = int(shapes.detections["image"][row])
        drawn = [shapes.detection(row)]
        note = f"#{place + 1}"
        if suspect["category_id"] is not None:  # An annotation's id may be missing or repeated, so its box finds it.
            gts = np.flatnonzero((shapes.gts["image"] == image) & shapes.gts["counts"])
            is_same = (shapes.gts["box"][gts] == [suspect[f"label_{name}"] for name in BOX_COLUMNS]).all(axis=1)
            drawn.append(shapes.gt(int(gts[is_same.argmax()])) | {"kind": "object"})
        if suspect["ground_truth_id"] is not None:
            note += f", annotation {suspect['ground_truth_id']}"
        return Picture(image, [drawn], is_crop=True, note=note)

    def galleries(self) -> Iterator[Gallery]:
        for number, kind in enumerate(KINDS):
            if places := [place for place, row in enumerate(self._rows) if row["kind"] == kind]:
                yield Gallery(f"label-{number}", places[:_CROPS], self._crop, f"Perhaps {kind}", "", {"kind": kind})

    def as_html(self) -> str:
        """The page's script fills the table."""
        save = f'<a id="save-csv" download="label_errors.csv">Save all {len(self._rows):,} as CSV</a>'
        buttons = f'<p class="export">{save} <button type="button" id="copy-csv">Copy all as CSV</button></p>'
        return f'<div id="label-errors"><h3>The whole list</h3>{buttons}{table(_HEADINGS, [])}</div>'

    def for_script(self) -> dict[str, object]:
        """A row has its `cells`, of which the first is its kind, and the positions of its `classes`."""
        positions = {cell_text(id): position for position, id in enumerate(classes_of(self._shapes.matches).ids)}

        def listed(rank: int, row: dict[str, Any]) -> dict[str, object]:
            box = " ".join(f"{round(row[name], 1) + 0.0:g}" for name in BOX_COLUMNS)
            names = "image_id", "ground_truth_id", "category_name", "suggested_category_name"
            texts = [None if row[name] is None else str(row[name]) for name in names]
            ids = (row[name] for name in ("category_id", "suggested_category_id"))
            return {
                "cells": [row["kind"], row["file_name"], str(rank), *texts, row["score"], box],
                "classes": [positions[str(id)] for id in ids if id is not None],
            }

        file = io.BytesIO()
        write_table(self._table, file, "csv")
        return {"rows": [listed(*each) for each in enumerate(self._rows, 1)], "csv": file.getvalue().decode()}
