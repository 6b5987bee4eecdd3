"""A comparison of two models as the commands print it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpucoco.cli.outputs import aligned, first_rows, printable

if TYPE_CHECKING:
    from gpucoco.comparison import Comparison


def comparison_json(comparison: Comparison, per_class: bool) -> dict[str, Any]:
    metrics = {row.pop("metric"): row for row in comparison.metrics.to_pylist()}
    names = [*["per_class"] * per_class, "worse_classes", "worse_images"]
    tables = {name: getattr(comparison, name).to_pylist() for name in names}
    return {"metrics": metrics, "min_scores": comparison.min_scores, **tables}


def comparison_text(comparison: Comparison, a: str, b: str, per_class: bool) -> str:
    has_scores = comparison.class_figure == "AP"
    kept = ("all scores" if low is None else f"scores from {low!r}" for low in comparison._shown_scores)
    scores = " (a with {}, b with {})".format(*kept) if has_scores else ""
    parts = [
        f"{printable(f'a: {a}, b: {b}')}\n{comparison}",
        *([aligned(comparison.per_class)] if per_class else []),
        first_rows("Classes that got worse", comparison.worse_classes),
        first_rows(f"Images with more errors{scores}", comparison.worse_images),
    ]
    return "\n\n".join(parts)
