"""The `Offset` of an operation's result, from those of its operands."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ..moves import MOVES
from . import tails
from .offsets import NOTHING, Offset
from .sums import added, checked, rounding_of, shares_of, stacked, summed


class Operation(NamedTuple):
    """An equation with its operands' values, and their offsets where they have any.

    Attributes:
        apply: Evaluates it on other operands.
    """

    name: str
    params: Mapping[str, Any]
    values: Sequence[Any]
    offsets: Sequence[Any]
    apply: Callable[..., Any]

    def whole(self, i: int) -> Offset:
        """An operand's offset at its full shape. Where that says nothing, the base is the value."""
        x, own = self.values[i], self.offsets[i] or NOTHING
        base = jnp.where((own.sign == 0) & jnp.isfinite(x), x, own.base)
        return Offset(*(jnp.broadcast_to(a, x.shape).astype(x.dtype) for a in (base, *own[1:])))


def _moved(op: Operation) -> Offset:
    is_data = [jnp.issubdtype(x.dtype, jnp.floating) for x in op.values]
    operands = [op.whole(i) if is_data[i] else [x] * 3 for i, x in enumerate(op.values)]
    return Offset(*map(op.apply, *operands))


def _extreme(op: Operation) -> Offset:
    (x, y), a, b = op.values, op.whole(0), op.whole(1)
    by_distance = jnp.where(a.sign == b.sign, a.sign * (a.log - b.log) < 0, a.sign < b.sign)
    is_less = jnp.where(a.base == b.base, by_distance, a.restored(x) < b.restored(y))
    # A number whose distance is lost may be on either side of its base.
    is_open = (a.base == b.base) & (a.is_lost() | b.is_lost()) & (a.sign * b.sign == 0)
    return a.where(jnp.where(is_open, a.is_lost(), is_less == (op.name == "min")), b)


def _power(op: Operation) -> Offset | None:
    if any(op.offsets[1:]):
        return None
    power = op.values[1] if op.name == "pow" else op.params.get("y", _POWERS[op.name])
    return tails.of_power(op.values[0], op.offsets[0], jnp.asarray(power, op.values[0].dtype))[1]


def _sum(op: Operation) -> Offset:
    (x, y), (a, b), is_difference = op.values, op.offsets, op.name == "sub"
    if a and b:
        return added(op.whole(0), op.whole(1).negated() if is_difference else op.whole(1))
    if a:
        return a.plus(-y if is_difference else y)
    return (b.negated() if is_difference else b).plus(x)


def _product(op: Operation) -> Offset:
    (x, y), (a, b) = op.values, op.offsets
    if not (a and b):
        return tails.scaled(a or b, y if a else x)
    # With x = p + d and y = q + e, the product is p q + d y + p e.
    a, b = op.whole(0), op.whole(1)
    size = b.from_zero(b.overruling(y))
    return added(Offset(0.0, a.sign * size.sign, a.log + size.log), tails.scaled(b, a.base))


def of_ratio(op: Operation, gap: Offset | None = None) -> Offset:
    """The offset of `x / y`. `gap` is that of `x - y`, if algebra has found it."""
    (x, y), (a, b) = op.values, op.offsets
    if not b:
        divisor = Offset.of(y)
        base = a.base / jnp.where(divisor.sign == 0, 1, y)
        usual = Offset(base, a.sign * divisor.sign, a.log - divisor.log)
    elif not a:
        usual = tails.of_quotient(x, y, b)
    else:
        inverse = tails.of_quotient(jnp.ones((), y.dtype), y, b)
        usual = _product(op._replace(values=[x, 1 / y], offsets=[a, inverse]))
        gap = gap or added(op.whole(0), op.whole(1).negated())
    if gap is None:
        return usual
    # Near 1 it is 1 + (x - y) / y, where large terms of x and y may cancel exactly.
    size = (b or NOTHING).from_zero(y)
    gap = gap.from_zero(gap.base + gap.sign * jnp.exp(jnp.minimum(gap.log, 80)))
    near = Offset(1.0, gap.sign * size.sign, gap.log - size.log)
    return near.where((near.sign != 0) & (near.log < -2), usual)


