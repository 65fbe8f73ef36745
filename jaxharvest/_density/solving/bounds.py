"""Finds the range of an unknown variable, from the support of the draw that it comes from.

`bounds_of` gives two Python numbers for the whole array, which may be infinite, and follows only
constants. `ends_of` gives each element's own ends, which may be traced, but needs a bounded draw.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..draws import draw_of
from .constants import constant_of, is_constant, value_of_constant
from .knowledge import Knowledge, Var, evaluated, is_inexact
from .links import result_at
from .named import last_step

_UNBOUNDED = -np.inf, np.inf
_COPIES = ("copy", "convert_element_type")
_LINEAR = {*_COPIES, "add", "sub", "neg", "mul", "div"}
_MONOTONE = {"exp", "expm1", "log", "log1p", "logistic", "sqrt", "pow", "max", "min"}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_COPIES, np.positive),
    **dict(add=np.add, sub=np.subtract, neg=np.negative, mul=np.multiply, div=np.divide),
    **dict(exp=np.exp, log=np.log, log1p=np.log1p, logistic=lambda x: 1 / (1 + np.exp(-x))),
    # These are NaN for an operand that takes them beyond where they are monotone.
    **dict(pow=lambda x, k: np.exp(k * np.log(x)), odds=lambda p: np.exp(np.log(p / (1 - p)))),
}


def clipped_operand(known: Knowledge, eqn: Any, on_trust: bool = False) -> int | None:
    """If a `max` or a `min` only keeps a probability off 0 or 1, the index of that operand.

    With `on_trust`, a limit just inside 0 or 1 is taken to show that the operand is a probability.
    """
    if eqn.primitive.name not in ("max", "min") or not is_inexact(out := eqn.outvars[0]):
        return None
    is_min, info = eqn.primitive.name == "min", jnp.finfo(out.aval.dtype)
    for i, (var, other) in enumerate([eqn.invars, eqn.invars[::-1]]):
        if var.aval.shape == out.aval.shape and (limit := constant_of(known, other)) is not None:
            depth, most = (1 - limit, info.eps) if is_min else (limit, info.tiny)
            if depth <= most and (depth > 0 if on_trust else _is_inside(known, var, is_min)):
                return i
    return None


def _is_inside(known: Knowledge, var: Var, is_upper: bool) -> bool:
    low, high = bounds_of(known, var)
    return high <= 1 if is_upper else low >= 0


def bounds_of(known: Knowledge, var: Var, depth: int = 8) -> tuple[float, float]:
    """Constant bounds on an unknown variable, from its draw and the steps since."""
    if known.knows(var) or not depth:
        return _UNBOUNDED
    if draw := draw_of(eqn := last_step(known, var)):
        low, high = draw.bounds
        return -np.inf if low is None else low, np.inf if high is None else high
    if (i := clipped_operand(known, eqn)) is not None:
        return bounds_of(known, eqn.invars[i], depth - 1)
    f, constants = _ON_NUMBERS.get(eqn.primitive.name), [constant_of(known, v) for v in eqn.invars]
    is_real = jnp.issubdtype(var.aval.dtype, jnp.floating)
    if not (f and is_real and constants.count(None) == 1):
        return _UNBOUNDED
    ends = np.array(bounds_of(known, eqn.invars[i := constants.index(None)], depth - 1), float)
    ends += 0.0  # A lower end of -0.0 would give a quotient the wrong sign.
    with np.errstate(all="ignore"):
        results = f(*constants[:i], ends, *constants[i + 1 :])
    has_pole = f is np.divide and i == 1 and ends[0] < 0 <= ends[1]
    return _UNBOUNDED if has_pole or np.isnan(results).any() else (min(results), max(results))


def stays_within(known: Knowledge, var: Var, low: float, high: float, failure: str) -> bool:
    """Whether an unknown variable may be presumed to lie between `low` and `high`."""
    least, most = bounds_of(known, var)
    if low <= least and most <= high:
        return True
    if (ends := ends_of(known, var)) is None:
        return False
    with jax.ensure_compile_time_eval():
        holds = (low <= jnp.minimum(*ends)) & (jnp.maximum(*ends) <= high)
    return presume(known, holds, failure)


def presume(known: Knowledge, holds: Any, failure: str) -> bool:
    """Whether a condition may be relied on. If it is traced, the density is NaN where it fails."""
    if not isinstance(holds, jax.core.Tracer):
        return bool(np.asarray(holds).all())
    _jax.check_under_checkify(holds.all(), failure)
    known.doubts.append(~holds.all())
    return True


def may_reach(known: Knowledge, step: Any, y: Any) -> Any:
    """Whether `y` is between a monotone step's results at the ends of its draw, or None.

    Checking the draw would not do. Far in a tail, `y` may be well out of range although its draw is
    within rounding of an end.
    """
    chain = known.unknown_ancestors(step.invars)
    if len(chain) < 3 or ends_of(known, step.invars[0]) is None:
        return None
    a, b = (lax.stop_gradient(result_at(known, step, chain, x)) for x in _support(known, chain[0]))
    slack = 64 * jnp.finfo(step.outvars[0].aval.dtype).eps * (1 + abs(y))
    return ~((y < jnp.minimum(a, b) - slack) | (y > jnp.maximum(a, b) + slack))


def _support(known: Knowledge, eqn: Any) -> list[Any]:
    """The two ends of a draw's elements, or none unless both are known."""
    if not (draw := draw_of(eqn)) or None in draw.law.support:
        return []
    aval, ends = eqn.outvars[0].aval, draw.law.ends(eqn.invars)
    if not known.knows(*eqn.invars):
        ends = draw.bounds if None not in draw.bounds else []
    ends = [_still(known, end) if end in eqn.invars else end for end in ends]
    with jax.ensure_compile_time_eval():
        return [jnp.broadcast_to(end, aval.shape).astype(aval.dtype) for end in ends]


def ends_of(known: Knowledge, result: Var) -> list[Any] | None:
    """A variable's values at both ends of a draw, if it is a monotone function of that alone."""
    first, *eqns = known.unknown_ancestors([result]) or [None]
    if not (first and (support := _support(known, first))):
        return None
    affine, values = {first.outvars[0]}, {first.outvars[0]: support}
    for eqn in eqns:
        name, moving = eqn.primitive.name, [var for var in eqn.invars if var in values]
        if name in ("add", "sub") and affine.issuperset(moving):
            affine.update(eqn.outvars)
        elif len(moving) != 1 or (name in ("div", "pow") and moving[0] is not eqn.invars[0]):
            return None
        elif name in _LINEAR and is_inexact(eqn.outvars[0]):
            affine.update(eqn.outvars if moving[0] in affine else ())
        elif name not in _MONOTONE or (name == "pow" and bounds_of(known, moving[0])[0] < 0):
            return None
        if not all(var in values or known.knows(var) for var in eqn.invars):
            return None
        operands = [values.get(var) or [_still(known, var)] * 2 for var in eqn.invars]
        with jax.ensure_compile_time_eval():
            ends = [evaluated(eqn, *own)[0] for own in zip(*operands, strict=True)]
        values[eqn.outvars[0]] = ends
    return values[result]


def _still(known: Knowledge, var: Var) -> Any:
    """A known variable's value, with no derivative. A constant stays concrete."""
    is_fixed = is_constant(known, var)
    return value_of_constant(known, var) if is_fixed else lax.stop_gradient(known.read(var))
