"""The rules that undo one elementwise operation `y = f(x)`, whose other operands are known.

Each takes the observation of y, and returns that of x, or None to decline.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._inverse import UNARY, ScalarInverse, epsilon
from ..digits import tails
from ..digits.offsets import NOTHING, Offset, quiet_exp
from ..draws import draw_of, draws_among
from ..laws.discrete import INTEGERS
from ..laws.law import Measure, precise
from ..refusals import described
from .bounds import bounds_of, ends_of, may_reach, presume, stays_within
from .choosers import draw_behind, is_bit
from .constants import constant_of
from .knowledge import Knowledge, Level, Var, is_inexact
from .links import offset_of, read_closely
from .observations import Observation

_ROOTS = {"sqrt": 1 / 2, "rsqrt": -1 / 2, "cbrt": 1 / 3}


@dataclasses.dataclass(frozen=True)
class BackStep:
    """An equation to undo.

    Attributes:
        place: The index of its unknown operand.
        draw: The `Draw` that this operand is an elementwise function of, if there is one.
    """

    known: Knowledge
    eqn: Any
    place: int
    draw: Any

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def source(self) -> Var:
        return self.eqn.invars[self.place]

    @property
    def is_inexact(self) -> bool:
        return is_inexact(self.eqn.outvars[0])

    @property
    def eps(self) -> float:
        return epsilon(self.eqn.outvars[0].aval.dtype)

    def other(self) -> Any:
        """The value of the known operand."""
        return precise(jnp.asarray(read_closely(self.known, self.eqn.invars[1 - self.place])))

    def nan_if_zero(self, operand: Any) -> None:
        """Makes the density NaN if a known operand is 0, which leaves x undetermined."""
        self.known.terms.append(jnp.where((operand == 0).any(), jnp.nan, 0))


Undo = Callable[[BackStep, Observation], Observation | None]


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


def _with_offset(earlier: Observation, seen: Observation, offset: Any) -> Observation:
    return earlier.but(offset=offset, saturates=seen.saturates)


def _within(seen: Observation, image: Callable[[Any], Any], point: Any) -> Observation:
    """The observation with `point` in the place of each element outside the image. A NaN stays."""
    valid = image(seen.value) | (seen.value != seen.value)
    return seen.requiring(valid).but(value=jnp.where(valid, seen.value, point))


# Functions of one operand


def _unary(f: ScalarInverse, step: BackStep, seen: Observation, name: str = "") -> Any:
    if not step.is_inexact:
        return seen.but(value=f.inverse(seen.value))
    name, y, usual = name or step.name, seen.value, seen
    if name == "neg":
        earlier = _through(seen, -y, None, step.eps)
        return _with_offset(earlier, seen, seen.mapped_offset(Offset.negated))
    near = tails.taken(name, y, seen.offset()) if seen.offset and name in tails.MAKES else None
    if f.image and f.point:
        if step.draw and step.draw.law.whole and name in UNARY:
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
    earlier = _through(seen, x, log_slope, step.eps)
    if near:
        slack = functools.partial(_slack_near, usual, x, log_slope, step.eps, near[0])
        earlier = earlier.but(slack=slack)
    is_whole_step = name in tails.INVERSES and name == step.name
    if is_whole_step and (is_reached := may_reach(step.known, step.eqn, y)) is not None:
        earlier = earlier.requiring(is_reached)
    offset = tails.of_operand(name, y, usual.offset if usual.saturates else None)
    return earlier.but(offset=offset, saturates=offset is not None)


def _slack_near(seen: Observation, x: Any, log_slope: Any, eps: float, is_near: Any) -> Any:
    """The slack of x, capped where y has lost all its digits, since it would then excuse any x."""
    slack: Any = _through(seen, x, log_slope, eps).slack
    return jnp.where(is_near & ((own := slack()) > 0.25), 8 * eps * abs(lax.stop_gradient(x)), own)


def _composed(outer: str, inner: str, step: BackStep, seen: Observation) -> Any:
    """Undoes `outer(inner(x))`, for a function that JAX computes in another way."""
    for name in (outer, inner):
        seen = _unary(UNARY[name], step, seen, name)
    return seen


def _softplus(step: BackStep, seen: Observation) -> Observation | None:
    """Declines if no digits have been lost, since the planner's inverse is then quicker."""
    return _composed("log1p", "exp", step, seen) if seen.saturates else None


def _odds(step: BackStep, seen: Observation) -> Observation | None:
    low, high = bounds_of(step.known, step.source)
    return _composed("exp", "logit", step, seen) if low >= 0 and high <= 1 else None


