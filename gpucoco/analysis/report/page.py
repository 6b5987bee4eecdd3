"""The frame that both reports share: cards, tables, the data behind the controls, and the file."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import json
import os
import string
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from gpucoco.analysis.operating_points import OperatingPoints, find_operating_points
from gpucoco.analysis.outcomes import classes_of, count_objects
from gpucoco.analysis.report.galleries import Gallery, fill
from gpucoco.instances.match import Matches
from gpucoco.io.output import replacing


class Markup(str):
    """Text that was made here, and so is not escaped."""


def _shown(value: Any) -> str:
    if isinstance(value, Markup):
        return value
    if value is None:
        return "&ndash;"
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else escape(value)


def table(headings: Sequence[str], rows: Iterable[Iterable[Any]], classes: Sequence[int] = ()) -> str:
    """`classes` gives each row's position on the category axis, if the class filter is to apply."""

    def cells(tag: str, values: Iterable[Any]) -> str:
        return "".join(f"<{tag}>{_shown(value)}</{tag}>" for value in values)

    openings = (f'<tr data-class="{position}">' for position in classes)
    body = "".join(f"{next(openings, '<tr>')}{cells('td', row)}</tr>\n" for row in rows)
    return f'<div class="rows" tabindex="0"><table><tr>{cells("th", headings)}</tr>{body}</table></div>'


def card(heading: str, note: str, content: str = "", *, wide: bool = False) -> str:
    """A section of the page. A wide one has a row to itself."""
    opening = '<section class="wide">' if wide else "<section>"
    return f"{opening}<h2>{escape(heading)}</h2><p>{escape(note)}</p>{content}</section>"


def slider(matches: Matches, points: OperatingPoints, start: float | None, name: str = "") -> dict[str, Any]:
    """Each class's counts at each position of a model's slider. Without a `start` it starts at its lowest."""
    steps = np.nan_to_num(np.append(points.curve["threshold"].to_numpy(), [] if start is None else [start]))
    thresholds = np.unique(steps).tolist()
    curves = find_operating_points(matches, None, thresholds).curve_per_class
    return {
        "name": name,
        "thresholds": thresholds,
        "start": 0 if start is None else thresholds.index(steps[-1]),
        "gts": count_objects(matches, "category").tolist(),
        **{kind: curves[kind].to_numpy().reshape(-1, len(thresholds)).tolist() for kind in ("tp", "fp")},
    }


def _resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")


def write_page(
    path: str | os.PathLike[str],
    matches: Matches,
    *,
    title: str,
    facts: Iterable[str],
    figures: Mapping[str, float | str | None],
    cards: Iterable[str],
    sliders: Sequence[dict[str, Any]],
    galleries: Sequence[Gallery],
    max_bytes: float,
) -> None:
    """Writes the page, with as many of the galleries' pictures as keep it within `max_bytes`."""
    script = _resource("page.js")
    spec = matches.spec
    parts = {
        "title": escape(title),
        "style": _resource("page.css"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "facts": " &middot; ".join(map(escape, [f"{spec.protocol.name.upper()} {spec.params.iou_type}", *facts])),
        "figures": "".join(
            f"<div><dt>{escape(name)}</dt><dd>{_shown(value)}</dd></div>" for name, value in figures.items()
        ),
        "cards": "\n".join(cards),
    }

    def encoded(value: Any) -> str:
        """Without a `<`, no name can end the element that holds the data."""
        return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")

    def page(pictures: Mapping[str, list[Any]]) -> bytes:
        data = {"classes": classes_of(matches).names.tolist(), "models": sliders, "galleries": pictures}
        text = string.Template(_resource("page.html")).substitute(parts, data=encoded(data))
        return text.encode(errors="backslashreplace")

    spare_bytes = max_bytes - len(page({gallery.key: [] for gallery in galleries}))
    content = page(fill(galleries, spare_bytes, lambda picture: len(encoded(picture)) + 1))
    with replacing(path) as file:
        file.write(content)
