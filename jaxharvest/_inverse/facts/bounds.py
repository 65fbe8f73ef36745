"""Bounds on each element of a variable, from the program's constants and the `domain` option.

They hold for every input. The planner uses them to find elements that are always zero, to choose a
branch of the inverse of `square` or `sin`, and to drop guards that cannot fail.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..graph.graph import Op, Var, is_float, memoised
from ..graph.links import Copies, ids
from ..graph.masks import LARGE, NONE, Mask, compress, ranked, shared
from ..graph.primitives import RETYPING
from ..graph.rule import Known, rule_of
from .constants import cases, fixed
from .intervals import CURVES, Curve, Interval, power


class Bounds(NamedTuple):
    """Inclusive bounds. Where `nonzero`, a bound of 0 is approached but never reached."""

    low: np.ndarray
    high: np.ndarray
    nonzero: np.ndarray

    @staticmethod
    def of(ends: Sequence[Any], nonzero: Any = False) -> "Bounds":
        low, high = Interval.of(*(np.asarray(end, float) for end in ends))
        return Bounds(low, high, np.asarray(nonzero | (low > 0) | (high < 0)))

    @property
    def interval(self) -> Interval:
        return Interval(self.low, self.high)

    @property
    def zero(self) -> np.ndarray:
        return (self.low == 0) & (self.high == 0) & ~self.nonzero

    @property
    def positive(self) -> np.ndarray:
        return (self.low >= 0) & self.nonzero


class _Palette(NamedTuple):
    """How bounds are stored. Without `codes`, the `entries` broadcast to the variable's shape.

    What is computed from a large mask has only a few distinct bounds. Then `entries` lists those,
    and `codes` picks one for each element, in a byte where the bounds themselves would take 17.
    """

    entries: Bounds
    codes: np.ndarray | None = None

    @staticmethod
    def of(entries: Bounds, codes: tuple[np.ndarray, ...]) -> "_Palette":
        """The bounds `entries[codes]`."""
        fields = np.broadcast_arrays(*entries)
        if not fields[0].size <= LARGE < np.broadcast(*codes).size:
            return _Palette(Bounds(*(compress(np.asarray(field[codes])) for field in fields)))
        used = np.zeros(fields[0].shape, bool)
        used[codes] = True
        rows, places = np.unique(np.stack(fields, -1)[used], axis=0, return_inverse=True)
        recoded = np.zeros(used.shape, np.min_scalar_type(len(rows)))
        recoded[used] = places.ravel()
        distinct = Bounds(rows[:, 0], rows[:, 1], rows[:, 2] > 0)
        if len(rows) == 1:
            return _Palette(Bounds(*(field.reshape(()) for field in distinct)))
        return _Palette(distinct, shared(compress(recoded[codes])))

    def spread(self, field: np.ndarray) -> np.ndarray:
        """Lays something that is known for each entry out over the elements."""
        return field if self.codes is None else compress(field[self.codes])

    @property
    def bounds(self) -> Bounds:
        return Bounds(*map(self.spread, self.entries))

    @property
    def is_uniform(self) -> bool:
        return all(field.size == 1 for field in self.entries)


_ANYTHING = _Palette(Bounds.of((-np.inf, np.inf)))


def _palette(var: Var) -> _Palette:
    with np.errstate(all="ignore"):
        return memoised(var, _derive, _derived_from)


def bounds(var: Var) -> Bounds:
    return _palette(var).bounds


def hull(var: Var) -> Interval:
    """One interval that holds all of a variable's elements."""
    entries = _palette(var).entries
    return Interval(entries.low.min(), entries.high.max())


def nonzero(var: Var) -> np.ndarray:
    """Whether each element is sure not to be zero."""
    return (own := _palette(var)).spread(own.entries.nonzero)


def declare(var: Var, low: Any, high: Any, nonzero: Any = False) -> None:
    ends = [compress(np.asarray(end)) for end in (low, high)]
    var.facts[_derive] = _Palette(Bounds.of(ends, nonzero))


def zeros(var: Var, known: Known) -> Mask:
    """The elements that are zero whatever the input is."""
    table = cases(var)
    if table is not None and (table.key is None or known(table.key).table.all()):
        return Mask.of(table.table == 0, table.key, table.at)
    return Mask.where((own := _palette(var)).spread(own.entries.zero)) if is_real(var) else NONE


def holds(condition: Any, mask: Mask) -> bool:
    """Whether a per-element fact is true throughout `mask`."""
    return not mask - Mask.where(condition)


_SMOOTH_ABOVE_ZERO = {"sqrt", "rsqrt", "log", "log2", "pow", "lgamma", "digamma"}
_ROUGH = "log1p cbrt asin acos acosh atanh erf_inv logit ndtri cholesky rem remainder wrapped_angle"


