"""Draws arrays as grids of cells, for `heatmap` and `attention`."""

import copy
import itertools
import math
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.font_manager import FontProperties
from matplotlib.image import AxesImage

from . import canvas
from .canvas import INCH, LITERAL
from .inputs import Floats

_CELL = 22.0
_SMALLEST_FONT = 5.0
_LINE = 1.15  # The room for a label that lies across its axis, in units of the font size.


class Side(NamedTuple):
    """The columns or the rows of a grid."""

    size: int
    title: str | None = None
    labels: list[str] | None = None


def draw(stack: Floats, x: Side, y: Side, given: list[Any] | None, is_signed: bool) -> list[Any]:
    """Draws each `[rows, columns]` of the stack on its own axes, all on one scale."""
    x, y = (side._replace(labels=side.labels and canvas.legible(side.labels)) for side in (x, y))
    if given:  # Labels and the colour bar will take some of their room.
        panels, cax = given, None
        lengths = [0.75 * min(sizes) for sizes in zip(*map(canvas.size_of, given), strict=True)]
    else:
        lengths = [_length(side, len(stack)) for side in (x, y)]
        panels, cax = _new_panels(len(stack), x, y, lengths)

    scale = canvas.scale_of(stack, is_signed)
    colours = canvas.DIVERGING if is_signed else canvas.SEQUENTIAL
    for i, (ax, values) in enumerate(zip(panels, stack, strict=True)):
        image = _add_cells(ax, values, colours, scale)
        if (kinds := canvas.kinds_of(values)).any():
            marks = ListedColormap(["none", *canvas.NOT_FINITE.values()])
            _add_cells(ax, kinds, marks, Normalize(-0.5, marks.N - 0.5))
        ax.set(xlim=(-0.5, x.size - 0.5), ylim=(y.size - 0.5, -0.5))
        ax.grid(False)
        _label(ax.xaxis, x, lengths[0])
        _label(ax.yaxis, y, lengths[1])
        if len(stack) > 1:
            ax.set_title(f"pattern[{i}]", fontsize="medium", **LITERAL)
        if cax is None or i == 0:
            canvas.add_bar(image, stack if cax else values, ax, cax, 4 * INCH)
    if cax:
        for i, ax in enumerate(panels):  # Only the outer panels keep their labels.
            columns = ax.get_gridspec().ncols - 1
            if i % columns:
                ax.set_ylabel("")
                ax.tick_params(labelleft=False)
            if i + columns < len(panels):
                ax.set_xlabel("")
                ax.tick_params(labelbottom=False)
    return panels


def _length(side: Side, panels: int) -> float:
    """The length of a side in a new figure. It grows past the usual to show every label."""
    columns = math.ceil(math.sqrt(panels))
    usual = np.clip(side.size * _CELL, 0.9 * INCH, (5 if panels == 1 else 2) * INCH)
    needed = side.size * 7 * _LINE if side.labels else 0
    return max(usual, min(needed, 17 * INCH / columns))


def _font_size(axis: str, side: Side, length: float) -> float:
    usual = FontProperties(size=mpl.rcParams[f"{axis}tick.labelsize"]).get_size_in_points()
    fitting = length / side.size / _LINE
    if not side.labels:
        return usual
    return min(usual, fitting if fitting >= _SMALLEST_FONT else 7)  # Else some labels are skipped.


def _stands(side: Side, length: float) -> bool:
    """Whether the labels of the columns are too wide to lie side by side."""
    size = _font_size("x", side, length)
    return (
        (canvas.width_of(side.labels) + 0.5) * size > length / side.size if side.labels else False
    )


