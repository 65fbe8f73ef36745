"""Bounds on each element, from constants and from the declared domain.

They find structural zeros, select a branch of `square` or `sin`, and drop guards that cannot fail.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..graph.graph import Op, Var, is_float, memoised
from ..graph.links import Copies
from ..graph.masks import NONE, Mask, compress, ranked, shared
from ..graph.rule import Known, rule_of
from .constants import RETYPING, cases, fixed

Bound = np.ndarray


class Interval(NamedTuple):
    """Inclusive bounds. Where `nonzero`, a bound of 0 is approached but never reached."""

    low: Bound
    high: Bound
    nonzero: np.ndarray

    @staticmethod
    def of(low: Any, high: Any, nonzero: Any = False) -> "Interval":
        low, high = np.asarray(low, float), np.asarray(high, float)
        low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
        return Interval(low, high, np.asarray(nonzero | (low > 0) | (high < 0)))

    @property
    def zero(self) -> np.ndarray:
        return (self.low == 0) & (self.high == 0) & ~self.nonzero

    @property
    def positive(self) -> np.ndarray:
        return (self.low >= 0) & self.nonzero


ANYTHING = Interval.of(-np.inf, np.inf)


def bounds(var: Var) -> Interval:
    with np.errstate(all="ignore"):
        return memoised(var, _bound, _bounded_by)


def declare(var: Var, low: Any, high: Any, nonzero: Any = False) -> None:
    var.facts[_bound] = Interval.of(compress(np.asarray(low)), compress(np.asarray(high)), nonzero)


def zeros(var: Var, known: Known) -> Mask:
    """The elements that are zero whatever the input is."""
    table = cases(var)
    if table is not None and (table.key is None or known(table.key).table.all()):
        return Mask.of(table.table == 0, table.key, table.at)
    return Mask.where(bounds(var).zero) if is_real(var) else NONE


def holds(condition: Any, mask: Mask) -> bool:
    """Whether a per-element fact is true throughout `mask`."""
    return not mask - Mask.where(condition)


_SMOOTH_ABOVE_ZERO = {"sqrt", "rsqrt", "log", "log2", "pow", "lgamma", "digamma"}
_ROUGH = {
    "log1p",
    "cbrt",
    "asin",
    "acos",
    "acosh",
    "atanh",
    "erf_inv",
    "logit",
    "ndtri",
    "cholesky",
}


def may_be_singular(op: Op) -> bool:
    """Whether finite operands may give a result or a derivative that is not finite."""
    if op.name == "call":
        return any(map(may_be_singular, op.covers))
    if op.name == "div" or (op.name == "integer_pow" and op.params["y"] < 0):
        return op.ins[-1].live and not bounds(op.ins[-1]).nonzero.all()
    if op.name in _SMOOTH_ABOVE_ZERO:
        return op.ins[0].live and not bounds(op.ins[0]).positive.all()
    return op.name in _ROUGH and op.ins[0].live


def is_real(var: Var) -> bool:
    return any(jnp.issubdtype(var.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))


def _bounded_by(var: Var) -> Sequence[Var]:
    op = var.producer
    if not is_real(var) or fixed(var) is not None:
        return []
    if op is None:
        return [var.outer] if var.outer else []
    if op.name in _RULES and not is_float(var):
        return []  # Integers wrap around.
    return op.ins if op.name in _RULES or _is_movement(op) else []


def _is_movement(op: Op) -> bool:
    return any(isinstance(link, Copies) for _, _, link in rule_of(op).links(op))


def _bound(var: Var) -> Interval:
    found = _derived(var)
    return found if found is ANYTHING else Interval(*map(shared, found))


def _derived(var: Var) -> Interval:
    if not is_real(var):
        return ANYTHING
    if (value := fixed(var)) is not None:
        return Interval.of(value, value)
    op, operands = var.producer, [v.facts[_bound] for v in _bounded_by(var)]
    if not operands:
        return Interval.of(0, 1) if var.dtype == bool else ANYTHING
    if op is None:
        return operands[0] if var.is_copy else _part(operands[0], var)
    if op.name in _RULES:
        return _RULES[op.name](op, *operands)
    return _moved(op, op.outs.index(var), operands)


def _part(whole: Interval, var: Var) -> Interval:
    """Bounds on any slice along the first axis, or on any device's block."""
    assert var.outer is not None
    if not var.outer.size:
        return ANYTHING
    rank = len(var.outer.shape)
    axes = (0,) if rank > len(var.shape) else tuple(range(rank))
    low, high, nonzero = (ranked(array, rank) for array in whole)
    return Interval.of(low.min(axes), high.max(axes), nonzero.all(axes))