def may_be_singular(op: Op) -> bool:
    """Whether finite operands may give a jump, or a result or a derivative that is not finite."""
    if op.name == "call":
        return any(map(may_be_singular, op.covers))
    if op.name == "div" or (op.name == "integer_pow" and op.params["y"] < 0):
        return op.ins[-1].live and not nonzero(op.ins[-1]).all()
    if op.name in _SMOOTH_ABOVE_ZERO:
        return op.ins[0].live and not _palette(op.ins[0]).entries.positive.all()
    return op.name in _ROUGH.split() and op.ins[0].live


def is_real(var: Var) -> bool:
    return any(jnp.issubdtype(var.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))


# Other arithmetic on integers may wrap around.
_NO_OVERFLOW = ("remainder", "rem", "select_n", "identity")


def _derived_from(var: Var) -> Sequence[Var]:
    op = var.producer
    if not is_real(var) or fixed(var) is not None:
        return []
    if op is None:
        return [var.outer] if var.outer else []
    if op.name in _RULES:
        return op.ins if is_float(var) or op.name in _NO_OVERFLOW else []
    return op.ins if any(isinstance(link, Copies) for _, _, link in rule_of(op).links(op)) else []


def _derive(var: Var) -> _Palette:
    if not is_real(var):
        return _ANYTHING
    if (value := fixed(var)) is not None:
        return _exactly(value)
    op, operands = var.producer, [v.facts[_derive] for v in _derived_from(var)]
    if not operands:
        return _Palette(Bounds.of((0, 1))) if var.dtype == bool else _ANYTHING
    if op is None:
        return operands[0] if var.is_copy else _part(operands[0].bounds, var)
    if op.name in _RULES:
        return _by_rule(functools.partial(_RULES[op.name], op), operands)
    return _moved(op, op.outs.index(var), operands)


def _exactly(value: np.ndarray) -> _Palette:
    if value.size > LARGE:
        ends = np.array([value.min(), value.max()])
        if ((is_high := value == ends[1]) | (value == ends[0])).all():
            return _Palette(Bounds.of((ends, ends)), shared(is_high.view(np.uint8)))
    return _Palette(Bounds.of((value, value)))


def _part(whole: Bounds, var: Var) -> _Palette:
    """Bounds on any slice along the first axis, or on any device's block."""
    assert var.outer is not None
    if not var.outer.size:
        return _ANYTHING
    rank = len(var.outer.shape)
    axes = (0,) if rank > len(var.shape) else tuple(range(rank))
    low, high, nonzero = (ranked(array, rank) for array in whole)
    return _Palette(Bounds.of((low.min(axes), high.max(axes)), nonzero.all(axes)))


def _by_rule(rule: Callable[..., Bounds], operands: list[_Palette]) -> _Palette:
    """If it can, applies the rule to each combination of entries, and not to each element."""
    codes = tuple(own.codes for own in operands if own.codes is not None)
    few = codes and all(own.codes is not None or own.is_uniform for own in operands)
    if not few or math.prod(sizes := [own.entries.low.size for own in operands]) > LARGE:
        return _Palette(rule(*(own.bounds for own in operands)))
    grid = zip(operands, np.indices(sizes), strict=True)
    table = rule(*(Bounds(*(field.ravel()[i] for field in own.entries)) for own, i in grid))
    shape = [size for size in sizes if size > 1]
    return _Palette.of(Bounds(*(np.broadcast_to(f, sizes).reshape(shape) for f in table)), codes)


def _moved(op: Op, result: int, operands: list[_Palette]) -> _Palette:
    links = [
        (operands[i], link)
        for i, j, link in rule_of(op).links(op)
        if j == result and isinstance(link, Copies)
    ]
    if all(own is _ANYTHING for own, _ in links):
        return _ANYTHING
    first, covered = links[0][0], op.name in ("concatenate", "stack") or links[0][1].total
    if covered and all(own.is_uniform and own.entries == first.entries for own, _ in links):
        return _Palette(Bounds(*(field.reshape(()) for field in first.entries)))
    # Entry 0 is for the elements that are copied from nowhere, as from past the end.
    tables = [np.broadcast_arrays(*own.entries) for own in (_ANYTHING, *(own for own, _ in links))]
    starts = np.cumsum([table[0].size for table in tables])
    dtype, codes = np.min_scalar_type(starts[-1]), np.zeros((), np.uint8)
    for (own, link), table, start in zip(links, tables[1:], starts, strict=False):
        numbers = own.spread(ids(table[0].shape, start).astype(dtype))
        codes = np.maximum(codes, link.move(ranked(numbers, len(link.source)), 0))
    entries = Bounds(*(np.concatenate(field, None) for field in zip(*tables, strict=True)))
    return _Palette.of(entries, (codes,))


# The rules. Besides the interval, each says where the result cannot be zero.


def _add(op: Op, a: Bounds, b: Bounds) -> Bounds:
    one_sign = ((a.low >= 0) & (b.low >= 0)) | ((a.high <= 0) & (b.high <= 0))
    return Bounds.of(a.interval + b.interval, one_sign & (a.nonzero | b.nonzero))


def _neg(op: Op, a: Bounds) -> Bounds:
    return Bounds(*-a.interval, a.nonzero)