_ELU = ScalarInverse(
    lambda y: jnp.where(y > 0, y, jnp.log1p(jnp.where(y > 0, 0, y))),
    lambda x, y: jnp.where(x > 0, 0, x),
    lambda y: y > -1,
)


def _tangent(step: BackStep, seen: Observation) -> Observation | None:
    """Undoes `tan`, if the angle's range is at most one period."""
    if (ends := ends_of(step.known, step.source)) is None:
        return None
    with jax.ensure_compile_time_eval():
        (low, high), eps = (f(*ends) / math.pi for f in (jnp.minimum, jnp.maximum)), step.eps
        middle, slack = (low + high) / 2, 4 * eps * jnp.maximum(abs(low), abs(high))
        branch, fits = jnp.round(middle), high - low <= 1 + slack
        has_pole = jnp.maximum(branch - low, high - branch) > 0.5 + slack
    failure = f"The operand of {described(step.eqn)} spans more than a period."
    if not presume(step.known, fits, failure):
        return None
    y, is_far = seen.value, jnp.abs(seen.value) > 1
    _, sign, log = seen.from_zero()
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


# Powers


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


def _power(step: BackStep, seen: Observation) -> Observation | None:
    """Undoes `x ** k` for a continuous x that is never negative. The planner takes any other."""
    if step.place or not (step.draw and step.draw.law.measure is Measure.VOLUME):
        return None
    failure = f"The base of {described(step.eqn)} may be negative."
    if not stays_within(step.known, step.source, 0, math.inf, failure):
        return None
    power = step.other().astype(seen.value.dtype)
    step.nan_if_zero(power)
    return _root(seen, power, step.eps)


def _fixed_power(step: BackStep, seen: Observation) -> Observation | None:
    """Undoes a root or an integer power, by logarithms if the law needs an x beyond floats."""
    name, draw = step.name, step.draw
    power = _ROOTS.get(name) or step.eqn.params["y"]
    is_positive = name in ("sqrt", "rsqrt") or bounds_of(step.known, step.source)[0] >= 0
    if draw and (draw.law.of_log or draw.law.decay) and is_positive and power:
        return _root(seen, power, step.eps)
    return _unary(UNARY[name], step, seen) if name in UNARY else None


# Arithmetic and casts


def _scaled(seen: Observation, undo: Any, log_slope: Any, eps: float) -> Observation:
    """Undoes a product or a quotient with a known factor. `undo` takes y to x."""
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


def _log_abs(known: Knowledge, var: Var) -> Any:
    """`log|var|`. For a scale `exp(s)`, it is just `s`."""
    if (eqn := known.computing(var)) and eqn.primitive.name == "exp":
        return precise(jnp.asarray(read_closely(known, eqn.invars[0])))
    x = precise(jnp.asarray(read_closely(known, var)))
    if known.rounds and (offset := offset_of(known, var)):
        _, sign, log = offset.from_zero(x)
        return jnp.where(sign == 0, jnp.log(jnp.abs(lax.stop_gradient(x))), log)
    return jnp.log(jnp.abs(x))


def _sum(step: BackStep, seen: Observation) -> Observation:
    y, k = seen.value, step.other()
    x = y - k if step.name != "sub" else k - y if step.place else y + k
    if not step.is_inexact:
        return seen.but(value=x)

    def offset() -> Offset:
        own = seen.offset() if seen.offset else Offset.of(jnp.where(k == 0, 0, y))
        is_sum = step.name != "sub"
        return own.plus(-k) if is_sum else own.negated().plus(k) if step.place else own.plus(k)

    return _with_offset(_through(seen, x, None, step.eps, k), seen, offset)


