"""Moves an observation back through one operation, whose other operands are known.

These are the common steps, such as a location and a scale. Unlike the inverse's planner, they keep
a validity and a Jacobian for each element, which costs no reduction. `regions.py` does the rest.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._inverse import UNARY, ScalarInverse
from ..digits import tails
from ..digits.offsets import NOTHING, Offset, quiet_exp
from ..draws import draw_of, draws_in
from ..laws.discrete import INTEGERS
from ..laws.law import Measure, precise
from ..refusals import described
from .choosers import constant_of, draw_behind, is_bit
from .guards import bounds_of, ends_of, may_reach, presume, stays_within
from .knowledge import Knowledge, Var, evaluated, is_inexact
from .links import offset_of, read_closely
from .named import last_step
from .observations import Observation
from .scoring import compare, observe, score_draw

_LONGEST_CHAIN = 32  # How far a step looks for its draw.
_MOST_TRIED = 1024  # A draw with no more values than this has each tried, and nothing undone.
_ROOTS = {"sqrt": 1 / 2, "rsqrt": -1 / 2, "cbrt": 1 / 3}

Undo = Callable[[Knowledge, Any, int, Observation], Observation | None]


def step_back(known: Knowledge, var: Var) -> bool:
    """Takes one step from a pending variable, if there is one."""
    eqn = last_step(known, var)
    name, unknown = eqn.primitive.name, [i for i, v in enumerate(eqn.invars) if not known.knows(v)]
    if draws_in(eqn):
        if is_ready := bool(draw_of(eqn)) and not unknown:
            score_draw(known, eqn)
        return is_ready
    if not unknown:
        value = evaluated(eqn, *map(known.read, eqn.invars))[eqn.outvars.index(var)]
        compare(known, var, known.pending.pop(var), value, known.level_of(eqn))
        known.mend(var, [], lambda: value)
        return True
    if name in ("concatenate", "stack"):
        return _take_apart(known, eqn)
    source = eqn.invars[unknown[0]]
    is_fold = eqn in known.signs or (_is_symmetric(known, source) and half_of(known, eqn))
    if (len(unknown) > 1 and not is_fold) or source.aval.size != var.aval.size:
        return False
    undo = _unfolded if is_fold else _RULES.get(name)
    if not undo or jnp.issubdtype(var.aval.dtype, jnp.complexfloating):
        return False
    raw = (seen := known.pending[var]).value
    if is_inexact(var) and name not in (*_MOVES, "convert_element_type"):
        draw = _draw_at_end(known, source)
        if draw and draw.cases and len(draw.cases[: _MOST_TRIED + 1]) <= _MOST_TRIED:
            return False  # Trying each is exact, even where two give one value.
        if draw and draw.law.measure is not Measure.COUNT and seen.jacobian is None:
            seen = seen.requiring(~jnp.isinf(raw)).but(value=jnp.where(jnp.isinf(raw), 1, raw))
    if (earlier := undo(known, eqn, unknown[0], seen)) is None:
        return False
    del known.pending[var]
    observe(known, source, earlier)
    if seen.mask is None:
        own = None if earlier.valid is seen.valid or name in _MOVES else earlier.valid
        after = known.given[var] if seen.value is raw else seen.value.astype(var.aval.dtype)
        known.mend(var, eqn.invars, functools.partial(_mended, known, eqn, unknown[0], own, after))
    return True


def _draw_at_end(known: Knowledge, var: Var) -> Any:
    """The `Draw` that a variable is an elementwise function of, if there is one."""
    for _ in range(_LONGEST_CHAIN):
        eqn = last_step(known, var)
        unknown = {v for v in eqn.invars if not known.knows(v)}
        if len(unknown) != 1 or not (eqn.primitive.name in _RULES or half_of(known, eqn)):
            return draw_of(eqn)
        (var,) = unknown
    return draw_of(eqn)


def _mended(known: Knowledge, eqn: Any, i: int, valid: Any, after: Any, *operands: Any) -> Any:
    """The observed value, or where that is invalid, what the operation makes of a valid operand."""
    before = known.given[eqn.invars[i]]
    if operands[i] is before and valid is None:
        return after
    if eqn.primitive.name in _MOVES:
        return evaluated(eqn, *operands)[0]
    is_kept = (operands[i] == before) & (True if valid is None else valid)
    return jnp.where(is_kept, after, evaluated(eqn, *lax.stop_gradient(operands))[0])


def _take_apart(known: Knowledge, eqn: Any) -> bool:
    var, is_stack = eqn.outvars[0], eqn.primitive.name == "stack"
    axis, seen = eqn.params["axis" if is_stack else "dimension"], known.pending.pop(var)
    sizes = [1 if is_stack else v.aval.shape[axis] for v in eqn.invars]
    for source, end, size in zip(eqn.invars, itertools.accumulate(sizes), sizes, strict=True):
        index = (slice(None),) * axis + (end - 1 if is_stack else slice(end - size, end),)
        observe(known, source, seen.moved(functools.partial(_indexed, index)))

    def joined(*pieces: Any) -> Any:
        is_same = all(x is known.given.get(v, x) for v, x in zip(eqn.invars, pieces, strict=True))
        return known.given[var] if is_same else evaluated(eqn, *pieces)[0]

    if seen.mask is None and known.knows(*eqn.invars):
        known.mend(var, eqn.invars, joined)
    return True


# Operations that move elements


def _indexed(index: Any, x: Any, _: Any) -> Any:
    return x[index]


def _same(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    return seen if i == 0 else None


def _reshaped(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    axes = eqn.params.get("broadcast_dimensions", ())
    if (eqn.primitive.name == "reshape" and eqn.params["dimensions"]) or sorted(axes) != [*axes]:
        return None
    return seen.moved(lambda x, _: x.reshape(eqn.invars[0].aval.shape))


def _transposed(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation:
    return seen.moved(lambda x, _: x.transpose(np.argsort(eqn.params["permutation"]).tolist()))


def _reversed(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation:
    return seen.moved(lambda x, xp: xp.flip(x, eqn.params["dimensions"]))


# Arithmetic


def _through(
    seen: Observation, x: Any, log_slope: Any, eps: float, size: Any = None
) -> Observation:
    """The observation of x, given that of y. A sum also rounds by the `size` of a term."""

    def slack() -> Any:
        y, own = lax.stop_gradient((seen.value, x))
        errors = 2 * eps * (jnp.abs(y) + (0 if size is None else jnp.abs(lax.stop_gradient(size))))
        errors += seen.slack() if seen.slack else 0
        gain = 1 if log_slope is None else jnp.exp(-lax.stop_gradient(log_slope))
        least = jnp.where(y == 0, 0, jnp.finfo(own.dtype).tiny)
        return jnp.nan_to_num(errors * gain + 2 * eps * jnp.abs(own), posinf=0) + least

    jacobian = 0.0 if seen.jacobian is None else seen.jacobian
    if log_slope is not None:
        jacobian = -log_slope if seen.jacobian is None else jacobian - log_slope
    return seen.but(value=x, jacobian=jacobian, slack=slack, offset=None, saturates=False)


def _eps(eqn: Any) -> float:
    return float(jnp.finfo(eqn.outvars[0].aval.dtype).eps)


def _within(seen: Observation, image: Callable[[Any], Any], point: Any) -> Observation:
    """With `point` in the place of each element that is outside the image. A NaN stays."""
    valid = image(seen.value) | (seen.value != seen.value)
    return seen.requiring(valid).but(value=jnp.where(valid, seen.value, point))


def _unary(
    f: ScalarInverse, known: Knowledge, eqn: Any, i: int, seen: Observation, name: str = ""
) -> Any:
    if not is_inexact(eqn.outvars[0]):
        return seen.but(value=f.inverse(seen.value))
    name, y, usual = name or eqn.primitive.name, seen.value, seen
    if name == "neg":
        earlier = _through(seen, -y, None, _eps(eqn))
        return _with_offset(earlier, seen, seen.mapped_offset(Offset.negated))
    near = tails.taken(name, y, seen.offset()) if seen.offset and name in tails.MAKES else None
    if f.image and f.point:
        if (draw := _draw_at_end(known, eqn.invars[0])) and draw.law.whole and name in UNARY:
            # A function that saturates gives its limit for many counts.
            inward = jnp.nextafter(lax.stop_gradient(y), jnp.asarray(f.point[1], y.dtype))
            is_limit = f.image(inward) & ~f.image(y)
            seen = seen.but(value=jnp.where(is_limit & (y != 0), jnp.nan, y))
            near = None
        seen = seen.but(value=jnp.where(near[0], f.point[1], y)) if near else seen
        seen = _within(seen, f.image, f.point[1])
    x = quiet_exp(y, f.inverse) if name in ("log", "log1p", "asinh") else f.inverse(seen.value)
    x = jnp.where(*near, x) if near else x
    log_slope = f.log_slope and f.log_slope(x, seen.value)
    earlier = _through(seen, x, log_slope, _eps(eqn))
    if near:
        earlier = earlier.but(
            slack=functools.partial(_slack_near, usual, x, log_slope, _eps(eqn), near[0])
        )
    is_whole_step = name in tails.INVERSES and name == eqn.primitive.name
    if is_whole_step and (is_reached := may_reach(known, eqn, y)) is not None:
        earlier = earlier.requiring(is_reached)
    offset = tails.of_operand(name, y, usual.offset if usual.saturates else None)
    return earlier.but(offset=offset, saturates=offset is not None)


def _composed(outer: str, inner: str, known: Knowledge, eqn: Any, i: int, seen: Observation) -> Any:
    """For `outer(inner(x))`, which JAX computes in another way."""
    for name in (outer, inner):
        seen = _unary(UNARY[name], known, eqn, i, seen, name)
    return seen


def _softplus(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    """The planner's is quicker, if no digits have been lost."""
    return _composed("log1p", "exp", known, eqn, i, seen) if seen.saturates else None


