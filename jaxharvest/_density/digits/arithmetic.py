"""The `Offset` of an operation's result, from those of its operands."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ..moves import MOVES
from . import tails
from .offsets import NOTHING, Offset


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
    return a.where(is_less == (op.name == "min"), b)


def _power(op: Operation) -> Offset | None:
    if any(op.offsets[1:]):
        return None
    power = op.values[1] if op.name == "pow" else op.params.get("y", _POWERS[op.name])
    return tails.of_power(op.values[0], op.offsets[0], jnp.asarray(power, op.values[0].dtype))[1]


def _shares(terms: Offset, axes: Any) -> tuple[Any, Any]:
    """The terms' distances from their bases, divided by the largest, and the largest's log."""
    logs = jnp.where(terms.sign == 0, -jnp.inf, terms.log)
    largest = lax.stop_gradient(jnp.nan_to_num(logs.max(axes, keepdims=True), neginf=0))
    return terms.sign * jnp.exp(logs - largest), largest


def _summed(terms: Offset, axes: Any) -> Offset:
    shares, largest = _shares(terms, axes)
    total = Offset.of(shares.sum(axes))
    return Offset(terms.base.sum(axes), total.sign, total.log + largest.squeeze(axes))


def _added(a: Offset, b: Offset) -> Offset:
    fields = jnp.broadcast_arrays(*a, *b)
    return _summed(Offset(*map(jnp.stack, zip(fields[:3], fields[3:], strict=True))), 0)


def _sum(op: Operation) -> Offset:
    (x, y), (a, b), is_difference = op.values, op.offsets, op.name == "sub"
    if a and b:
        return _added(op.whole(0), op.whole(1).negated() if is_difference else op.whole(1))
    if a:
        return a.plus(-y if is_difference else y)
    return (b.negated() if is_difference else b).plus(x)


def _product(op: Operation) -> Offset:
    (x, y), (a, b) = op.values, op.offsets
    if not (a and b):
        return tails.scaled(a or b, y if a else x)
    # With x = p + d and y = q + e, the product is p q + d y + p e.
    a, b = op.whole(0), op.whole(1)
    size = b.from_zero(y)
    rest = _added(Offset(0.0, a.sign * size.sign, a.log + size.log), tails.scaled(b, a.base))
    return rest._replace(base=a.base * b.base)


def _quotient(op: Operation) -> Offset:
    (x, y), (a, b) = op.values, op.offsets
    if not b:
        divisor = Offset.of(y)
        base = a.base / jnp.where(divisor.sign == 0, 1, y)
        return Offset(base, a.sign * divisor.sign, a.log - divisor.log)
    if not a:
        return tails.of_quotient(x, y, b)
    inverse = tails.of_quotient(jnp.ones((), y.dtype), y, b)
    usual = _product(op._replace(values=[x, 1 / y], offsets=[a, inverse]))
    # Near 1 it is 1 + (x - y) / y, where large terms of x and y may cancel exactly.
    gap, size = _added(op.whole(0), op.whole(1).negated()), b.from_zero(y)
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
            shares, largest = _shares(own, tuple(axes[i]))
            scale = [jnp.ones_like(a.base), jnp.ones_like(b.base)]
            scale[i] = jnp.broadcast_to(largest, shares.shape)
            yield shares, op.apply(*scale) / count

    def product(*factors: tuple[Any, Any]) -> Offset:
        total = Offset.of(op.apply(*(x for x, _ in factors)))
        return total._replace(log=total.log + sum(log for _, log in factors if log is not None))

    _, *pairs = itertools.product(summands(0, a), summands(1, b))
    rest = functools.reduce(_added, itertools.starmap(product, pairs))
    return rest._replace(base=op.apply(a.base, b.base))


def _total(op: Operation) -> Offset:
    return _summed(op.whole(0), op.params["axes"])


def _running_sum(op: Operation) -> Offset:
    """The offset of a `cumsum`. It says something only while the sum is tiny and no term is < 0."""
    (x,), along = op.values, (op.params["axis"], op.params["reverse"])
    _, sign, log = op.whole(0).from_zero(x)
    total = lax.cumlogsumexp(jnp.where(sign > 0, log, -1e30), *along)
    says = (lax.cummin(sign, *along) >= 0) & (lax.cummax(sign, *along) > 0) & (total < -10)
    return Offset(0.0, says * 1.0, jnp.where(says, total, 0))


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
    "div": _quotient,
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
