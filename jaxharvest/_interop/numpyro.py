"""A NumPyro `Transform`, and what a `TransformedDistribution` must do differently if it has one.

NumPyro asks for an inverse and its log-determinant in two calls. An invalid value is NaN in the
first, and no log-determinant can turn the density of a NaN into zero. So `log_prob` is wrapped, as
are `cdf` and `icdf`. A distribution without an adapter goes straight to NumPyro's own methods.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from numpyro.distributions import TransformedDistribution, constraints, transforms
from numpyro.distributions.batch_util import promote_batch_shape

from .._inverse import Shape, inwards
from .bijection import Bijection, last_axes
from .order import crossing, direction


class NumPyroTransform(transforms.Transform):
    def __init__(self, bijection: Bijection) -> None:
        # NumPyro's `scan` returns each step's distributions, and asks for their densities outside.
        self.bijection = bijection.with_closure()

    @property
    def domain(self) -> Any:
        return _real(self.bijection.static.x_shape)

    @property
    def codomain(self) -> Any:
        return _real(self.bijection.static.y_shape)

    @property
    def sign(self) -> Any:
        return direction(self.bijection)

    def __call__(self, x: Any) -> Any:
        return self.bijection.forward(x)

    def _inverse(self, y: Any) -> Any:
        return self.bijection.inverse(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        if intermediates is not None:  # `log_prob` has found it along with `x`.
            return intermediates
        log_det = self.bijection.measure(x)[1]
        # A density subtracts it, so it is plus infinity if `x` is the inverse of an invalid value.
        invalid = jnp.isnan(jnp.asarray(x)).any(last_axes(self.domain.event_dim))
        return jnp.where(invalid & self.bijection.gives_stand_ins, jnp.inf, log_det)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._reshaped(shape, self.bijection.static.x_shape, self.bijection.static.y_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._reshaped(shape, self.bijection.static.y_shape, self.bijection.static.x_shape)

    def _reshaped(self, shape: Shape, before: Shape, after: Shape) -> Shape:
        batch = shape[: max(len(shape) - len(before), 0)]
        return (*jnp.broadcast_shapes(batch, self.bijection.batch_shape), *after)

    def tree_flatten(self) -> Any:
        return (self.bijection,), (("bijection",), {})


def _real(event: Shape) -> Any:
    return constraints.independent(constraints.real, len(event)) if event else constraints.real


def _is_bijection(node: Any) -> bool:
    return isinstance(node, Bijection)


def _bijections(tree: Any) -> list[Bijection]:
    return list(filter(_is_bijection, jax.tree.leaves(tree, _is_bijection)))


def _parts(chain: Sequence[Any]) -> list[Any]:
    """The same transforms, with each `ComposeTransform` written out."""

    def own(transform: Any) -> list[Any]:
        if type(transform) is transforms.ComposeTransform:
            return _parts(transform.parts)
        if type(transform.inv) is transforms.ComposeTransform:
            return [part.inv for part in reversed(_parts(transform.inv.parts))]
        return [transform]

    return [part for transform in chain for part in own(transform)]


def _with_adapters(name: str) -> Callable[[Any], Any]:
    """Overrides a method with `method(original, self, ...)`, if `self` holds an adapter."""
    original = getattr(TransformedDistribution, name)

    def install(method: Any) -> Any:
        @functools.wraps(original)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not _holds_adapter(self.transforms):
                return original(self, *args, **kwargs)
            return method(original, self, *args, **kwargs)

        setattr(TransformedDistribution, name, call)
        return method

    return install


def _holds_adapter(node: Any) -> bool:
    """Searches attributes, and not leaves, since a user's transform may fail to flatten."""
    if isinstance(node, list | tuple):
        return any(map(_holds_adapter, node))
    if not isinstance(node, transforms.Transform):
        return False
    return isinstance(node, NumPyroTransform) or any(map(_holds_adapter, vars(node).values()))


def _with_transforms(distribution: Any, chain: list[Any]) -> Any:
    changed = copy.copy(distribution)
    changed.transforms = chain
    return changed


# Densities


@_with_adapters("log_prob")
def _log_prob(original: Any, self: Any, value: Any, intermediates: Any = None) -> Any:
    if intermediates is not None:
        return original(self, value, intermediates)
    parts, steps, invalid = _parts(self.transforms), list[Any](), False
    y, event_dim = jnp.asarray(value), self.event_dim
    for part, safe in reversed(list(zip(parts, _safe_inputs(self.base_dist, parts), strict=True))):
        x, log_det, bad = _undone(part, y)
        event_dim -= part.codomain.event_dim
        if bad is not None:
            x = jnp.where(jnp.expand_dims(bad, last_axes(part.domain.event_dim)), safe, x)
            invalid |= bad.any(last_axes(min(event_dim, bad.ndim)))
        steps.insert(0, [x, log_det])
        y, event_dim = x, event_dim + part.domain.event_dim
    return jnp.where(invalid, -jnp.inf, original(_with_transforms(self, parts), value, steps))