def _mul(op: Op, a: Bounds, b: Bounds) -> Bounds:
    return Bounds.of(a.interval * b.interval, a.nonzero & b.nonzero)


def _reciprocal(a: Bounds) -> Bounds:
    return Bounds.of(a.interval.reciprocal(), True)


# Functions that are zero only at zero, and those that never are.
_ZERO_AT_ZERO = "square integer_pow expm1 log1p sqrt cbrt tanh atanh sinh asinh atan asin erf"
_NEVER_ZERO = "exp exp2 logistic erfc ndtr rsqrt"


def _curve(curve: Curve, op: Op, a: Bounds) -> Bounds:
    nonzero = a.nonzero if op.name in _ZERO_AT_ZERO.split() else op.name in _NEVER_ZERO.split()
    return Bounds.of(a.interval.through(curve.value, curve.start, curve.end), nonzero)


def _integer_pow(op: Op, a: Bounds) -> Bounds:
    result = _curve(power(abs(op.params["y"])), op, a)
    return _reciprocal(result) if op.params["y"] < 0 else result


def _max(op: Op, a: Bounds, b: Bounds) -> Bounds:
    return Bounds.of(a.interval.maximum(b.interval), a.positive | b.positive)


def _min(op: Op, a: Bounds, b: Bounds) -> Bounds:
    return Bounds.of(a.interval.minimum(b.interval), a.nonzero & b.nonzero)


def _select(op: Op, which: Bounds, *choices: Bounds) -> Bounds:
    first, last = (np.clip(end, 0, len(choices) - 1) for end in which.interval)
    result: Any = (np.inf, -np.inf, True)
    for i, choice in enumerate(choices):
        merges = zip((np.minimum, np.maximum, np.logical_and), result, choice, strict=True)
        result = [np.where((first <= i) & (i <= last), f(old, new), old) for f, old, new in merges]
    return Bounds(*result)


def _logaddexp(op: Op, a: Bounds, b: Bounds) -> Bounds:
    return Bounds.of(a.interval.logaddexp(b.interval), (a.low >= 0) | (b.low >= 0))


def _total(op: Op, a: Bounds) -> Bounds:
    """A sum, running or not, of terms that all have one sign has that sign."""
    above, below = (a.low >= 0).all(), (a.high <= 0).all()
    nonzero = (above or below) and a.nonzero.all() and op.ins[0].size > 0
    return Bounds.of((0 if above else -np.inf, 0 if below else np.inf), nonzero)


def _remainder(op: Op, a: Bounds, b: Bounds) -> Bounds:
    """It has the sign of the divisor, or for `rem` that of the dividend."""
    size = np.maximum(np.maximum(-b.low, b.high) - (not is_float(op.out)), 0)
    if op.name == "rem" and not is_float(op.out):  # By zero, it gives the dividend.
        size = np.where(b.nonzero, size, np.inf)
    signed = a if op.name == "rem" else b
    return Bounds.of((np.where(signed.low < 0, -size, 0), np.where(signed.high > 0, size, 0)))


def _erf_inv(op: Op, a: Bounds) -> Bounds:
    return Bounds.of((np.where(a.low < 0, -np.inf, 0), np.where(a.high > 0, np.inf, 0)), a.nonzero)


def _logit(op: Op, a: Bounds) -> Bounds:
    return Bounds.of(a.interval.through(lambda xp, x: xp.log(x) - xp.log1p(-x), 0, 1))


_RULES: dict[str, Callable[..., Bounds]] = {
    **{name: functools.partial(_curve, curve) for name, curve in CURVES.items()},
    **dict.fromkeys(["identity", "convert_element_type", "stop_gradient"], lambda op, a: a),
    **dict.fromkeys([*RETYPING - {"device_put"}, "copy", "name"], lambda op, a: a),
    **dict.fromkeys(["reduce_sum", "cumsum"], _total),
    **dict.fromkeys(["add", "add_any"], _add),
    "sub": lambda op, a, b: _add(op, a, _neg(op, b)),
    "neg": _neg,
    "mul": _mul,
    "div": lambda op, a, b: _mul(op, a, _reciprocal(b)),
    "abs": lambda op, a: Bounds.of(a.interval.through(lambda xp, x: abs(x)), a.nonzero),
    "integer_pow": _integer_pow,
    "pow": lambda op, a, _: Bounds.of((np.where(a.low >= 0, 0, -np.inf), np.inf), a.nonzero),
    "max": _max,
    "min": _min,
    "clamp": lambda op, low, a, high: _min(op, _max(op, a, low), high),
    "select_n": _select,
    "logaddexp": _logaddexp,
    "logit": _logit,
    **dict.fromkeys(["remainder", "rem"], _remainder),
    "wrapped_angle": lambda op, a: Bounds.of((-np.pi, np.pi)),
    "erf_inv": _erf_inv,
    "sin": lambda op, a: Bounds.of(a.interval.sine(0)),
    "cos": lambda op, a: Bounds.of(a.interval.sine(np.pi / 2)),
}