def _contracted(op: Operation) -> Offset:
    """As `_product`, for a product of matrices."""
    (axes, _), a, b = op.params["dimension_numbers"], op.whole(0), op.whole(1)
    count = math.prod(a.base.shape[axis] for axis in axes[0])

    def summands(i: int, own: Offset) -> Iterator[tuple[Any, Any]]:
        """An operand's base, and its distances from that, each with the logarithm of a scale."""
        yield own.base, None
        if op.offsets[i]:
            shares, largest = shares_of(own, tuple(axes[i]))
            scale = [jnp.ones_like(a.base), jnp.ones_like(b.base)]
            scale[i] = jnp.broadcast_to(largest, shares.shape)
            yield shares, op.apply(*scale) / max(count, 1)

    def product(*factors: tuple[Any, Any]) -> Offset:
        total = Offset.of(op.apply(*(x for x, _ in factors)))
        return total._replace(log=total.log + sum(log for _, log in factors if log is not None))

    def terms(x: Offset, y: Offset) -> Offset:
        """All of the product but that of the bases, stacked."""
        _, *pairs = itertools.product(summands(0, x), summands(1, y))
        return stacked(*itertools.starmap(product, pairs))

    sizes = (Offset(abs(x.base), jnp.sign(abs(x.sign)), rounding_of(x)) for x in (a, b))
    errors = terms(*map(lax.stop_gradient, sizes))
    rounding = jnp.where(errors.sign == 0, -jnp.inf, errors.log).max(0)
    total = summed(terms(a, b), 0)._replace(base=op.apply(a.base, b.base))
    return checked(total, rounding, has_lost_terms=False)


def _total(op: Operation) -> Offset:
    return summed(op.whole(0), op.params["axes"])


def _running_sum(op: Operation) -> Offset:
    terms, along = op.whole(0), (op.params["axis"], op.params["reverse"])

    def of_side(sign: int) -> Offset:
        is_own = sign * terms.sign > 0
        says = lax.cummax(is_own.astype(terms.log.dtype), *along)
        total = lax.cumlogsumexp(jnp.where(is_own, terms.log, -1e30), *along)
        return Offset(0.0, sign * says, jnp.where(says > 0, total, 0))

    return added(of_side(1), of_side(-1).plus(lax.cumsum(terms.base, *along)))


def _of_factors(op: Operation) -> Offset:
    """The offset of a `cumprod` or a `reduce_prod` of positive factors."""

    def total(x: Any) -> Any:
        if op.name == "reduce_prod":
            return x.sum(op.params["axes"])
        return lax.cumsum(x, op.params["axis"], op.params["reverse"])

    logs, factors = tails.of_power(op.values[0], op.whole(0), jnp.ones((), op.values[0].dtype))
    is_positive = (op.values[0] > 0) | (factors.sign != 0)
    # The logarithm of a factor that is very near 1 is its distance from 1, which may underflow.
    lacks = factors.negated().plus(1.0).where(factors.is_at(1) & (factors.log < -40), NOTHING)
    lack = _SUMS[op.name](op._replace(values=[-logs], offsets=[lacks])).negated()
    return tails.of_exp(total(logs), lack).where(total(1 - is_positive) == 0, NOTHING)


_SUMS = {"cumprod": _running_sum, "reduce_prod": _total}
_POWERS = {"pow": None, "integer_pow": None, "square": 2, "sqrt": 0.5, "rsqrt": -0.5}
ELEMENTWISE: dict[str, Callable[[Operation], Offset | None]] = {
    **dict.fromkeys(_POWERS, _power),
    **dict.fromkeys(["add", "sub"], _sum),
    "mul": _product,
    "div": of_ratio,
}
RULES: dict[str, Callable[[Operation], Offset | None]] = {
    **ELEMENTWISE,
    **dict.fromkeys([*MOVES, "select_n"], _moved),
    **dict.fromkeys(["max", "min"], _extreme),
    **dict.fromkeys(_SUMS, _of_factors),
    "convert_element_type": lambda op: op.offsets[0],
    "cumsum": _running_sum,
    "dot_general": _contracted,
    "exp": lambda op: tails.of_exp(op.values[0], op.offsets[0]),
    "expm1": lambda op: tails.of_exp(op.values[0], op.offsets[0]).plus(-1.0),
    "log": lambda op: tails.of_log1p(op.values[0] - 1, op.offsets[0].plus(-1.0)),
    "log1p": lambda op: tails.of_log1p(op.values[0], op.offsets[0]),
    "neg": lambda op: op.offsets[0].negated(),
    "reduce_sum": _total,
}
