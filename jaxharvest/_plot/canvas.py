"""What all pictures share: figures, colour scales, and text that is never read as mathematics."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.colors import Normalize
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path

from .inputs import Floats

INCH = 72.0  # Lengths are in points.
BAR_WIDTH, BAR_ROOM = 9.0, 70.0  # A colour bar alone, and with its labels.
DIVERGING, SEQUENTIAL = "RdBu", "Blues"
NOT_FINITE = {"inf": "#00b050", "-inf": "#ffb000", "NaN": "#606060"}  # On neither scale.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> Any:
    from matplotlib import pyplot

    # A constrained layout with a colour bar would make the user's `tight_layout()` raise.
    return pyplot.figure(figsize=(width / INCH, height / INCH), layout="tight")


def size_of(ax: Any) -> tuple[float, float]:
    return ax.bbox.width * INCH / ax.figure.dpi, ax.bbox.height * INCH / ax.figure.dpi


def scale_of(values: Floats, is_signed: bool) -> Normalize:
    limit = float(np.abs(values).max(where=np.isfinite(values), initial=0)) or 1.0
    return Normalize(-limit if is_signed else 0.0, limit)


def kinds_of(values: Floats) -> Any:
    """For each value, its place in `NOT_FINITE` counted from 1, or 0 if it is finite."""
    return np.select([values == np.inf, values == -np.inf, np.isnan(values)], [1, 2, 3])


def add_bar(colours: Any, values: Floats, ax: Any, cax: Any = None, length: float = np.inf) -> Any:
    """Adds a colour bar of at most this length, and under it a key to NaN and infinities."""
    width, height = size_of(ax)
    length = min(length, height)
    beside = dict(fraction=min(0.15, 1.5 * BAR_WIDTH / width), pad=min(0.05, 10 / width))
    shape = {} if cax else dict(beside, shrink=length / height, aspect=length / BAR_WIDTH)
    bar = ax.figure.colorbar(colours, ax=ax, cax=cax, format=Literal(), **shape)
    bar.outline.set_linewidth(0.5)
    kinds = list(NOT_FINITE.items())
    if present := [kinds[kind - 1] for kind in np.unique(kinds_of(values)) if kind]:
        legend = bar.ax.legend(
            handles=[Patch(color=colour, label=name) for name, colour in present],
            loc="upper left",
            bbox_to_anchor=(0, 0),
            frameon=False,
            fontsize="small",
            handlelength=1,
            borderpad=0,
            borderaxespad=0,
            title=" ",  # Clears the bar's lowest label.
            title_fontsize=4,
        )
        for text in [*legend.get_texts(), legend.get_title()]:
            text.set(**LITERAL)
    return bar


def legible(texts: Iterable[str]) -> list[str]:
    """Shows blank texts, and escapes as Python does the characters that the fonts cannot draw."""
    families = (font_manager.FontProperties(family=[x]) for x in mpl.rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]

    def shown(c: str) -> str:
        is_drawn = c.isprintable() and any(font.get_char_index(ord(c)) for font in fonts)
        return c if is_drawn else c.encode("unicode_escape").decode()

    space = "\N{OPEN BOX}" if len(shown("\N{OPEN BOX}")) == 1 else r"\x20"
    marked = (text if text.strip() else text.replace(" ", space) or "''" for text in texts)
    return ["".join(map(shown, text)) for text in marked]


def width_of(texts: Iterable[str]) -> float:
    """The width of the widest text, in units of the font size. Only the longest are measured."""
    font = font_manager.FontProperties(size=10)
    longest = sorted(texts, key=len)[-32:]
    return max(text_to_path.get_text_width_height_descent(x, font, False)[0] for x in longest) / 10


class Literal(ticker.Formatter):
    """Writes these labels at whole positions, or else numbers, as plain text.

    Matplotlib makes new ticks whenever it needs them, with the settings of `rcParams`. It always
    formats them before it draws them, so this is where mathematics is turned off.
    """

    def __init__(self, labels: Sequence[str] | None = None) -> None:
        self.labels = labels

    def __call__(self, x: float, pos: int | None = None) -> str:
        if self.labels is None:
            return self.fix_minus(f"{x:.0f}" if x % 1 == 0 and 0 < abs(x) < 1e7 else f"{x + 0.0:g}")
        return self.labels[round(x)] if 0 <= round(x) < len(self.labels) else ""

    def format_ticks(self, values: Any) -> list[str]:
        own: Any = self.axis
        shared = getattr(own.axes, f"get_shared_{own.axis_name}_axes")()
        for ax in shared.get_siblings(own.axes):
            for tick in getattr(ax, f"{own.axis_name}axis").get_major_ticks(len(values)):
                for label in tick.label1, tick.label2:
                    if label.get_parse_math() or label.get_usetex():
                        label.set(**LITERAL)
        return super().format_ticks(values)
