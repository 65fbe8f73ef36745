"""The `domain` option: bounds that the plan may rely on, and that each run checks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._base import UsageError
from ..._jax import Aval
from ..graph.graph import Var, is_float
from .bounds import declare


class Domain:
    """For each input, its lower and its upper bound. Each is None, a NumPy array or a tracer."""

    def __init__(self, avals: Sequence[Aval], lows: Sequence[Any], highs: Sequence[Any]) -> None:
        self._avals = avals
        self._bounds = [
            (_bound(low, aval, -np.inf), _bound(high, aval, np.inf))
            for aval, low, high in zip(avals, lows, highs, strict=True)
        ]
        for low, high in self._bounds:
            are_constant = isinstance(low, np.ndarray) and isinstance(high, np.ndarray)
            if are_constant and not (low < high if is_float(low) else low <= high).all():
                raise UsageError(
                    "In `domain=(low, high)`, each `low` must be less than its `high`."
                )

    def __bool__(self) -> bool:
        return any(bound is not None for pair in self._bounds for bound in pair)

    def declare(self, inputs: Sequence[Var]) -> None:
        for var, pair in zip(inputs, self._bounds, strict=True):
            if any(isinstance(bound, np.ndarray) for bound in pair):
                sides = zip(pair, (-np.inf, np.inf), strict=True)
                declare(var, *(b if isinstance(b, np.ndarray) else end for b, end in sides))
            traced = {i: b for i, b in enumerate(pair) if isinstance(b, jax.core.Tracer)}
            var.facts[traced_bounds] = traced

    def contains(self, xs: Sequence[Any]) -> Any:
        checks = [
            jnp.all(compare(x, bound))
            for x, pair in zip(xs, self._bounds, strict=True)
            for compare, bound in zip((jnp.greater_equal, jnp.less_equal), pair, strict=True)
            if bound is not None
        ]
        return functools.reduce(jnp.logical_and, checks)

    def nearest(self, xs: Sequence[Any]) -> list[Any]:
        """The closest point of the domain, with the derivatives of `xs`."""

        def clipped(x: Any, low: Any, high: Any) -> Any:
            if low is None and high is None:
                return x
            inside = lax.stop_gradient(jnp.clip(x, low, high)).astype(x.dtype)
            return inside + (x - lax.stop_gradient(x)) if is_float(x) else inside

        return [clipped(x, *pair) for x, pair in zip(xs, self._bounds, strict=True)]

    def point(self) -> list[Any]:
        """A valid input, to put in place of an invalid one: 0.5, or else well inside the bounds."""

        def inside(aval: Aval, low: Any, high: Any) -> Any:
            if not is_float(aval) or (low is None and high is None):
                return 0.5
            low, high = -np.inf if low is None else low, np.inf if high is None else high
            margin = jnp.minimum((high - low) / 2, 0.5)
            return lax.stop_gradient(jnp.clip(0.5, low + margin, high - margin)).astype(aval.dtype)

        return [inside(aval, *pair) for aval, pair in zip(self._avals, self._bounds, strict=True)]


def traced_bounds(var: Var) -> dict[int, Any]:
    """An input's lower (0) and upper (1) bound, if traced. Only a search can make use of those."""
    if var.outer and var.is_copy:
        return traced_bounds(var.outer)
    return var.facts.get(traced_bounds, {})


def _bound(value: Any, aval: Aval, unbounded: float) -> Any:
    """A bound in the precision of its input, which is where inputs are compared with it."""
    if value is None:
        return None
    try:
        traced = isinstance(value, jax.core.Tracer)
        bound = value if traced else np.asarray(value, float)
        fits = np.broadcast_shapes(bound.shape, aval.shape) == aval.shape
    except (TypeError, ValueError):
        fits = False
    if not fits or not (traced or not np.isnan(bound).any()):
        raise UsageError(
            f"A bound in `domain` must be a number, or an array that broadcasts to the input's "
            f"shape {aval.shape}, not {value!r:.60}."
        )
    if not traced and (bound == unbounded).all():
        return None
    if not traced and jnp.issubdtype(aval.dtype, jnp.integer):  # A float32 would round them.
        whole, info = np.ceil(bound) if unbounded < 0 else np.floor(bound), jnp.iinfo(aval.dtype)
        with np.errstate(invalid="ignore"):
            whole = np.maximum(whole, info.min)
            return np.where(whole >= info.max, aval.dtype.type(info.max), whole.astype(aval.dtype))
    with np.errstate(over="ignore"):
        return bound.astype(aval.dtype) if is_float(aval) else bound
