"""How a result shows itself. The code that draws is imported only when it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Tabulated:
    """A result that a notebook displays as tables."""

    def _repr_html_(self) -> str:
        from gpucoco.display import as_html

        return as_html(self)


class Shown(Tabulated):
    """A result that has a chart too."""

    def plot(self) -> Figure:
        """A new matplotlib figure, for a logger or for `savefig`. It is not pyplot's, so it needs no closing."""
        from gpucoco.display import plot

        return plot(self)