def _moved(op: Op, result: int, operands: list[Interval]) -> Interval:
    links = [(i, k) for i, j, k in rule_of(op).links(op) if j == result and isinstance(k, Copies)]
    if all(operands[i] is ANYTHING for i, _ in links):
        return ANYTHING
    covered = op.name in ("concatenate", "stack") or links[0][1].total
    fields = list(zip(*(operands[i] for i, _ in links), strict=True))
    if covered and all(a.size == 1 and a == own[0] for own in fields for a in own):
        return Interval(*(own[0].reshape(()) for own in fields))

    def merged(field: int, merge: Any, fill: Any) -> np.ndarray:
        moved = (k.move(ranked(operands[i][field], len(k.source)), fill) for i, k in links)
        return compress(np.asarray(functools.reduce(merge, moved)))

    # An element that is copied from nowhere, as from past the end, could be anything.
    low, high = merged(0, np.fmin, np.nan), merged(1, np.fmax, np.nan)
    return Interval.of(low, high, merged(2, np.logical_and, True) & ~np.isnan(low))


def _add(op: Op, a: Interval, b: Interval) -> Interval:
    one_sign = ((a.low >= 0) & (b.low >= 0)) | ((a.high <= 0) & (b.high <= 0))
    return Interval.of(a.low + b.low, a.high + b.high, one_sign & (a.nonzero | b.nonzero))


def _neg(op: Op, a: Interval) -> Interval:
    return Interval(-a.high, -a.low, a.nonzero)


def _mul(op: Op, a: Interval, b: Interval) -> Interval:
    # Infinite bounds are never reached, so 0 times one is 0.
    low: Any = np.inf
    high: Any = -np.inf
    for corner in (np.where((x == 0) | (y == 0), 0, x * y) for x in a[:2] for y in b[:2]):
        low, high = np.minimum(low, corner), np.maximum(high, corner)
    return Interval.of(low, high, a.nonzero & b.nonzero)


def _reciprocal(a: Interval) -> Interval:
    above, below = a.low >= 0, a.high <= 0
    low = np.where(above | below, np.where(a.high == 0, -np.inf, 1 / a.high), -np.inf)
    high = np.where(above | below, np.where(a.low == 0, np.inf, 1 / a.low), np.inf)
    return Interval.of(low, high, True)


def _abs(op: Op, a: Interval) -> Interval:
    low = np.maximum(np.maximum(a.low, -a.high), 0)
    return Interval.of(low, np.maximum(-a.low, a.high), a.nonzero)


def _power(op: Op, a: Interval, n: int) -> Interval:
    a = a if n % 2 else _abs(op, a)
    result = Interval.of(a.low ** abs(n), a.high ** abs(n), a.nonzero)
    return _reciprocal(result) if n < 0 else result


def _pow(op: Op, base: Interval, exponent: Interval) -> Interval:
    return Interval.of(np.where(base.low >= 0, 0, -np.inf), np.inf, base.nonzero)


def _max(op: Op, a: Interval, b: Interval) -> Interval:
    low, high = np.maximum(a.low, b.low), np.maximum(a.high, b.high)
    return Interval.of(low, high, a.positive | b.positive)


def _min(op: Op, a: Interval, b: Interval) -> Interval:
    return Interval.of(np.minimum(a.low, b.low), np.minimum(a.high, b.high), a.nonzero & b.nonzero)