def _new_panels(count: int, x: Side, y: Side, lengths: list[float]) -> tuple[list[Any], Any]:
    """The axes of a new figure, and if there are several, those of their one colour bar."""
    left = canvas.width_of(y.labels or [str(y.size)]) * _font_size("y", y, lengths[1])
    tall = canvas.width_of(x.labels) if x.labels and _stands(x, lengths[0]) else 1
    below = tall * _font_size("x", x, lengths[0])
    columns = math.ceil(math.sqrt(count))
    rows, space = math.ceil(count / columns), 24 * (count > 1)
    figure = canvas.new_figure(
        columns * (lengths[0] + space) + left + 48 + canvas.BAR_ROOM,
        rows * (lengths[1] + 1.3 * space) + below + 52,
    )
    if count == 1:
        return [figure.subplots()], None
    ratios = [lengths[0]] * columns + [canvas.BAR_WIDTH]
    grid = figure.add_gridspec(rows, columns + 1, width_ratios=ratios)
    panels = [figure.add_subplot(grid[divmod(i, columns)]) for i in range(count)]
    return panels, figure.add_subplot(grid[0, -1])


def _label(axis: Any, side: Side, length: float) -> None:
    is_x = axis.axis_name == "x"
    if side.title is not None:
        lines = (line and canvas.legible([line])[0] for line in side.title.split("\n"))
        axis.set_label_text("\n".join(lines), **LITERAL)
    if side.labels:
        stands = is_x and _stands(side, length)
        size = _font_size(axis.axis_name, side, length)
        axis.set_tick_params(labelsize=size, labelrotation=90 * stands)
        room = canvas.width_of(side.labels) if is_x and not stands else 0.95
    else:
        room = canvas.width_of([str(side.size)]) + 0.6 if is_x else 1.6
    # The index of a lone row says nothing.
    is_bare = side.size == 1 and not (is_x or side.labels)
    axis.set_major_locator(ticker.NullLocator() if is_bare else _Positions(side.size, room))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(canvas.Literal(side.labels))


class _Positions(ticker.Locator):
    """Every position in view, or every 2nd, 5th, 10th and so on if their labels would overlap."""

    def __init__(self, size: int, room: float) -> None:
        self.size, self.room = size, room  # `room` is one label's, in units of the font size.

    def __call__(self) -> list[float]:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        length = max(canvas.size_of(axis.axes)[axis.axis_name == "y"], 1)
        needed = (
            self.room * axis.get_major_ticks(1)[0].label1.get_fontsize() * (high - low) / length
        )
        steps = (step * 10**power for power in itertools.count() for step in (1, 2, 5))
        step = next(step for step in steps if step >= needed)
        first = max(math.ceil(low / step), 0) * step
        return list(range(first, min(math.floor(high) + 1, self.size), step))


def _add_cells(ax: Any, values: Any, colours: Any, scale: Normalize) -> AxesImage:
    image = _Cells(ax, cmap=colours, norm=scale, interpolation="nearest", origin="upper")
    image.set_data(values)
    image.set_extent((-0.5, values.shape[1] - 0.5, values.shape[0] - 0.5, -0.5))
    image.set_clip_path(ax.patch)
    return ax.add_image(image)


class _Cells(AxesImage):
    """An image in which cells that share a pixel show the largest of them in absolute value.

    Matplotlib would show any one of them or their mean, and so hide a lone neuron or a NaN.
    """

    def make_image(self, renderer: Any, magnification: float = 1.0, unsampled: bool = False) -> Any:
        corners = self.axes.transData.transform([(0, 0), (1, 1)])
        pixels = np.abs(corners[1] - corners[0])[::-1] * magnification  # Of one cell.
        if unsampled or pixels.min() >= 1:
            return super().make_image(renderer, magnification, unsampled)
        masked: Any = self.get_array()
        values = np.ma.filled(masked, 0)
        for axis, size in enumerate(values.shape):
            if pixels[axis] < 1:
                # Two pixels, since the frame covers one at each end. The last block takes the rest.
                block = min(math.ceil(2 / pixels[axis]), size)
                starts = np.arange(size // block) * block
                low, high = (f.reduceat(values, starts, axis) for f in (np.minimum, np.maximum))
                counts = np.diff(starts, append=size)
                values = np.repeat(np.where(high >= -low, high, low), counts, axis)
        pooled = copy.copy(self)
        pooled.set_data(values)
        return AxesImage.make_image(pooled, renderer, magnification)
