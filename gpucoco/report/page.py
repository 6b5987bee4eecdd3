"""The frame that both reports share: cards, tables, the data behind the controls, and the file."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import os
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from gpucoco.analysis.operating_points import OperatingPoints, find_operating_points
from gpucoco.analysis.outcomes import classes_of, count_objects
from gpucoco.atomic import cached_property
from gpucoco.errors import InvalidConfig
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import Summary
from gpucoco.io.output import replacing
from gpucoco.report.galleries import Album, Gallery, as_json
from gpucoco.report.shapes import Results, Shapes


class Markup(str):
    """Text that was made here, and so is not escaped."""


def _shown(value: object) -> str:
    if isinstance(value, Markup):
        return value
    if value is None or value != value:
        return "&ndash;"
    text = f"{value:.3f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)
    return escape(text)


def table(headings: Iterable[str], rows: Iterable[Iterable[object]], classes: Sequence[int] = ()) -> str:
    """`classes` gives each row's position on the category axis, if the class filter is to apply."""

    def cells(tag: str, values: Iterable[object]) -> str:
        return "".join(f"<{tag}>{_shown(value)}</{tag}>" for value in values)

    openings = (f'<tr data-class="{position}">' for position in classes)
    body = "".join(f"{next(openings, '<tr>')}{cells('td', row)}</tr>\n" for row in rows)
    head = f"<thead><tr>{cells('th', headings)}</tr></thead>"
    return f'<div class="rows" tabindex="0"><table>{head}<tbody>{body}</tbody></table></div>'


def defined_figures(summary: Summary) -> dict[str, float | None]:
    """None stands for the summary's -1."""
    return {name: None if value < 0 else value for name, value in summary.metrics.items()}


def _resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")


@dataclass
class Page:
    """A report in the making. The fields are the options of `Analyses.write_report`."""

    path: str | os.PathLike[str]
    title: str | None
    images: str | os.PathLike[str] | None
    pictures: int
    max_mb: float

    def __post_init__(self) -> None:
        if not isinstance(self.pictures, int | np.integer) or self.pictures < 0:
            raise InvalidConfig(f"pictures is {self.pictures!r}; it must be a non-negative integer")
        if not isinstance(self.max_mb, int | float) or not self.max_mb > 0:
            raise InvalidConfig(f"max_mb is {self.max_mb!r}; it must be a positive number")
        self.shapes: list[Shapes] = []  # One for each model that can be drawn.
        self.sliders: list[dict[str, object]] = []
        self._cards: list[str] = []
        self._galleries: list[Gallery] = []

    def add_model(self, matches: Matches, results: Results | None, start: float | None, name: str) -> OperatingPoints:
        """Adds its shapes, and each class's counts at each step of its slider, which starts at `start` or lowest."""
        if self.pictures and matches.spec.dataset is not None and matches.spec.params.retain_iou:
            self.shapes.append(Shapes(matches, results))
        elif self.pictures and self.images is not None:
            advice = "for merge, give --retain-iou to it and to every shard"
            raise InvalidConfig(f"pictures need a dataset and Params(retain_iou=True); {advice}")
        points = find_operating_points(matches)
        steps = np.nan_to_num(np.append(points.curve["threshold"].to_numpy(), [] if start is None else [start]))
        thresholds = np.unique(steps).tolist()
        curves = find_operating_points(matches, None, thresholds).curve_per_class
        slider = {
            "name": name,
            "thresholds": thresholds,
            "start": 0 if start is None else thresholds.index(steps[-1]),
            "gts": count_objects(matches, "category").tolist(),
            **{kind: curves[kind].to_numpy().reshape(-1, len(thresholds)).tolist() for kind in ("tp", "fp")},
        }
        self.sliders.append(slider)
        return points

    @cached_property
    def album(self) -> Album:
        return Album(self.shapes[-1], self.images)

    def add_card(self, heading: str, note: str, content: str = "", *, wide: bool = False) -> None:
        """A wide one has a row to itself."""
        opening = '<section class="wide">' if wide else "<section>"
        self._cards.append(f"{opening}<h2>{escape(heading)}</h2><p>{escape(note)}</p>{content}</section>")

    def add_galleries(self, heading: str, note: str, galleries: Sequence[Gallery]) -> None:
        self._galleries += galleries
        if galleries:
            self.add_card(heading, note, "".join(map(str, galleries)), wide=True)

    def write(self, matches: Matches, title: str, facts: Iterable[str], figures: Mapping[str, object]) -> None:
        """With as many of the galleries' pictures as keep it within `max_mb`. `title` is the default."""
        script = _resource("page.js")
        spec = matches.spec
        parts = {
            "title": escape(self.title or title),
            "style": _resource("page.css"),
            "script": script,
            "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            "facts": " &middot; ".join(map(escape, [f"{spec.protocol.name.upper()} {spec.params.iou_type}", *facts])),
            "figures": "".join(f"<div><dt>{escape(k)}</dt><dd>{_shown(v)}</dd></div>" for k, v in figures.items()),
            "cards": "\n".join(self._cards),
        }

        def page(pictures: Mapping[str, Sequence[object]]) -> bytes:
            data = {"classes": classes_of(matches).names.tolist(), "models": self.sliders, "galleries": pictures}
            text = string.Template(_resource("page.html")).substitute(parts, data=as_json(data))
            return text.encode(errors="backslashreplace")

        content = page({gallery.key: [] for gallery in self._galleries})
        if self._galleries:
            content = page(self.album.fill(self._galleries, self.max_mb * 1e6 - len(content)))
        with replacing(self.path) as file:
            file.write(content)
