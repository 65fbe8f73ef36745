"""Sums, means, variances and covariances."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import UsageError, pytree
from .._runtime import Misfit
from .statistic import Axes, BuiltIn, Shape, Statistic, check_real
from .totals import Count, Total, counted


def sum(name: str, *, axes: Axes, where: str | None = None) -> Statistic:
    """The sum. That of integers or booleans is exact, and is NumPy's int64 if JAX's cannot hold it.

    >>> fired = jh.stats.sum("h", axes=0)
    >>> jh.accumulate(lambda x: jh.sow(x > 0, "h"), [jnp.arange(3), jnp.ones(4)], {"n": fired})
    {'n': Array(6, dtype=int32)}
    """
    return _Sum(name, axes, where)


def mean(name: str, *, axes: Axes, where: str | None = None) -> Statistic:
    """The mean, in at least 32 bits. Every element has the same weight, whatever its batch.

    >>> average = jh.stats.mean("h", axes=0)
    >>> jh.accumulate(lambda x: jh.sow(x, "h"), [jnp.zeros(3), jnp.ones(1)], {"mean": average})
    {'mean': Array(0.25, dtype=float32)}
    """
    return _Mean(name, axes, where)


def variance(name: str, *, axes: Axes, where: str | None = None, ddof: float = 0) -> Statistic:
    """The variance: the sum of squares about the mean, over the count less `ddof`.

    >>> spread = jh.stats.variance("h", axes=())
    >>> jh.accumulate(lambda x: jh.sow(x, "h"), [999.0, 1001.0], {"variance": spread})
    {'variance': Array(1., dtype=float32)}
    """
    return _Variance(name, axes, where, ddof=_checked_ddof(ddof))


def covariance(name: str, *, axes: Axes, where: str | None = None, ddof: float = 0) -> Statistic:
    """The covariance `[..., n, n]` over the last axis. Its diagonal is what `variance` gives.

    >>> batches = [jnp.array([[1.0, -2.0]]), jnp.array([[-1.0, 2.0]])]
    >>> both = {"covariance": jh.stats.covariance("h", axes=0)}
    >>> jh.accumulate(lambda x: jh.sow(x, "h"), batches, both)["covariance"].tolist()
    [[1.0, -2.0], [-2.0, 4.0]]
    """
    return _Covariance(name, axes, where, ddof=_checked_ddof(ddof))


def _checked_ddof(ddof: Any) -> float:
    if not isinstance(ddof, numbers.Real) or not 0 <= float(ddof) < math.inf:
        raise UsageError(f"`ddof` is a number that is not negative, but got {ddof!r:.60}.")
    return float(ddof)


def _inexact(dtype: Any) -> Any:
    """The dtype to compute in."""
    if not (dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)):
        check_real(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    return jax.dtypes.canonicalize_dtype(float)


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    """NaN where nothing counts."""
    with np.errstate(invalid="ignore"):
        return total / np.where(count > 0, count, np.nan)


class _Sum(BuiltIn):
    def start(self, shape: Shape, dtype: Any) -> Count | Total:
        wide = _inexact(dtype)
        return (
            Total.zeros(shape, wide) if jnp.issubdtype(dtype, jnp.inexact) else Count.zeros(shape)
        )

    def update(self, state: Any, x: jax.Array, axes: Shape, where: jax.Array) -> Count | Total:
        x = jnp.where(where, x, jnp.zeros((), x.dtype))
        if isinstance(state, Count):
            return state.plus(x, axes)
        return state.plus(x.astype(state.value.dtype).sum(axes))

    def finish(self, state: Count | Total) -> Any:
        if isinstance(state, Count):
            return state.result()
        return jnp.asarray(state.on_host().astype(state.value.dtype))


class _Mean(_Sum):
    def start(self, shape: Shape, dtype: Any) -> Any:
        return super().start(shape, dtype), Count.zeros(shape)

    def update(self, state: Any, x: jax.Array, axes: Shape, where: jax.Array) -> Any:
        return super().update(state[0], x, axes, where), counted(state[1], where, x.shape, axes)

    def finish(self, state: Any) -> jax.Array:
        total, count = state
        dtype = total.value.dtype if isinstance(total, Total) else _inexact(np.dtype(int))
        return jnp.asarray(_ratio(total.on_host(), count.on_host()).astype(dtype))


@pytree
class _Moments:
    """Sums of the differences from `centre`, and of their products.

    The centre follows the mean, so that no large squares cancel. The sums are moved along with it
    exactly, so its own rounding does no harm.
    """

    count: Count
    centre: Any
    first: Any
    second: Total


class _Variance(BuiltIn):
    def _times(self, a: Any, b: Any) -> Any:
        return a * b

    def _squares(self, x: jax.Array, axes: Shape) -> jax.Array:
        return (x * x).sum(axes)

    def start(self, shape: Shape, dtype: Any) -> _Moments:
        check_real(dtype)
        zeros = np.zeros(shape, _inexact(dtype))
        second = Total.zeros(np.shape(self._times(zeros, zeros)), zeros.dtype)
        return _Moments(Count.zeros(shape), zeros, zeros, second)

    def update(self, state: _Moments, x: jax.Array, axes: Shape, where: jax.Array) -> _Moments:
        dtype, count = state.centre.dtype, counted(state.count, where, x.shape, axes)

        def differences(centre: jax.Array) -> jax.Array:
            low, centre = x, jnp.expand_dims(centre, axes)
            if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4:
                high = x >> 12 << 12  # The dtype holds each part exactly, and not the whole.
                low, centre = x - high, centre - high.astype(dtype)
            return jnp.where(where, low.astype(dtype) - centre, 0)

        excess = state.first + differences(state.centre).sum(axes)
        centre = state.centre + excess / jnp.maximum(count.rounded(dtype), 1)
        new, shift = differences(centre), centre - state.centre
        first = state.first - state.count.rounded(dtype) * shift
        moved = -self._times(shift, state.first) - self._times(first, shift)
        second = state.second.plus(self._squares(new, axes) + moved)
        return _Moments(count, centre, first + new.sum(axes), second)

    def finish(self, state: _Moments) -> jax.Array:
        count, first = state.count.on_host(), state.first.astype(np.float64)
        with np.errstate(invalid="ignore"):
            squares = state.second.on_host() - self._times(first, _ratio(first, count))
        spare = self._times(count - self.settings["ddof"], np.ones_like(count))
        return jnp.asarray(self._tidied(_ratio(squares, spare)).astype(state.centre.dtype))

    def _tidied(self, result: np.ndarray) -> np.ndarray:
        return np.maximum(result, 0)


class _Covariance(_Variance):
    def _times(self, a: Any, b: Any) -> Any:
        return a[..., :, None] * b[..., None, :]

    def _squares(self, x: jax.Array, axes: Shape) -> jax.Array:
        kept = tuple(axis for axis in range(x.ndim - 1) if axis not in axes)
        return jax.lax.dot_general(x, x, ((axes, axes), (kept, kept)), precision="highest")

    def start(self, shape: Shape, dtype: Any) -> _Moments:
        if not shape:
            raise Misfit(_LAST_AXIS)
        return super().start(shape, dtype)

    def update(self, state: _Moments, x: jax.Array, axes: Shape, where: jax.Array) -> _Moments:
        if x.ndim - 1 in axes:
            raise Misfit(_LAST_AXIS)
        if where.shape[-1] != 1:
            raise Misfit(
                "`where` must pick whole vectors, so its last axis has size 1. Sow "
                "`mask[..., None]`."
            )
        return super().update(state, x, axes, where)

    def _tidied(self, result: np.ndarray) -> np.ndarray:
        return (result + result.swapaxes(-1, -2)) / 2


_LAST_AXIS = "a covariance is over the last axis, so there must be one, and `axes` cannot hold it."
