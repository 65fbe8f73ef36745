"""The functions of `jh.plot`. Each checks all its arguments before it opens a figure."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._base import UsageError, checked_size, require
from .graph import strongest
from .inputs import checked_axes, checked_grid, checked_labels

_MOST_PANELS = 64


def heatmap(
    effects: Any,
    *,
    x: str | Iterable[Any] | None = None,
    y: str | Iterable[Any] | None = None,
    ax: Any = None,
) -> Any:
    """Draws effects on a scale that is centred on zero: red below it, and blue above.

    >>> from matplotlib.figure import Figure
    >>> effects = jnp.array([[0.5, -2.0], [0.0, 1.0]])
    >>> ax = jh.plot.heatmap(effects, x=["a", "b"], y="layer", ax=Figure().subplots())
    >>> print(*ax.images[0].get_clim())
    -2.0 2.0

    Args:
        effects: An array `[rows, columns]`, or one row. NaN and infinities get their own colours.
        x: A title for the columns, or a label for each.
        y: The same for the rows.
        ax: The matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.
    """
    require("matplotlib", "plot", "`plot.heatmap`")
    from . import grids

    values = checked_grid(effects, "effects", "[rows, columns]", most=2)
    across, down = (
        grids.Side(count, title=given)
        if isinstance(given, str)
        else grids.Side(count, labels=checked_labels(given, name, count, what))
        for given, name, count, what in [
            (x, "x", values.shape[1], "columns"),
            (y, "y", values.shape[0], "rows"),
        ]
    )
    return grids.draw(values[None], across, down, checked_axes(ax, 1), is_signed=True)[0]


def attention(
    pattern: Any,
    tokens: Iterable[Any] | None = None,
    *,
    queries: Iterable[Any] | None = None,
    ax: Any = None,
) -> Any:
    """Draws an attention pattern, with a row for each query, on a scale that starts at zero.

    >>> from matplotlib.figure import Figure
    >>> pattern = jnp.array([[1.0, 0.0], [0.3, 0.7]])
    >>> ax = jh.plot.attention(pattern, ["$5", "or $6"], ax=Figure().subplots())
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['$5', 'or $6']

    Args:
        pattern: Weights `[query, key]`. A stack `[head, query, key]` gets a panel for each head.
        tokens: A label for each position. If the pattern is not square, they label the side that
            has their length.
        queries: A label for each query, where those differ from the keys.
        ax: The matplotlib axes to draw on, or for a stack, one for each head. The default is a new
            figure.

    Returns:
        The axes, or for a stack of several heads, an array of them.
    """
    require("matplotlib", "plot", "`plot.attention`")
    from . import grids

    values = checked_grid(pattern, "pattern", "[query, key] or [head, query, key]", most=3)
    stack = values.reshape(-1, *values.shape[-2:])
    heads, rows, columns = stack.shape
    if heads > _MOST_PANELS:
        raise UsageError(
            f"`pattern` has shape {values.shape}, which as [head, query, key] is {heads} panels. "
            f"Draw at most {_MOST_PANELS} at a time, as in `pattern[:12]`."
        )
    if (lowest := values.min(where=np.isfinite(values), initial=0)) < 0:
        raise UsageError(
            f"`pattern` holds {lowest:.3g}, but attention weights are never negative. Draw scores "
            "and differences with `jh.plot.heatmap(pattern, x=tokens, y=tokens)`."
        )
    down = checked_labels(queries, "queries", rows, "queries")
    across = checked_labels(tokens, "tokens", columns, "keys", or_count=None if down else rows)
    if across and not down and len(across) == rows:
        across, down = across if rows == columns else None, across
    sides = grids.Side(columns, "key", across), grids.Side(rows, "query", down)
    panels = grids.draw(stack, *sides, checked_axes(ax, heads), is_signed=False)
    return panels[0] if heads == 1 else np.array(panels)


def circuit(
    edges: Mapping[tuple[str, str], Any],
    *,
    top: int = 30,
    ranks: Mapping[str, int] | None = None,
    ax: Any = None,
) -> Any:
    """Draws the strongest edges as arrows between slices of sites, which are laid out by depth.

    >>> from matplotlib.figure import Figure
    >>> edges = {("heads", "mlp"): jnp.array([2.0, 0.0]), ("mlp", "final"): -1.0}
    >>> ax = jh.plot.circuit(edges, ax=Figure().subplots())
    >>> [text.get_text() for text in ax.texts]
    ['heads[0]', 'mlp', 'final']

    Args:
        edges: What `jh.edge_effects` returns: `{(sender, receiver): [*sender's axes, *receiver's
            axes]}`. Pass all of it, since the zeros tell the depths.
        top: How many edges to draw, by absolute effect. An edge of zero is never drawn.
        ranks: How many leading axes are each sender's. The result of `jh.edge_effects` knows that.
            For a plain dict it is inferred from the shapes, and the picture says what it assumed.
        ax: The matplotlib axes to draw on. The default is a new figure, of the size that it needs.

    Returns:
        The axes.
    """
    require("matplotlib", "plot", "`plot.circuit`")
    from . import circuits

    graph = strongest(edges, checked_size(top, "`top`"), ranks)
    given = checked_axes(ax, 1)
    return circuits.draw(graph, given[0] if given else None)
