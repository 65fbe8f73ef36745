"""Turns arrays, labels and axes, as people give them, into what the pictures take."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from .._base import NEEDS_VALUES, UsageError

Floats = NDArray[np.float64]


def checked_numbers(x: Any, name: str) -> Floats:
    """`x` as float64 on the host. What a masked array hides is NaN."""
    _check_concrete(x, name)
    if isinstance(x, Mapping):
        raise UsageError(f"`{name}` is a dict with the keys {list(x)!r:.80}. Pass one entry.")
    try:
        array = np.asarray(x)
    except NEEDS_VALUES:
        raise _traced(name) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"`{name}` must be an array of real numbers: {error}") from None
    if array.dtype.kind == "c":
        raise UsageError(f"`{name}` is complex. Draw its `.real`, its `.imag` or its `abs`.")
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise UsageError(f"`{name}` must be an array of real numbers, but got {x!r:.60}.")
    return np.where(np.ma.getmask(x), np.nan, array.astype(np.float64))


def checked_grid(x: Any, name: str, layout: str, most: int) -> Floats:
    """`x` with from 2 to `most` axes. Leading axes of size 1 are added or dropped to get there."""
    array = checked_numbers(x, name)
    shape = array.shape
    if not array.size:
        raise UsageError(f"`{name}` has shape {shape}, so it is empty. Check how it was indexed.")
    if not shape:
        raise UsageError(f"`{name}` is one number, but must be {layout}. Index fewer of its axes.")
    leading = [n for n in shape[:-2] if n != 1]
    if len(leading) > most - 2:
        extra = len(shape) - 2
        axes = 0 if extra == 1 else tuple(range(extra))
        raise UsageError(
            f"`{name}` has shape {shape}, but must be {layout}. Index the other axes, such as a "
            f"batch, as in `{name}[{', '.join('0' * extra)}]`, or pool them: `{name}.mean({axes})`."
        )
    return np.atleast_2d(array.reshape(*leading, *shape[-2:]))


def checked_labels(
    labels: Any, name: str, count: int, what: str, or_count: int | None = None
) -> list[str] | None:
    """A string for each of `count` positions, or of `or_count`."""
    if labels is None:
        return None
    _check_concrete(labels, name)
    is_scalar = getattr(labels, "ndim", 1) == 0 or isinstance(labels, str | bytes)
    if is_scalar or isinstance(labels, Set) or not isinstance(labels, Iterable):
        raise UsageError(
            f"`{name}` must be a list with a label for each of the {count} {what}, but got "
            f"{labels!r:.60}."
        )
    items = list(np.asarray(labels) if isinstance(labels, jax.Array) else labels)
    is_nested = any(isinstance(item, list) or getattr(item, "ndim", 0) > 0 for item in items)
    if is_nested and len(items) == 1:
        return checked_labels(items[0], name, count, what, or_count)  # A batch of one.
    if is_nested:
        raise UsageError(f"`{name}` has more than one axis. Pass one row, as in `{name}[0]`.")
    if len(items) not in (count, or_count):
        other = "" if or_count in (None, count) else f" and {or_count} queries"
        raise UsageError(
            f"`{name}` has {len(items)} labels, but there are {count} {what}{other}. Give one for "
            "each."
        )
    return [_label(item, name) for item in items]


def checked_axes(ax: Any, count: int) -> list[Any] | None:
    """The user's axes, one for each of `count` panels."""
    from matplotlib.axes import Axes

    if ax is None:
        return None
    panels = list(np.asarray(ax, dtype=object).flat)
    if not all(isinstance(panel, Axes) for panel in panels):
        raise UsageError(f"`ax` must be matplotlib axes, as from `plt.subplots`, not {ax!r:.60}.")
    if len(panels) != count:
        cure = "Pass one, as in `ax[0]`." if count == 1 else "Pass as many, or draw `pattern[0]`."
        raise UsageError(f"`ax` holds {len(panels)} axes, but the picture needs {count}. {cure}")
    return panels


def _label(item: Any, name: str) -> str:
    _check_concrete(item, name)
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    if isinstance(item, float) or jnp.issubdtype(getattr(item, "dtype", int), jnp.floating):
        return f"{float(item):.7g}"
    return str(item)


def _check_concrete(x: Any, name: str) -> None:
    if isinstance(x, jax.core.Tracer):
        raise _traced(name)
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        raise UsageError(
            f"Other processes hold parts of `{name}`. Gather it in all of them first, with "
            "`jax.experimental.multihost_utils.process_allgather`."
        )


def _traced(name: str) -> UsageError:
    return UsageError(
        f"`{name}` is traced, so it has no values to draw. Return it from `jit`, `vmap` or `grad`, "
        "and draw it outside."
    )