def _product(step: BackStep, seen: Observation) -> Observation | None:
    """Declines if the known factor may well be zero, which would hide the draw."""
    known, factor, y = step.known, step.eqn.invars[1 - step.place], seen.value
    constant: Any = None
    if known.levels[factor] is Level.ARGUMENTS:
        constant = known.given.get(factor, constant_of(known, factor))
    is_constant = not (constant is None or isinstance(constant, jax.core.Tracer))
    if not is_constant:
        draw = draw_behind(known, step.source)
        if is_bit(known, factor) or (draw and draw.cases):
            return None
    elif not np.all(np.asarray(constant)):
        return None
    k = step.other()
    if not step.is_inexact:
        size = np.abs(constant).max() if is_constant else 1
        if _may_wrap(known, step.source, y.dtype, size):
            return None
        step.nan_if_zero(k)
        return seen.requiring(y % k == 0).but(value=y // k)
    return _scaled(seen, lambda y: y / k, _log_abs(known, factor), step.eps)


def _may_wrap(known: Knowledge, var: Var, dtype: Any, factor: Any = 1) -> bool:
    """Whether integers may overflow a type. Counts are taken to stay far within an int32."""
    if dtype.kind != "i" or dtype.itemsize < 4:
        return True
    draws = map(draw_of, draws_among(known.unknown_ancestors([var])))
    ends = (end for draw in draws if draw.law is INTEGERS for end in draw.bounds)
    return any(end is not None and abs(end) * max(int(factor), 128) >= 2**31 for end in ends)


def _quotient(step: BackStep, seen: Observation) -> Observation | None:
    if not step.is_inexact:
        return None
    k = step.other()
    if step.place == 0:
        if step.known.rounds:  # A divisor that has underflowed must not take the value's sign away.
            size = jnp.clip(abs(lax.stop_gradient(seen.value)), 1e-9, 1)
            least = 4 * jnp.finfo(k.dtype).tiny / size
            k = jnp.where(abs(k) < least, jnp.copysign(least, k), k)
        return _scaled(seen, lambda y: y * k, -_log_abs(step.known, step.eqn.invars[1]), step.eps)
    step.nan_if_zero(k)
    y, offset = seen.value, seen.mapped_offset(lambda own: tails.of_quotient(k, seen.value, own))
    _, sign, log = seen.from_zero()
    is_lost = (y == 0) | jnp.isinf(y)
    x = jnp.where(is_lost, k * sign * quiet_exp(-log), k / jnp.where(is_lost, 1, y))
    within = seen.requiring((sign != 0) | (y != y))
    earlier = _through(within, jnp.where(within.valid, x, 1), 2 * log - jnp.log(abs(k)), step.eps)
    return _with_offset(earlier, seen, offset)


def _converted(step: BackStep, seen: Observation) -> Observation | None:
    """Undoes a cast. One between floats only rounds, as any operation does, and is ignored."""
    old, new, y = step.source.aval.dtype, step.eqn.outvars[0].aval.dtype, seen.value
    if old == new or (is_inexact(step.source) and step.is_inexact):
        if not (new.itemsize < old.itemsize and step.draw and step.draw.law.whole):
            return seen
        return None if step.draw.cases else _through(seen, y, None, step.eps / 4)
    if is_inexact(step.source):  # It rounds, unless the floats hold counts.
        draw = draw_behind(step.known, step.source)
        holds_counts = draw and draw.law.whole and new.itemsize >= 4
        return seen.but(value=precise(y.astype(old))) if holds_counts else None
    if not step.is_inexact:
        is_narrower = new == np.bool_ or new.itemsize < old.itemsize
        if is_narrower and _may_wrap(step.known, step.source, new):
            return None
        return seen.requiring(y.astype(old).astype(new) == y).but(value=y.astype(old))
    if step.draw and step.draw.cases and 2 / step.eps < step.draw.cases[-1] < 2**16:
        return None
    x, slack = jnp.round(y).astype(old), seen.slack() if seen.slack else 0
    is_whole = jnp.abs(y - x.astype(y.dtype)) <= slack
    # An integer cannot hand a NaN on. And past some size, several integers round to one float.
    is_unclear = is_whole & ((jnp.abs(y) >= 2 / step.eps) | (slack >= 0.5))
    marked = Observation(jnp.where(is_unclear, jnp.nan, y), mask=seen.mask)
    step.known.terms.append(marked.penalty())
    seen = seen.requiring(is_whole | jnp.isnan(y))
    return seen.but(value=x, jacobian=None, slack=None, offset=None)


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


def unfolded(step: BackStep, seen: Observation) -> Observation:
    """Undoes an even function, on the side of zero that this case of a sum over signs takes.

    Outside such a sum, the operand is a symmetric draw, and both sides have the same density.
    """
    half = half_of(step.known, step.eqn)
    assert half is not None
    if not step.is_inexact:
        seen = seen.requiring(seen.value >= 0)
    if seen.saturates and (power := _even_power(step.known, step.eqn)):
        earlier = _root(seen, power, step.eps)
    else:
        earlier = _unary(half, step, seen)
    if seen.saturates and step.name == "abs":
        earlier = _with_offset(earlier, seen, seen.offset)
    if step.eqn not in step.known.signs:
        return earlier.but(jacobian=earlier.jacobian + math.log(2))
    signs = step.known.signs[step.eqn].astype(earlier.value.dtype)
    offset = earlier.mapped_offset(lambda offset: offset.times(signs, 0))
    return earlier.but(value=earlier.value * signs, offset=offset)


RULES: dict[str, Undo] = {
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
