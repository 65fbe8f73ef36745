"""Elementwise operations, reductions and sorts.

At a kink or a tie, each has the derivative that PyTorch chooses.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..tensors import TensorLayout
from .table import RULES, aten, rewrite, rule


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


rule(aten.add)(lambda out, x, y, alpha=1: x + _scaled(y, alpha))
rule(aten.sub)(lambda out, x, y, alpha=1: x - _scaled(y, alpha))
rule(aten.rsub)(lambda out, x, y, alpha=1: y - _scaled(x, alpha))
rule(aten.mul)(lambda out, x, y: x * y)
rule(aten.silu)(lambda out, x: x * lax.logistic(x))
rule(aten.leaky_relu)(lambda out, x, slope: jnp.where(x > 0, x, x * slope))
rule(aten.hardtanh)(lambda out, x, a, b: jnp.where(x <= a, a, jnp.where(x >= b, b, x)))
rule(aten.softplus)(
    lambda out, x, beta, limit: jnp.where(x * beta > limit, x, jax.nn.softplus(x * beta) / beta)
)


def _computed_once(f: Callable[[Any], Any], out: TensorLayout, x: Any) -> Any:
    """XLA would compute a rotary table again for each layer, head and example, but not a quotient.

    It cannot tell that the divisor is 1 wherever `f` is not NaN.
    """
    return f(x) / (0 * lax.stop_gradient(x) + 1)


rule(aten.sin)(functools.partial(_computed_once, jnp.sin))
rule(aten.cos)(functools.partial(_computed_once, jnp.cos))


@rule(aten.abs)
def _abs(out: TensorLayout, x: Any) -> Any:
    return jnp.where(x == 0, 0, abs(x)) if out.dtype.is_floating_point else abs(x)


@rule(aten.clamp)
def _clamp(out: TensorLayout, x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else jnp.where((x < low) | (low != low), low, x)
    return x if high is None else jnp.where((x > high) | (high != high), high, x)


rule(aten.clamp_min)(lambda out, x, low: _clamp(out, x, low, None))
rule(aten.clamp_max)(lambda out, x, high: _clamp(out, x, None, high))


@rule(aten.div)
def _divide(out: TensorLayout, x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return lax.stop_gradient(x // y)
    if out.dtype.is_floating_point:
        return jnp.trunc(x / y)
    return lax.div(*jnp.broadcast_arrays(*(jnp.asarray(z, jnp.result_type(x, y)) for z in (x, y))))


rule(aten.floor_divide)(lambda out, x, y: _divide(out, x, y, "floor"))


@rule(aten.pow)
def _power(out: TensorLayout, x: Any, y: Any) -> Any:
    return x ** (int(y) if isinstance(y, float) and y.is_integer() and abs(y) < 64 else y)


# Reductions


def _axes(x: Any, dim: Any) -> Any:
    """No axes mean all of them, and a tensor without axes acts as if it had one."""
    return None if dim is None or dim == () or not x.ndim else dim


def _reduction(f: Callable[..., Any]) -> Any:
    def reduce(out: TensorLayout, x: Any, dim: Any = None, *_: Any, **__: Any) -> Any:
        return f(x, _axes(x, dim)).reshape(out.shape)

    return reduce


for _name in ("sum", "prod", "mean", "argmax", "argmin", "amax", "amin"):
    RULES[getattr(aten, _name)] = _reduction(getattr(jnp, _name))
rule(aten.max.default)(_reduction(jnp.max))
rule(aten.min.default)(_reduction(jnp.min))
rule(aten.any.default, aten.any.dim)(_reduction(jnp.any))
rule(aten.all.default, aten.all.dim)(_reduction(jnp.all))
rule(aten.any.dims)(lambda out, x, dim, _: x.any(dim if x.ndim else None).reshape(out.shape))
rule(aten.cumsum)(lambda out, x, dim, **_: jnp.cumsum(x, dim) if x.ndim else x)
rule(aten.cumprod)(lambda out, x, dim, **_: jnp.cumprod(x, dim) if x.ndim else x)


@rule(aten.var.correction)
def _variance(
    out: TensorLayout, x: Any, dim: Any, correction: Any = None, keepdim: bool = False
) -> Any:
    ddof = 1 if correction is None else correction
    return jnp.var(x, _axes(x, dim), ddof=ddof).reshape(out.shape)


@rewrite(aten.var_mean.correction)
def _variance_and_mean(x: Any, dim: Any = None, **kwargs: Any) -> Any:
    return aten.var.correction(x, dim, **kwargs), x.mean(dim, kwargs.get("keepdim", False))


@rule(aten.linalg_vector_norm)
def _norm(out: TensorLayout, x: Any, order: float, dim: Any, *_: Any, **__: Any) -> Any:
    axes = _axes(x, dim)
    if order == 0:
        return (x != 0).sum(axes).reshape(out.shape)
    size = x if order == 2 and not jnp.iscomplexobj(x) else _abs(out, x)
    if np.isinf(order):
        return (size.max(axes, initial=0) if order > 0 else size.min(axes)).reshape(out.shape)
    total = _power(out, size, order).sum(axes).reshape(out.shape)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


# Sorts


def _picking(positions: Callable[..., Any]) -> Any:
    """The rule for values and their indices. `positions` gives those along the last axis."""

    def pick(out: TensorLayout, x: Any, dim: int, *args: Any) -> Any:
        x = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
        indices = positions(lax.stop_gradient(x), *args)
        pair = jnp.take_along_axis(x, indices, -1, mode="promise_in_bounds"), indices
        return [jnp.moveaxis(y, -1, dim).reshape(out.shape) for y in pair]

    return pick


def _top(x: Any, k: int, is_largest: bool) -> Any:
    return lax.top_k(x, k)[1] if is_largest else jnp.argsort(x)[..., :k]


rule(aten.max.dim)(_picking(lambda x, _: x.argmax(-1, keepdims=True)))
rule(aten.min.dim)(_picking(lambda x, _: x.argmin(-1, keepdims=True)))
rule(aten.topk)(lambda out, x, k, dim, largest, _: _picking(_top)(out, x, dim, k, largest))
_sort = _picking(lambda x, descending: jnp.argsort(x, descending=descending))
rule(aten.sort)(lambda out, x, dim=-1, descending=False, **_: _sort(out, x, dim, descending))


@rule(aten.searchsorted)
def _search(
    out: TensorLayout,
    xs: Any,
    x: Any,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
    **_: Any,
) -> Any:
    xs = xs if sorter is None else jnp.take_along_axis(xs, sorter, -1)

    def search(row: Any, values: Any) -> Any:
        return jnp.searchsorted(row, values, side or ("right" if right else "left"))

    return search(xs, x) if xs.ndim == 1 else jnp.vectorize(search, signature="(n),(m)->(m)")(xs, x)


rule(aten.bucketize)(lambda out, x, edges, **options: _search(out, edges, x, **options))


@rule(aten.histc)
def _histogram(out: TensorLayout, x: Any, bins: int, low: Any, high: Any) -> Any:
    x = lax.stop_gradient(x).ravel()
    if low == high:
        low, high = x.min(), x.max()
        low, high = low - (low == high), high + (low == high)
    index = jnp.minimum(((x - low) * bins / (high - low)).astype(int), bins - 1)
    return jnp.zeros(bins, int).at[index].add(((low <= x) & (x <= high)).astype(int))
