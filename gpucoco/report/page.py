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

from gpucoco.analysis.operating_points import MinScore
from gpucoco.errors import InvalidConfig
from gpucoco.instances.match import Matches
from gpucoco.instances.summary import Summary
from gpucoco.io.output import replacing
from gpucoco.label_maps.summary import MapSummary
from gpucoco.report.galleries import Album, Gallery, as_json
from gpucoco.report.photos import FileNames, ImageFiles, with_file_names
from gpucoco.report.shapes import Results, Shapes
from gpucoco.report.slider import Slider

FOLLOWS_BOTH = "Follows the score and the class"
FOLLOWS_CLASS = "Follows the class, not the score"
FOLLOWS_NEITHER = "Follows neither the score nor the class"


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

    headings = list(headings)
    openings = (f'<tr data-class="{position}">' for position in classes)
    body = "".join(f"{next(openings, '<tr>')}{cells('td', row)}</tr>\n" for row in rows)
    head = f"<thead><tr>{cells('th', headings)}</tr></thead>"
    opening = f'<div class="rows" tabindex="0" style="--columns:{len(headings)}">'
    return f"{opening}<table>{head}<tbody>{body}</tbody></table></div>"


def defined_figures(summary: Summary | MapSummary) -> dict[str, float | None]:
    """None stands for the summary's -1 or NaN."""
    return {name: value if value >= 0 else None for name, value in summary.metrics.items()}


def _resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")


@dataclass
class Page:
    """A report in the making. The fields are the options of `Analyses.write_report`."""

    path: str | os.PathLike[str]
    title: str | None
    images: str | os.PathLike[str] | None = None
    pictures: int = 0
    max_mb: float = 10
    file_names: FileNames | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pictures, int | np.integer) or self.pictures < 0:
            raise InvalidConfig(f"pictures is {self.pictures!r}; it must be a non-negative integer")
        if not isinstance(self.max_mb, int | float) or not self.max_mb > 0:
            raise InvalidConfig(f"max_mb is {self.max_mb!r}; it must be a positive number")
        self.shapes: list[Shapes] = []  # One for each model that can be drawn.
        self.sliders: list[Slider] = []
        self.label_errors: dict[str, object] | None = None  # As the page's script takes them.
        self._cards: list[str] = []
        self._galleries: list[Gallery] = []

    def add_model(self, matches: Matches, results: Results | None, min_score: MinScore, name: str) -> Slider:
        """Adds its shapes, and its slider, which starts at `min_score`."""
        is_drawn = bool(self.pictures) and matches.spec.params.retain_iou
        if self.pictures and not is_drawn and self.images is not None:
            advice = "for merge, give --retain-iou to it and to every shard"
            raise InvalidConfig(f"pictures need Params(retain_iou=True); {advice}")
        self.files = ImageFiles(with_file_names(matches, self.file_names), self.images)
        if is_drawn:
            self.shapes.append(Shapes(matches, results))
            self.album = Album(self.shapes[-1], self.files)
        self.sliders.append(Slider(matches, min_score, name))
        return self.sliders[-1]

    def add_card(self, heading: str, note: str, content: str = "", *, follows: str = "", wide: bool = False) -> None:
        """`follows` says which controls change it. A wide one has a row to itself."""
        opening = '<section class="wide">' if wide else "<section>"
        scope = f'<span class="follows">{escape(follows)}</span>' if follows and self.sliders else ""
        self._cards.append(
            f"{opening}<header><h2>{escape(heading)}</h2>{scope}</header><p>{escape(note)}</p>{content}</section>"
        )

    def add_galleries(
        self, heading: str, note: str, galleries: Sequence[Gallery], after: str = "", follows: str = FOLLOWS_BOTH
    ) -> None:
        self._galleries += galleries
        if galleries or after:
            self.add_card(heading, note, "".join(map(str, galleries)) + after, follows=follows, wide=True)

    def write(self, title: str, facts: Iterable[str], figures: Mapping[str, object]) -> None:
        """With as many of the galleries' pictures as keep it within `max_mb`. `title` is the default."""
        script = _resource("page.js")
        parts = {
            "title": escape(self.title or title),
            "style": _resource("page.css"),
            "script": script,
            "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            "facts": " &middot; ".join(map(escape, facts)),
            "scope": " These figures are for all classes and all scores." * bool(self.sliders),
            "figures": "".join(f"<div><dt>{escape(k)}</dt><dd>{_shown(v)}</dd></div>" for k, v in figures.items()),
            "cards": "\n".join(self._cards),
        }

        names = {id: name for slider in self.sliders[::-1] for id, name in slider.class_names.items()}
        positions = {id: position for position, id in enumerate(names)}
        data = {  # Without a dataset, one model may have classes that the other lacks. The last one's come first.
            "classes": [*names.values()],
            "models": [
                each.for_script() | {"classes": [*map(positions.get, each.class_names)]} for each in self.sliders
            ],
            "counts": {gallery.key: gallery.counts for gallery in self._galleries},
            "labelErrors": self.label_errors,
        }

        def page(pictures: Mapping[str, Sequence[object]]) -> bytes:
            left_out = {gallery.key: len(gallery.rows) - len(pictures[gallery.key]) for gallery in self._galleries}
            whole = as_json(data | {"galleries": pictures, "leftOut": left_out, "maxMb": self.max_mb})
            text = string.Template(_resource("page.html")).substitute(parts, data=whole)
            return text.encode(errors="backslashreplace")

        content = page({gallery.key: [] for gallery in self._galleries})
        if self._galleries:
            content = page(self.album.fill(self._galleries, self.max_mb * 1e6 - len(content)))
        with replacing(self.path) as file:
            file.write(content)
