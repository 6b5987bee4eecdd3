"""How a result shows itself. The code that draws is imported only when it is used."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARK = {b"made_by": b"gpucoco"}


def for_notebook(table: Any) -> Any:
    """In IPython, the Arrow table with a mark by which it is displayed as HTML. Other Arrow tables stay as they are.

    `pyarrow.Table` can have neither a subclass nor a `_repr_html_`, so IPython is given a formatter for the type.
    """
    if "IPython" not in sys.modules or (shell := sys.modules["IPython"].get_ipython()) is None:
        return table
    formatter = shell.display_formatter.formatters["text/html"]
    if type(table) not in formatter:
        formatter.for_type(type(table), lambda each: _as_html(each) if each.schema.metadata == _MARK else None)
    return table.replace_schema_metadata(_MARK)


def _as_html(result: object) -> str:
    from gpucoco.display import as_html

    return as_html(result)


def write_map_report(*arguments: Any) -> None:
    """For the results of label maps, which lie below the report."""
    from gpucoco.report.label_maps import write_map_evaluation

    write_map_evaluation(*arguments)


class Tabulated:
    """A result that a notebook displays as tables."""

    def _repr_html_(self) -> str:
        return _as_html(self)


class Shown(Tabulated):
    """A result that has a chart too."""

    def plot(self) -> Figure:
        """A new matplotlib figure, for a logger or for `savefig`. It is not pyplot's, so it needs no closing."""
        from gpucoco.display import plot

        return plot(self)