def _odds(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    low, high = bounds_of(known, eqn.invars[0])
    return _composed("exp", "logit", known, eqn, i, seen) if low >= 0 and high <= 1 else None


_ELU = ScalarInverse(
    lambda y: jnp.where(y > 0, y, jnp.log1p(jnp.where(y > 0, 0, y))),
    lambda x, y: jnp.where(x > 0, 0, x),
    lambda y: y > -1,
)


def _tangent(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    """That of an angle whose range is at most one period."""
    if (ends := ends_of(known, eqn.invars[0])) is None:
        return None
    with jax.ensure_compile_time_eval():
        (low, high), eps = (f(*ends) / math.pi for f in (jnp.minimum, jnp.maximum)), _eps(eqn)
        middle, slack = (low + high) / 2, 4 * eps * jnp.maximum(abs(low), abs(high))
        branch, fits = jnp.round(middle), high - low <= 1 + slack
        has_pole = jnp.maximum(branch - low, high - branch) > 0.5 + slack
    if not presume(known, fits, f"The operand of {described(eqn)} spans more than a period."):
        return None
    y, is_far = seen.value, jnp.abs(seen.value) > 1
    _, sign, log = seen.offset().from_zero(y) if seen.offset else Offset.of(y)
    log = jnp.where(is_far, log, 0)
    small, pole = jnp.where(is_far, sign * jnp.exp(-log), y), sign * math.pi / 2
    x = jnp.where(is_far, pole - jnp.arctan(small), jnp.arctan(small))
    shift = math.pi * jnp.where(has_pole, jnp.round(middle - x / math.pi), branch)

    def offset() -> Offset:
        near = Offset(pole + shift, -sign, -log - small**2 / 3)
        own = tails.of_operand("tan", y, seen.offset)
        return near.where(log > 4, own().plus(shift) if own else NOTHING)

    earlier = _through(seen, x + shift, jnp.log1p(small**2) + 2 * log, eps)
    return earlier.but(offset=offset, saturates=True)


def _slack_near(seen: Observation, x: Any, log_slope: Any, eps: float, is_near: Any) -> Any:
    """Once the value has lost all its digits, the sampler's rounding would excuse any x."""
    slack: Any = _through(seen, x, log_slope, eps).slack
    return jnp.where(is_near & ((own := slack()) > 0.25), 8 * eps * abs(lax.stop_gradient(x)), own)


def _with_offset(earlier: Observation, seen: Observation, offset: Any) -> Observation:
    return earlier.but(offset=offset, saturates=seen.saturates)


def _scaled(seen: Observation, undo: Any, log_slope: Any, eps: float) -> Observation:
    """`undo` takes y to x."""
    y = seen.value
    offset = seen.mapped_offset(
        lambda own: own.times(undo(1), -log_slope)._replace(base=undo(own.base))
    )
    if offset and seen.saturates:  # An overflow may come back, and must not reach a gradient.
        (_, sign, log), is_lost = offset(), jnp.isinf(y)
        x = jnp.where(is_lost, sign * quiet_exp(log), undo(jnp.where(is_lost, 1, y)))
    else:
        x = undo(y)
    return _with_offset(_through(seen, x, log_slope, eps), seen, offset)


def _root(seen: Observation, power: Any, eps: float) -> Observation:
    """The observation of a positive x, given that of `x ** power`. x may underflow."""
    y = seen.value
    _, sign, log = (own := seen.offset() if seen.offset else Offset.of(y)).from_zero(y)
    log_x, offset = tails.of_power(y, own, jnp.asarray(1 / power, y.dtype))
    is_zero = (sign == 0) & (y == 0) & (power > 0)
    x = jnp.where(sign > 0, quiet_exp(log_x), jnp.where(is_zero, 0, jnp.where(y == y, 1, y)))
    at_zero = jnp.where(power == 1, 0, (1 - lax.stop_gradient(power)) * jnp.inf)
    log_slope = jnp.log(jnp.abs(power)) + jnp.where(is_zero, at_zero, log - log_x)
    earlier = _through(seen.requiring((sign > 0) | is_zero | (y != y)), x, log_slope, eps)
    return earlier.but(offset=lambda: offset, saturates=True)


def _power(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    """That of a continuous value which is never negative. The planner takes any other."""
    draw = None if i else _draw_at_end(known, eqn.invars[0])
    if not (draw and draw.law.measure is Measure.VOLUME):
        return None
    failure = f"The base of {described(eqn)} may be negative."
    if not stays_within(known, eqn.invars[0], 0, math.inf, failure):
        return None
    power = _other(known, eqn, 0).astype(seen.value.dtype)
    known.terms.append(jnp.where((power == 0).any(), jnp.nan, 0))
    return _root(seen, power, _eps(eqn))


def _fixed_power(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    """By logarithms if it can be, where a law needs an operand that may not fit a float."""
    name, draw = eqn.primitive.name, _draw_at_end(known, eqn.invars[0])
    power = _ROOTS.get(name) or eqn.params["y"]
    is_positive = name in ("sqrt", "rsqrt") or bounds_of(known, eqn.invars[0])[0] >= 0
    if draw and (draw.law.of_log or draw.law.decay) and is_positive and power:
        return _root(seen, power, _eps(eqn))
    return _unary(UNARY[name], known, eqn, i, seen) if name in UNARY else None


def _other(known: Knowledge, eqn: Any, i: int) -> Any:
    return precise(jnp.asarray(read_closely(known, eqn.invars[1 - i])))


def _log_abs(known: Knowledge, var: Var) -> Any:
    """For a scale `exp(s)` that is just `s`."""
    if (eqn := known.computing(var)) and eqn.primitive.name == "exp":
        return precise(jnp.asarray(read_closely(known, eqn.invars[0])))
    x = precise(jnp.asarray(read_closely(known, var)))
    if known.rounds and (offset := offset_of(known, var)):
        _, sign, log = offset.from_zero(x)
        return jnp.where(sign == 0, jnp.log(jnp.abs(lax.stop_gradient(x))), log)
    return jnp.log(jnp.abs(x))


def _sum(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation:
    y, k = seen.value, _other(known, eqn, i)
    x = y - k if eqn.primitive.name != "sub" else k - y if i else y + k
    if not is_inexact(eqn.outvars[0]):
        return seen.but(value=x)

    def offset() -> Offset:
        own = seen.offset() if seen.offset else Offset.of(jnp.where(k == 0, 0, y))
        is_sum = eqn.primitive.name != "sub"
        return own.plus(-k) if is_sum else own.negated().plus(k) if i else own.plus(k)

    return _with_offset(_through(seen, x, None, _eps(eqn), k), seen, offset)


def _product(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    """It declines if the factor may well be zero, which hides the draw."""
    factor, y = eqn.invars[1 - i], seen.value
    constant: Any = (
        None if known.levels[factor] else known.given.get(factor, constant_of(known, factor))
    )
    is_constant = not (constant is None or isinstance(constant, jax.core.Tracer))
    if not is_constant:
        draw = draw_behind(known, eqn.invars[i])
        if is_bit(known, factor) or (draw and draw.cases):
            return None
    elif not np.all(np.asarray(constant)):
        return None
    k = _other(known, eqn, i)
    if not is_inexact(eqn.outvars[0]):
        size = np.abs(constant).max() if is_constant else 1
        if _may_wrap(known, eqn.invars[i], y.dtype, size):
            return None
        known.terms.append(jnp.where((k == 0).any(), jnp.nan, 0))
        return seen.requiring(y % k == 0).but(value=y // k)
    return _scaled(seen, lambda y: y / k, _log_abs(known, factor), _eps(eqn))


def _may_wrap(known: Knowledge, var: Var, dtype: Any, factor: Any = 1) -> bool:
    """Whether integers may pass the range of a type. Counts stay far below that of an int32."""
    if dtype.kind != "i" or dtype.itemsize < 4:
        return True
    eqns = known.ancestors([var], lambda var: not known.knows(var))
    draws = (draw_of(own) for eqn in eqns for own in draws_in(eqn))
    ends = (end for draw in draws if draw.law is INTEGERS for end in draw.bounds)
    return any(end is not None and abs(end) * max(int(factor), 128) >= 2**31 for end in ends)


def _quotient(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    if not is_inexact(eqn.outvars[0]):
        return None
    k = _other(known, eqn, i)
    if i == 0:
        if known.rounds:  # A divisor that has underflowed must not take the value's sign away.
            least = (
                4 * jnp.finfo(k.dtype).tiny / jnp.clip(abs(lax.stop_gradient(seen.value)), 1e-9, 1)
            )
            k = jnp.where(abs(k) < least, jnp.copysign(least, k), k)
        return _scaled(seen, lambda y: y * k, -_log_abs(known, eqn.invars[1]), _eps(eqn))
    known.terms.append(jnp.where((k == 0).any(), jnp.nan, 0))
    y, offset = seen.value, seen.mapped_offset(lambda own: tails.of_quotient(k, seen.value, own))
    _, sign, log = seen.offset().from_zero(y) if seen.offset else Offset.of(y)
    is_lost = (y == 0) | jnp.isinf(y)
    x = jnp.where(is_lost, k * sign * quiet_exp(-log), k / jnp.where(is_lost, 1, y))
    within = seen.requiring((sign != 0) | (y != y))
    earlier = _through(within, jnp.where(within.valid, x, 1), 2 * log - jnp.log(abs(k)), _eps(eqn))
    return _with_offset(earlier, seen, offset)


def _converted(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation | None:
    """A cast between floats only rounds, as any operation does."""
    old, new, y = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype, seen.value
    if old == new or (is_inexact(eqn.invars[0]) and is_inexact(eqn.outvars[0])):
        draw = _draw_at_end(known, eqn.invars[0]) if new.itemsize < old.itemsize else None
        if not (draw and draw.law.whole):
            return seen
        return None if draw.cases else _through(seen, y, None, _eps(eqn) / 4)
    if is_inexact(eqn.invars[0]):  # It rounds, unless the floats hold counts.
        draw = draw_behind(known, eqn.invars[0])
        holds_counts = draw and draw.law.whole and new.itemsize >= 4
        return seen.but(value=precise(y.astype(old))) if holds_counts else None
    if not is_inexact(eqn.outvars[0]):
        is_narrower = new == np.bool_ or new.itemsize < old.itemsize
        if is_narrower and _may_wrap(known, eqn.invars[0], new):
            return None
        return seen.requiring(y.astype(old).astype(new) == y).but(value=y.astype(old))
    draw = _draw_at_end(known, eqn.invars[0])
    if draw and draw.cases and 2 / _eps(eqn) < draw.cases[-1] < 2**16:
        return None
    x, slack = jnp.round(y).astype(old), seen.slack() if seen.slack else 0
    is_whole = jnp.abs(y - x.astype(y.dtype)) <= slack
    # An integer cannot hand a NaN on. And past some size, several integers round to one float.
    is_unclear = is_whole & ((jnp.abs(y) >= 2 / _eps(eqn)) | (slack >= 0.5))
    known.terms.append(Observation(jnp.where(is_unclear, jnp.nan, y), mask=seen.mask).penalty())
    return seen.requiring(is_whole | jnp.isnan(y)).but(
        value=x, jacobian=None, slack=None, offset=None
    )


# Even functions


def half_of(known: Knowledge, eqn: Any) -> ScalarInverse | None:
    """If an operation is an even function of one real operand, its inverse on the right half."""
    name, ins = eqn.primitive.name, eqn.invars
    if not ins or jnp.issubdtype(ins[0].aval.dtype, jnp.complexfloating):
        return None
    if name == "abs":
        return ScalarInverse(lambda y: y, None, lambda y: y >= 0, point=(1, 1))
    if not is_inexact(ins[0]):
        return None
    if name == "cosh":
        return ScalarInverse(
            inverse=jnp.arccosh,
            log_slope=lambda x, y: (jnp.log(y - 1) + jnp.log(y + 1)) / 2,
            image=lambda y: y >= 1,
            point=(0, 2.0),
        )
    if not (power := _even_power(known, eqn)):
        return None
    return ScalarInverse(
        jnp.sqrt if power == 2 else lambda y: y ** (1 / power),
        lambda x, y: np.log(abs(float(power))) + (power - 1) * jnp.log(x),
        lambda y: y >= 0 if power > 0 else y > 0,
        point=(1, 1),
    )


def _even_power(known: Knowledge, eqn: Any) -> Any:
    name, ins = eqn.primitive.name, eqn.invars
    is_square = name == "square" or (name == "mul" and ins[0] is ins[1])
    power = 2 if is_square else eqn.params["y"] if name == "integer_pow" else None
    if name == "pow" and not known.knows(ins[0]):
        power = constant_of(known, ins[1])
    return None if not power or power % 2 else power


def _is_symmetric(known: Knowledge, var: Var) -> bool:
    """Whether it is a draw whose sign changes neither its density nor anything else."""
    draw = draw_of(known.producers[var])
    return bool(draw and draw.law.is_even and known.is_read_once(var))


def _unfolded(known: Knowledge, eqn: Any, i: int, seen: Observation) -> Observation:
    half = half_of(known, eqn)
    assert half is not None
    if not is_inexact(eqn.outvars[0]):
        seen = seen.requiring(seen.value >= 0)
    if seen.saturates and (power := _even_power(known, eqn)):
        earlier = _root(seen, power, _eps(eqn))
    else:
        earlier = _unary(half, known, eqn, i, seen)
    if seen.saturates and eqn.primitive.name == "abs":
        earlier = _with_offset(earlier, seen, seen.offset)
    if eqn not in known.signs:
        return earlier.but(jacobian=earlier.jacobian + math.log(2))
    signs = known.signs[eqn].astype(earlier.value.dtype)
    offset = earlier.mapped_offset(lambda offset: offset.times(signs, 0))
    return earlier.but(value=earlier.value * signs, offset=offset)


_COPIES = "copy device_put name reshard sharding_constraint stage stop_gradient"
_MOVES: dict[str, Undo] = {
    **dict.fromkeys(_COPIES.split(), _same),
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim"], _reshaped),
    "transpose": _transposed,
    "rev": _reversed,
}
_RULES: dict[str, Undo] = {
    **_MOVES,
    **{name: functools.partial(_unary, f) for name, f in UNARY.items()},
    **dict.fromkeys([*_ROOTS, "integer_pow"], _fixed_power),
    "elu": functools.partial(_unary, _ELU),
    "log_ndtr": functools.partial(_composed, "log", "ndtr"),
    "odds": _odds,
    "softplus": _softplus,
    "tan": _tangent,
    **dict.fromkeys(["add", "add_any", "sub"], _sum),
    "mul": _product,
    "div": _quotient,
    "pow": _power,
    "convert_element_type": _converted,
}
