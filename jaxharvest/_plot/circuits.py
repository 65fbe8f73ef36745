"""Draws a graph's nodes as boxes and its edges as arrows."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgb
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.patheffects import Normal, Stroke

from . import canvas
from .canvas import INCH, LITERAL
from .graph import Drawing
from .layout import Placement, arrange

_FONT, _NOTE_FONT = 9.0, 8.0
_THINNEST, _THICKEST = 1.0, 4.5
_MARGIN = 4.0
_LARGEST = 50 * INCH  # Beyond this the picture shrinks, or thousands of edges would fill memory.


def draw(graph: Drawing, ax: Any) -> Any:
    """Depth runs to the right or upwards, whichever fits the axes or a page better."""
    effects = np.array([edge.effect for edge in graph.edges])
    colours = ScalarMappable(canvas.scale_of(effects, is_signed=True), canvas.DIVERGING)
    shares = np.minimum(np.abs(effects) / colours.get_clim()[1], 1)
    widths = (_THINNEST + (_THICKEST - _THINNEST) * shares).tolist()
    nodes = sorted({node for edge in graph.edges for node in (edge.sender, edge.receiver)})
    labels = dict(zip(nodes, canvas.legible(node.label for node in nodes), strict=True))
    sizes = {x: (canvas.width_of([label]) * _FONT + 10, _FONT + 7) for x, label in labels.items()}

    layout = Placement({}, [], (2.5 * INCH, INCH))
    if nodes:
        turned = {node: (height, width) for node, (width, height) in sizes.items()}
        options = [
            _transposed(arrange(graph.edges, widths, turned, gap=48)),
            arrange(graph.edges, widths, sizes, gap=24),
        ]
        page = (7 * INCH, 8 * INCH) if ax is None else canvas.size_of(ax)
        layout = min(options, key=lambda option: max(*np.divide(option.size, page), 1))

    size = np.add(layout.size, 2 * _MARGIN)
    least = np.clip(size, (2.5 * INCH * bool(graph.notes), 1.3 * INCH), _LARGEST)
    across = least[0] if ax is None else canvas.size_of(ax)[0]
    columns = max(int(across / (0.6 * _NOTE_FONT)), 20)
    notes = [line for note in canvas.legible(graph.notes) for line in textwrap.wrap(note, columns)]
    if ax is None:
        below = 1.4 * _NOTE_FONT * len(notes)
        ax = canvas.new_figure(least[0] + canvas.BAR_ROOM + 30, least[1] + below + 30).subplots()
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.set_xlabel("\n".join(notes), fontsize=_NOTE_FONT, **LITERAL)
    canvas.add_bar(colours, effects, ax, length=2.5 * INCH).set_label("effect", **LITERAL)
    if engine := ax.figure.get_layout_engine():  # Text is sized for the room that this leaves.
        engine.execute(ax.figure.figure)
    zoom = min(*np.divide(canvas.size_of(ax), size), 1.25)
    centre, half = np.divide(layout.size, 2), np.divide(canvas.size_of(ax), 2 * zoom)
    xlim, ylim = zip(centre - half, centre + half, strict=True)
    ax.set(xlim=xlim, ylim=ylim)

    for node, ((x, y), (width, height)) in layout.boxes.items():
        corner, style = (x - width / 2, y - height / 2), "round,pad=0,rounding_size=3"
        look: Any = dict(facecolor="0.96", edgecolor="0.35", linewidth=0.6 * zoom, zorder=2)
        ax.add_patch(FancyBboxPatch(corner, width, height, style, **look))
        font = dict(fontsize=max(_FONT * zoom, 1), color="black", **LITERAL)
        ax.text(x, y, labels[node], ha="center", va="center_baseline", **font)
    special = [None, *canvas.NOT_FINITE.values()]
    arrows = zip(layout.curves, widths, effects, canvas.kinds_of(effects), strict=True)
    for curve, width, effect, kind in reversed(list(arrows)):  # The strongest lie on top.
        ax.add_artist(_arrow(curve, width, special[kind] or colours.to_rgba(effect), zoom))
    return ax


def _transposed(layout: Placement) -> Placement:
    """Turns depth to the right, with the first slot of each layer at the top."""
    height, width = layout.size
    boxes = {node: ((y, height - x), size[::-1]) for node, ((x, y), size) in layout.boxes.items()}
    curves = [[(y, height - x) for x, y in curve] for curve in layout.curves]
    return Placement(boxes, curves, (width, height))


def _arrow(curve: Any, width: float, colour: Any, zoom: float) -> FancyArrowPatch:
    # A weak edge is nearly white, so each has an outline.
    outline = Stroke(linewidth=(width + 0.6) * zoom, foreground=np.multiply(to_rgb(colour), 0.6))
    return FancyArrowPatch(
        path=Path(curve, [Path.MOVETO] + [Path.CURVE4] * (len(curve) - 1)),
        arrowstyle=f"-|>,head_length={4.2 - 0.4 * width},head_width={1.9 - 0.1 * width}",
        mutation_scale=zoom,
        linewidth=width * zoom,
        color=colour,
        joinstyle="miter",
        capstyle="butt",
        path_effects=[outline, Normal()],
        zorder=1,
    )
