"""What `cdf` needs of a function of one number: whether it rises, and where it passes a value.

The inversion proves that the function is monotone. Its values on a grid then show which way.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._base import UsageError
from .._inverse import inwards, is_monotone, reusing_loops
from .bijection import Bijection

_SIZES = np.concatenate([np.geomspace(2.0**-20, 2.0**20, 121), np.linspace(0, 10, 81)])
_HALVINGS = 64


def direction(bijection: Bijection, low: Any = -np.inf, high: Any = np.inf) -> Any:
    """1 if the function rises between two bounds, and -1 if it falls, for each of a batch.

    If neither can be proved, that is an error, or NaN if it is traced.
    """
    static = bijection.static
    if static.x_shape or static.y_shape:
        raise UsageError(
            f"`sign`, `cdf` and `icdf` need a function of one number, but the events of "
            f"{static.name} have the shape {static.x_shape}. If it is elementwise, pass a scalar "
            "example."
        )

    def event(one: Bijection, _: Any) -> Any:
        xs = _grid(one, low, high)
        return jnp.where(is_monotone(one.f, xs[0], xs[-1], one.options), _sign(one, xs), jnp.nan)

    sign = bijection.over_events(event, 0.0, ())
    failure = (
        f"`sign`, `cdf` and `icdf` need a monotone function, but {static.name} may both rise "
        "and fall. Pass a `domain` on which it does only one."
    )
    if not isinstance(sign, jax.core.Tracer) and jnp.isnan(sign).any():
        raise UsageError(failure)
    _jax.check_under_checkify(~jnp.isnan(sign).any(), failure)
    return sign


def crossing(bijection: Bijection, y: Any, low: Any, high: Any) -> Any:
    """The `x` between two bounds at which the function passes `y`, even if it never takes it."""

    def event(one: Bijection, y: Any) -> Any:
        xs = _grid(one, low, high)
        xs = jnp.where(_sign(one, xs) > 0, xs, xs[::-1])
        # The grid's ends stand for all that lies beyond them.
        last = jnp.where(one.forward(xs[1:-1]) <= y, jnp.arange(1, len(xs) - 1), 0).max()

        def halve(_: Any, ends: tuple[Any, Any]) -> tuple[Any, Any]:
            middle = ends[0] / 2 + ends[1] / 2
            below = one.forward(middle) <= y
            return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

        inside = lax.fori_loop(0, _HALVINGS, halve, (xs[last], xs[last + 1]))[0]
        x = jnp.where(last == 0, xs[0], jnp.where(last == len(xs) - 2, xs[-1], inside))
        return jnp.where(jnp.isnan(y), jnp.nan, x)

    def search(ys: list[Any]) -> Any:
        return lax.stop_gradient(bijection.over_events(event, ys[0], ()))

    return reusing_loops(None, search, [lax.stop_gradient(jnp.asarray(y))])


def _grid(one: Bijection, low: Any, high: Any) -> Any:
    """Points in rising order, from one end of the domain to the other, which may be infinite."""
    least, most = one.domain
    low = low if least is None else jnp.maximum(low, least)
    high = high if most is None else jnp.minimum(high, most)
    sizes = np.minimum(_SIZES, float(jnp.finfo(one.static.dtype).max))
    low, high = (lax.stop_gradient(jnp.asarray(end, one.static.dtype)) for end in (low, high))
    xs = jnp.concatenate([-sizes, sizes, low + sizes, high - sizes]).astype(one.static.dtype)
    xs = jnp.sort(jnp.clip(jnp.where(jnp.isfinite(xs), xs, 0), *inwards(low, high)))
    return jnp.hstack([low, xs, high])


def _sign(one: Bijection, xs: Any) -> Any:
    """Which way a monotone function goes on a grid. NaN if it has no inverse anywhere."""
    xs = xs[1:-1]  # It may jump at an end.
    ys = lax.stop_gradient(one.forward(xs))
    # Where the function overflows or drowns in rounding, its values say nothing of its order.
    back, _, ok = lax.stop_gradient(one.solve(ys))
    sound = ok & jnp.isfinite(ys) & (jnp.abs(back - xs) <= jnp.abs(xs) / 64)
    sign = jnp.sign(ys[::-1][jnp.argmax(sound[::-1])] - ys[jnp.argmax(sound)])
    return jnp.where(sound.any() & (sign != 0), sign, jnp.nan)