def _undone(part: Any, y: Any) -> tuple[Any, Any, Any]:
    """The inverse, the log-determinant if it comes for free, and which events are invalid."""
    if isinstance(part, NumPyroTransform):
        x, log_det, ok = part.bijection.solve(y)
        return x, -log_det, ~(ok | jnp.isnan(log_det))
    if isinstance(part.inv, NumPyroTransform):
        x, log_det = part.inv.bijection.measure(y)
        return x, None, log_det == -jnp.inf
    x = part.inv(y)
    is_zero = _holds_adapter(part) and all(b.gives_stand_ins for b in _bijections(part))
    return x, None, jnp.isnan(x).any(last_axes(part.domain.event_dim)) if is_zero else None


def _safe_inputs(base: Any, parts: list[Any]) -> list[Any]:
    """A valid input for each transform. It replaces an invalid one, to keep gradients finite."""
    point, points = jnp.full(base.shape(), 0.5), []
    with contextlib.suppress(NotImplementedError, ValueError):  # Not every support has a point.
        point = jnp.asarray(base.support.feasible_like(point))
    for part in parts:
        points.append(lax.stop_gradient(point))
        if _holds_adapter(part):  # Its inverse takes any value.
            point = jnp.full(part.forward_shape(point.shape), 0.5)
        else:
            point = jnp.asarray(part(point))
    return points


# Distribution functions


class _Ordered:
    """An adapter for `cdf`, on an interval. It also inverts values that it never takes there."""

    def __init__(self, bijection: Bijection, low: Any, high: Any) -> None:
        self._bijection, self._bounds = bijection, (low, high)
        self.sign = direction(bijection, low, high)

    def __call__(self, x: Any) -> Any:
        return self._bijection.forward(x)

    def inv(self, y: Any) -> Any:
        x, _, ok = self._bijection.solve(y)
        low, high = self._bounds
        return jnp.where(ok & (low <= x) & (x <= high), x, crossing(self._bijection, y, low, high))


@_with_adapters("cdf")
@_with_adapters("icdf")
def _in_order(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    support, parts = self.base_dist.support, []
    ends = getattr(support, "lower_bound", -jnp.inf), getattr(support, "upper_bound", jnp.inf)
    for part in _parts(self.transforms):
        values = lax.stop_gradient(jnp.hstack([jnp.ravel(jnp.asarray(e, float)) for e in ends]))
        unknown = jnp.isnan(values).any()
        low = jnp.where(unknown, -jnp.inf, values.min())
        high = jnp.where(unknown, jnp.inf, values.max())
        parts.append(
            _Ordered(part.bijection, low, high) if isinstance(part, NumPyroTransform) else part
        )
        ends = tuple(map(part, inwards(low, high)))
    result = original(_with_transforms(self, parts), *args, **kwargs)
    # NumPyro would take a sign of NaN for a positive one.
    return jnp.where(jnp.isnan(transforms.ComposeTransform(parts).sign), jnp.nan, result)


# NumPyro's `scan`

_promote = promote_batch_shape.dispatch(TransformedDistribution)


@promote_batch_shape.register(TransformedDistribution)
def _with_time_axis(self: Any) -> Any:
    """`scan` has stacked every array over time. That axis must precede all the batch axes."""
    if not _holds_adapter(self.transforms):
        return _promote(self)
    base, rank = promote_batch_shape(self.base_dist), len(self.batch_shape)
    time = base.batch_shape[: len(base.batch_shape) - len(self.base_dist.batch_shape)]
    chain, event_dim = list[Any](), self.event_dim
    for part in reversed(_parts(self.transforms)):
        event_dim -= part.codomain.event_dim
        if _holds_adapter(part):
            part = jax.tree.map(_spaced(rank + event_dim), part, is_leaf=_is_bijection)
        chain.insert(0, part)
        event_dim += part.domain.event_dim
    promoted = _with_transforms(self, chain)
    promoted.base_dist, promoted._batch_shape = base, (*time, *self.batch_shape)
    return promoted


def _spaced(rank: int) -> Callable[[Any], Any]:
    """Gives a bijection `rank` batch axes after the first."""

    def space(node: Any) -> Any:
        if not _is_bijection(node):
            return node
        return node.with_batch_axes(max(rank + 1 - len(node.batch_shape), 0))

    return space