def _select(op: Op, which: Interval, *choices: Interval) -> Interval:
    index = fixed(op.ins[0])
    if index is not None:
        picked = [index == i for i in range(len(choices))]
        return Interval(*(np.select(picked, field, False) for field in zip(*choices, strict=True)))
    merges = (np.minimum, np.maximum, np.logical_and)
    return Interval(*map(functools.reduce, merges, zip(*choices, strict=True)))


def _rising(f: Callable[[Bound], Any], start: float = -np.inf, end: float = np.inf) -> Any:
    """The rule of a function that rises from `start` to `end`, and is undefined elsewhere."""

    def rule(op: Op, a: Interval) -> Interval:
        nonzero = a.nonzero if f(np.zeros(())) == 0 else f(np.array(start)) >= 0
        return Interval.of(f(np.clip(a.low, start, end)), f(np.clip(a.high, start, end)), nonzero)

    return rule


def _signed(low: float, high: float) -> Any:
    """The rule of a function that keeps its argument's sign, with values in this range."""

    def rule(op: Op, a: Interval) -> Interval:
        return Interval.of(np.where(a.low < 0, low, 0), np.where(a.high > 0, high, 0), a.nonzero)

    return rule


def _within(low: float, high: float, nonzero: bool = False) -> Any:
    return lambda op, *operands: Interval.of(low, high, nonzero)


def _logaddexp(op: Op, a: Interval, b: Interval) -> Interval:
    low, high = np.logaddexp(a.low, b.low), np.logaddexp(a.high, b.high)
    return Interval.of(low, high, (a.low >= 0) | (b.low >= 0))


def _total(op: Op, a: Interval) -> Interval:
    """A sum, running or not, of terms that all have one sign has that sign."""
    above, below = (a.low >= 0).all(), (a.high <= 0).all()
    nonzero = (above or below) and a.nonzero.all() and op.ins[0].size > 0
    return Interval.of(0 if above else -np.inf, 0 if below else np.inf, nonzero)


_RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(["reduce_sum", "cumsum"], _total),
    **dict.fromkeys(["identity", "convert_element_type", "stop_gradient"], lambda op, a: a),
    **dict.fromkeys([*RETYPING - {"device_put"}, "copy", "name"], lambda op, a: a),
    "add": _add,
    "add_any": _add,
    "sub": lambda op, a, b: _add(op, a, _neg(op, b)),
    "neg": _neg,
    "mul": _mul,
    "div": lambda op, a, b: _mul(op, a, _reciprocal(b)),
    "abs": _abs,
    "square": lambda op, a: _power(op, a, 2),
    "integer_pow": lambda op, a: _power(op, a, op.params["y"]),
    "pow": _pow,
    "max": _max,
    "min": _min,
    "clamp": lambda op, low, a, high: _min(op, _max(op, a, low), high),
    "select_n": _select,
    "logaddexp": _logaddexp,
    "exp": _rising(np.exp),
    "exp2": _rising(np.exp2),
    "expm1": _rising(np.expm1),
    "log": _rising(np.log, 0),
    "log2": _rising(np.log2, 0),
    "log1p": _rising(np.log1p, -1),
    "sqrt": _rising(np.sqrt, 0),
    "rsqrt": lambda op, a: _reciprocal(_rising(np.sqrt, 0)(op, a)),
    "cbrt": _rising(np.cbrt),
    "logistic": _rising(lambda x: 1 / (1 + np.exp(-x))),
    "logit": _rising(lambda x: np.log(x) - np.log1p(-x), 0, 1),
    "tanh": _rising(np.tanh),
    "atanh": _rising(np.arctanh, -1, 1),
    "sinh": _rising(np.sinh),
    "asinh": _rising(np.arcsinh),
    "acosh": _within(0, np.inf),
    "cosh": _within(1, np.inf),
    "atan": _rising(np.arctan),
    "asin": _rising(np.arcsin, -1, 1),
    "acos": _within(0, np.pi),
    "sin": _within(-1, 1),
    "cos": _within(-1, 1),
    "erf": _signed(-1, 1),
    "erf_inv": _signed(-np.inf, np.inf),
    "erfc": _within(0, 2, True),
    "ndtr": _within(0, 1, True),
}
