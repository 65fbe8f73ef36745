"""What a distribution is, and how a value is scored under one."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..digits.offsets import Offset


class Measure(enum.Enum):
    """What a density is relative to. Densities of different kinds cannot be added."""

    VOLUME = enum.auto()
    SIMPLEX = enum.auto()  # The volume of all coordinates but one.
    COUNT = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Law:
    """A family of distributions. Each formula broadcasts, and takes the parameters last.

    Attributes:
        log_prob: The log-density of each event of a value that is in the support.
        parameters: The names of the sampler's parameters.
        support: The inclusive ends of each element's range. Each is None, a number, or the name of
            a parameter.
        vanishes: Whether the density is zero at an event within those ends.
        point: A value in the support. It replaces others, so that no NaN enters a gradient.
        usable: Whether the parameters are valid.
        event_ndims: How many of the last axes are drawn jointly.
        parameter_ndims: How many of each parameter's last axes belong to one event.
        whole: Whether its values are whole numbers, even if their type is a float.
        is_even: Whether `x` and `-x` have the same density.
        marginal: From some indices on the first axis of an event, and the parameters, gives the
            law and the parameters of those elements alone. It returns None if it cannot.
        of_log: `log_prob`, from the logarithm of a value that may have underflowed.
        decay: From the parameters, the power of `1 / x` at which the density falls far out.
        inwards: From a value, its offset and the parameters, gives a value further from the ends,
            and by how much its log-density is higher.
        mirror: From the parameters of `x`, gives those of `1 - x`, which has the same law.
    """

    log_prob: Callable[..., Any]
    parameters: tuple[str, ...] = ()
    support: tuple[Any, Any] = (None, None)
    vanishes: Callable[..., Any] | None = None
    point: Callable[..., Any] = lambda x, *_: 1
    usable: Callable[..., Any] | None = None
    measure: Measure = Measure.VOLUME
    event_ndims: int = 0
    parameter_ndims: tuple[int, ...] | None = None
    whole: bool = False
    is_even: bool = False
    marginal: Callable[..., Any] | None = None
    of_log: Callable[..., Any] | None = None
    decay: Callable[..., Any] | None = None
    inwards: Callable[..., Any] | None = None
    mirror: Callable[..., Any] | None = None

    @property
    def own_ndims(self) -> tuple[int, ...]:
        return self.parameter_ndims or (0,) * len(self.parameters)

    @property
    def is_bounded(self) -> bool:
        """Whether some finite values are outside its support."""
        return self.support != (None, None) or self.vanishes is not None

    @property
    def is_table(self) -> bool:
        """Whether its values are entries of an array that it is given, as in `permutation`."""
        return self.measure is Measure.COUNT and not self.whole

    def ends(self, parameters: Sequence[Any]) -> list[Any]:
        named = dict(zip(self.parameters, parameters, strict=True))
        return [named[end] if isinstance(end, str) else end for end in self.support]


def precise(x: Any) -> Any:
    """Floats in at least single precision."""
    dtype = jnp.result_type(x)
    return x.astype(np.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else x


def real(x: Any) -> Any:
    return precise(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def positive(*parameters: Any) -> Any:
    return functools.reduce(jnp.logical_and, (x > 0 for x in parameters))


class Evidence(NamedTuple):
    """The fields of an `Observation` that bear on its score. All but the value may be None."""

    value: Any
    valid: Any
    jacobian: Any
    slack: Any
    offset: Any
    mask: Any


@functools.partial(jax.jit, static_argnums=0)
def score(law: Law, seen: Evidence, parameters: Sequence[Any]) -> tuple[Any, Any]:
    """The total log-density of a value, and that value with its invalid events replaced."""
    parameters, axes = list(map(precise, parameters)), tuple(range(-law.event_ndims, 0))
    x, outside = _snapped(law, precise(seen.value), law.ends(parameters), seen.slack)
    value, log, offset, excess = x, None, seen.offset, None
    if offset is not None and law.decay:
        x, offset, log_ratio = _brought_in(x, offset)
        excess = law.decay(*parameters) * log_ratio
    if offset is not None and law.inwards:
        x, excess = law.inwards(x, offset, *parameters)
    if offset is not None and law.of_log:
        x, log, parameters = _by_logarithm(law, x, offset, parameters)
    # A step has replaced any infinity, and a density without bounds takes what overflows after it.
    is_finite = not (law.is_bounded or seen.valid is None or seen.jacobian is None)
    if jnp.issubdtype(x.dtype, jnp.inexact) and not (law.is_table or is_finite):
        outside |= jnp.isinf(x)
    if seen.valid is not None:
        outside |= ~seen.valid
    outside = jnp.broadcast_to(outside, x.shape).any(axes)
    if law.vanishes:
        outside |= law.vanishes(x, *parameters)
    counts, is_nan = True if seen.mask is None else seen.mask.all(axes), jnp.isnan(x).any(axes)
    is_replaced = jnp.expand_dims(outside | ~jnp.asarray(counts), axes)
    point = lax.stop_gradient(jnp.asarray(law.point(x, *parameters), x.dtype))
    x = x if law.is_table or (is_finite and seen.mask is None) else jnp.where(is_replaced, point, x)
    if law.of_log and log is not None:
        terms = law.of_log(jnp.where(is_replaced, jnp.log(point), log), *parameters)
    else:
        terms = law.log_prob(x, *parameters)
    if excess is not None:
        terms -= excess
    if offset is not None:
        x = jnp.where(is_replaced, point, value)
    if law.is_bounded and seen.slack is not None:  # Rounding may have taken it onto a pole.
        is_nan |= (terms == jnp.inf) & jnp.broadcast_to(seen.slack > 0, x.shape).any(axes)
    if seen.jacobian is not None and law.measure is not Measure.COUNT:
        terms += jnp.broadcast_to(seen.jacobian, x.shape).sum(axes)
    if law.whole and seen.slack is not None:  # Several whole numbers round to this value.
        is_nan |= ~outside & jnp.broadcast_to(seen.slack >= 0.5, x.shape).any(axes)
    terms = jnp.where(outside, -jnp.inf, terms)
    if law.decay and seen.jacobian is not None:  # A step has overflowed, but the density has not.
        is_lost = jnp.isinf(value) & (True if seen.valid is None else seen.valid)
        is_lost &= excess is None or excess == 0
        terms = jnp.where(is_lost & ((value > 0) | law.is_even), jnp.nan, terms)
    if law.is_bounded:  # JAX's own densities take a NaN to be outside the support.
        terms = jnp.where(is_nan, jnp.nan, terms)
    if law.usable:
        terms = jnp.where(law.usable(*parameters), terms, jnp.nan)
    return terms.sum() if seen.mask is None else jnp.where(counts, terms, 0).sum(), x


def _brought_in(x: Any, offset: Offset) -> tuple[Any, Offset, Any]:
    """Puts a huge value in the place of an overflow. Also returns the logarithm of their ratio."""
    huge, is_far = jnp.finfo(x.dtype).max ** 0.45, jnp.isinf(x) & (offset.sign != 0)
    near = Offset(0.0, offset.sign, jnp.log(huge))
    excess = jnp.where(is_far, offset.log - near.log, 0)
    return jnp.where(is_far, offset.sign * huge, x), near.where(is_far, offset), excess


def _by_logarithm(law: Law, x: Any, offset: Offset, parameters: list[Any]) -> tuple[Any, Any, Any]:
    """Returns `x` moved off an end that it has only rounded to, `log(x)`, and the parameters.

    Near 1, a law with a `mirror` is scored at `1 - x`, so all three are then for that value.
    """
    if law.mirror:
        is_near = offset.is_at(1) & (offset.log < -1) & (offset.sign < 0)
        offset, x = offset.negated().plus(1).where(is_near, offset), jnp.where(is_near, 1 - x, x)
        pairs = zip(law.mirror(*parameters), parameters, strict=True)
        parameters = [jnp.where(is_near, *pair) for pair in pairs]
    _, sign, log = offset.from_zero(x)
    info = jnp.finfo(x.dtype)
    x = jnp.where(sign > 0, jnp.clip(x, info.tiny, info.max), x)
    return x, jnp.where(sign > 0, log, jnp.log(lax.stop_gradient(x))), parameters


def _snapped(law: Law, x: Any, ends: Sequence[Any], slack: Any) -> tuple[Any, Any]:
    """Moves `x` into the support if only rounding took it out, and says where that is not so."""
    outside: Any = np.False_
    if law.whole and jnp.issubdtype(x.dtype, jnp.floating):
        x, off = jnp.round(x), jnp.abs(x - jnp.round(x))
        outside, slack = off > (0 if slack is None else slack), None
    for end, sign, passes in zip(ends, (-1, 1), (jnp.less, jnp.greater), strict=True):
        if end is not None and slack is None:
            outside |= passes(x, end)
        elif end is not None:
            outside |= passes(x, end + sign * slack)
            x += lax.stop_gradient(jnp.where(passes(x, end) & ~outside, end - x, 0))
    return x, outside
