"""Shows a list of sites as a table of text, or as an HTML tree that opens and closes."""

import dataclasses
import html
import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .folding import folded

_SHAPE_WIDTH = 72
_OPEN_ROWS = 40  # A tree starts with as many levels open as fit in about this many rows.
_DEEPEST = 24  # Paths are not divided further, since browsers limit the nesting of elements.


class Row(NamedTuple):
    """The columns of a site after its path. One whose executions are unlike has several shapes."""

    mode: str
    shapes: tuple[str, ...]
    axes: str
    size: str
    source: str


_TITLES = Row("mode", ("shape",), "axes", "bytes", "source")


def as_text(rows: Mapping[str, Row]) -> str:
    paths, _, others = zip(("site", 0, _TITLES), *_shown(rows), strict=True)
    width = max(map(len, paths))
    return "\n".join(
        f"{'' if i else path:{width}}  {line}".rstrip()
        for path, lines in zip(paths, _aligned(others), strict=True)
        for i, line in enumerate(lines)
    )


def _shown(rows: Mapping[str, Row]) -> list[tuple[str, int, Row]]:
    return [(p if p.isprintable() else repr(p), n, row) for p, n, row in folded(rows)]


def _aligned(rows: tuple[Row, ...]) -> list[list[str]]:
    """The lines of each row, in columns."""
    cells = []
    for mode, shapes, *rest in rows:
        first, *more = (line for text in shapes for line in textwrap.wrap(text, _SHAPE_WIDTH))
        cells.append([(mode, first, *rest), *(("", shape, "", "", "") for shape in more)])
    columns = zip(*(line for lines in cells for line in lines), strict=True)
    widths = [max(map(len, column)) for column in columns]
    formats = [f"{align}{width}" for align, width in zip("<<<><", widths, strict=True)]
    return [["  ".join(map(format, line, formats)).rstrip() for line in lines] for lines in cells]


@dataclasses.dataclass
class _ScopeNode:
    """A node of the tree. `columns` are those of the site with this very path, if there is one."""

    path: str
    columns: str | None = None
    sites: int = 0
    children: dict[str, "_ScopeNode"] = dataclasses.field(default_factory=dict)

    def inside(self) -> Iterator["_ScopeNode"]:
        """Its children, skipping scopes that only lead to one other."""
        for child in self.children.values():
            while child.columns is None and len(child.children) == 1:
                (child,) = child.children.values()
            yield child


def as_html(rows: Mapping[str, Row]) -> str:
    paths, counts, others = zip(("site", 0, _TITLES), *_shown(rows), strict=True)
    titles, *columns = ("\n".join(lines) for lines in _aligned(others))
    root = _ScopeNode("")
    for path, count, text in zip(paths[1:], counts[1:], columns, strict=True):
        scope, names = root, path.split("/", _DEEPEST)
        for depth, name in enumerate(names, 1):
            scope = scope.children.setdefault(name, _ScopeNode("/".join(names[:depth])))
            scope.sites += count
        if scope.columns is not None:  # A user's braces made two paths look alike.
            text = f"{scope.columns}\n{text}"
        scope.columns = text

    levels = [list(root.inside())]
    while below := [child for scope in levels[-1] for child in scope.inside()]:
        levels.append(below)
    width = max([4, *(2 * d + len(s.path) for d, level in enumerate(levels) for s in level)]) + 2

    def line(path: str, columns: str, depth: int) -> str:
        box = "display: inline-block; vertical-align: top"
        return (
            f'<span style="{box}; width: {width - 2 * depth}ch">{html.escape(path)}</span>'
            f'<span style="{box}">{html.escape(columns)}</span>'
        )

    def tree(scope: _ScopeNode, depth: int) -> str:
        own = line(scope.path, scope.columns or f"({scope.sites:,} sites)", depth)
        if not scope.children:
            return f"<div>{own}</div>"
        is_open = sum(map(len, levels[: depth + 2])) <= _OPEN_ROWS or len(levels[depth]) == 1
        inside = "".join(tree(child, depth + 1) for child in scope.inside())
        return (
            f"<details{' open' * is_open}>"
            f'<summary style="display: list-item; list-style-position: outside; cursor: pointer">'
            f'{own}</summary><div style="margin-left: 2ch">{inside}</div></details>'
        )

    # The classes keep a notebook from reading a name with dollar signs as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="font-family: monospace; '
        'white-space: pre; padding-left: 3ch; overflow-x: auto">'
        f'<div style="font-weight: bold">{line("site", titles, 0)}</div>'
        f"{''.join(tree(scope, 0) for scope in levels[0])}</div>"
    )
