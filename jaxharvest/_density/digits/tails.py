"""The elementwise functions that saturate, in terms of an `Offset` from their limit.

A function such as `tanh` *makes* an offset, which is exact where its value has rounded to the
limit. Its inverse *takes* one. Both are needed on the way back from an output, and the first also
on the way forwards to a probability.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special, stats

from .offsets import NOTHING, Offset

_LOG_2, _ROOT_2 = math.log(2), math.sqrt(2)


def _side(x: Any) -> Any:
    """1 or -1. Unlike `abs`, a product with it has the right second derivative at 0."""
    return jnp.where(x > 0, 1, -1).astype(x.dtype)


def _sigmoidal(low: float, high: float, log_tail: Callable[[Any], Any]) -> Callable[[Any], Offset]:
    """For a function that runs from `low` to `high`. `log_tail` is for its left half."""

    def offset(x: Any) -> Offset:
        side = _side(x)
        sign = -side * math.copysign(1, high - low) * (jnp.abs(x) > 1)
        return Offset(jnp.where(x > 0, high, low), sign, log_tail(-side * x))

    return offset


def _of_expm1(x: Any) -> Offset:
    small = Offset.of(jnp.expm1(jnp.where(jnp.abs(x) < 0.5, x, 0)))
    return small.where(jnp.abs(x) < 0.5, Offset(-1.0, 1.0, x))


def _of_exp(x: Any) -> Offset:
    return _of_expm1(x).plus(1.0)


def _of_sinh(x: Any) -> Offset:
    return Offset(0.0, _side(x) * (jnp.abs(x) > 20), jnp.abs(x) - _LOG_2)


def _log_erfc_of_minus(x: Any) -> Any:
    return _LOG_2 + special.log_ndtr(_ROOT_2 * x)


# The offset of each function's result, from its operand.
MAKES: dict[str, Callable[[Any], Offset]] = {
    "exp": _of_exp,
    "exp2": lambda x: _of_exp(_LOG_2 * x),
    "expm1": _of_expm1,
    "elu": lambda x: _of_expm1(jnp.minimum(x, 0)).where(x < 0, NOTHING),
    "sinh": _of_sinh,
    "logistic": _sigmoidal(0.0, 1.0, jax.nn.log_sigmoid),
    "tanh": _sigmoidal(-1.0, 1.0, lambda x: _LOG_2 + jax.nn.log_sigmoid(2 * x)),
    "ndtr": _sigmoidal(0.0, 1.0, special.log_ndtr),
    "erf": _sigmoidal(-1.0, 1.0, _log_erfc_of_minus),
    "erfc": _sigmoidal(2.0, 0.0, _log_erfc_of_minus),
}
INVERSES = {
    "log": "exp",
    "log2": "exp2",
    "log1p": "expm1",
    "logit": "logistic",
    "asinh": "sinh",
    "atanh": "tanh",
    "ndtri": "ndtr",
    "erf_inv": "erf",
}


def of_exp(x: Any, operand: Offset) -> Offset:
    """The offset of `exp(x)`, where `x` may itself have underflowed."""
    is_tiny = operand.is_at(0) & (operand.log < -40)
    return operand.plus(1.0).where(is_tiny, _of_exp(operand.restored(x)))


def of_log1p(x: Any, operand: Offset) -> Offset:
    """The offset of `log1p(x)`. Where `x` is near -1 the base is the whole result."""
    is_small, is_far = (operand.is_at(end) & (operand.log < -4) for end in (0, -1))
    small = Offset.of(jnp.log1p(jnp.where(is_small, operand.restored(x), 0)))
    far = Offset(operand.log_from(-1), 1.0, -1e30).where(is_far & (operand.sign > 0), NOTHING)
    return operand.where(operand.log < -40, small).where(is_small, far)


# Near 0, these differ from x, or `exp` from `1 + x`, by less than any float shows.
_SHIFTS = {"exp": -1.0, "log": 1.0} | dict.fromkeys(
    ["asin", "asinh", "atan", "atanh", "elu", "expm1", "log1p", "sinh", "tan", "tanh"], 0.0
)


def of_operand(
    name: str, y: Any, offset: Callable[[], Offset] | None
) -> Callable[[], Offset] | None:
    """A function that computes the offset of x, from `y = name(x)` and the offset of y."""
    made = MAKES.get(INVERSES.get(name, ""))
    if offset is None or name not in _SHIFTS:
        return None if made is None else functools.partial(made, y)

    def carried() -> Offset:
        own = offset()
        is_tiny = own.is_at(1 if name == "exp" else 0) & (own.log < -40)
        return own.plus(_SHIFTS[name]).where(is_tiny, made(y) if made else NOTHING)

    return carried


def of_power(value: Any, base: Offset, power: Any) -> tuple[Any, Offset]:
    """The logarithm of `value ** power` and its offset, which says nothing unless `value > 0`."""
    is_near = base.is_at(1) & (base.log < -2)
    _, sign, log = base.from_zero(value)
    distance = jnp.where(is_near, base.log_from(1), -2)
    log = jnp.where(is_near, jnp.log1p(base.sign * jnp.exp(distance)), log) * power
    tiny = scaled(Offset(0.0, base.sign * (distance < -40), distance), power)
    offset = of_exp(log, tiny)
    return log, offset._replace(sign=offset.sign * (sign > 0))


def of_quotient(k: Any, value: Any, divisor: Offset) -> Offset:
    """The offset of `k / value`, from that of `value`."""
    is_near = (divisor.sign != 0) & (jnp.abs(value - divisor.base) < jnp.abs(divisor.base) / 2)
    base, near = (jnp.where(is_near, x, 1) for x in (divisor.base, value))
    far = divisor.from_zero(value)
    # 1 / (b + d) is 1 / b - d / (b (b + d)).
    beside = Offset(1 / base, -divisor.sign, divisor.log - jnp.log(base * near))
    return scaled(beside.where(is_near, far._replace(log=-far.log)), k)


def scaled(offset: Offset, k: Any) -> Offset:
    factor = Offset.of(k)
    return offset.times(jnp.where(factor.sign == 0, 0, k), factor.log)


class _Limit(NamedTuple):
    """A function comes to `end` from one `side`. `operand` takes the logarithm of the distance."""

    end: float
    side: int
    operand: Callable[[Any], Any]


def _both(low: float, high: float, left: Callable[[Any], Any]) -> list[_Limit]:
    side = 1 if low < high else -1
    return [_Limit(low, side, left), _Limit(high, -side, lambda log: -left(log))]


def _logit(log: Any) -> Any:
    return log - jnp.log1p(-jnp.exp(log))


def _probit(log: Any) -> Any:
    """The inverse of `log_ndtr`, for a probability under a half."""
    still = lax.stop_gradient(log)
    far = -jnp.sqrt(-2 * still - jnp.log(-4 * math.pi * jnp.minimum(still, -60)))
    x = jnp.where(still < -60, far, special.ndtri(jnp.exp(jnp.maximum(still, -60))))
    for _ in range(2):  # Newton's steps also give the derivatives.
        own = special.log_ndtr(x)
        x -= (own - log) * jnp.exp(own - stats.norm.logpdf(x))
    return x


_LIMITS: dict[str, list[_Limit]] = {
    "exp": [
        _Limit(0.0, 1, lambda log: log),
        _Limit(1.0, 1, lambda log: jnp.log1p(jnp.exp(log))),
        _Limit(1.0, -1, lambda log: jnp.log1p(-jnp.exp(log))),
    ],
    "exp2": [_Limit(0.0, 1, lambda log: log / _LOG_2)],
    "expm1": [_Limit(-1.0, 1, lambda log: log)],
    "elu": [_Limit(-1.0, 1, lambda log: log)],
    "sinh": [],
    "logistic": _both(0.0, 1.0, _logit),
    "tanh": _both(-1.0, 1.0, lambda log: _logit(log - _LOG_2) / 2),
    "ndtr": _both(0.0, 1.0, _probit),
    "erf": _both(-1.0, 1.0, lambda log: _probit(log - _LOG_2) / _ROOT_2),
    "erfc": _both(2.0, 0.0, lambda log: _probit(log - _LOG_2) / _ROOT_2),
}


def taken(name: str, value: Any, offset: Offset) -> tuple[Any, Any]:
    """Where the result of the function `name` is just inside a limit, and its operand there."""
    is_near, x = jnp.zeros(value.shape, bool), jnp.zeros_like(value)
    for end, side, operand in _LIMITS[name]:
        own = offset.is_at(end) & (offset.log < -2)
        if name.startswith("exp") and end < 1:
            own |= value == jnp.inf
        own &= offset.sign == side
        log = jnp.where(own, offset.log_from(end), -2)
        is_near, x = is_near | own, jnp.where(own, operand(log), x)
    return is_near, x


def log_of_ends(offset: Offset) -> tuple[Any, Any, Any]:
    """For a probability `p`: where it is near 0 or 1, and there `log(p)` and `log(1 - p)`."""
    low = offset.is_at(0) & (offset.sign > 0)
    is_near = (low | (offset.is_at(1) & (offset.sign < 0))) & (offset.log < -4)
    is_near &= ~offset.is_lost()
    small = jnp.where(is_near, offset.log_from(jnp.where(low, 0, 1)), -4)
    large = jnp.log1p(-jnp.exp(small))
    return is_near, jnp.where(low, small, large), jnp.where(low, large, small)
