"""Where an observation ends: on a draw, which gives it a density, or on a value that is known."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._inverse import epsilon
from ..draws import draw_of, draws_among
from ..keys import CURE
from ..laws import continuous
from ..laws.law import Evidence, Law, Measure, precise, score
from ..refusals import DensityError, described, listed
from .knowledge import Knowledge, Level, Var, evaluated, is_inexact
from .links import linked
from .observations import Observation

_DEPTH = 4
_SUMMING = ("add", "sub", "mul", "reduce_sum", "cumsum", "dot_general", "reshape", "squeeze")


def observe(known: Knowledge, var: Var, seen: Observation) -> None:
    """Notes that a variable is seen to have a value. If it is known, the two are compared."""
    if not seen.value.size or (seen.mask is not None and not seen.mask.any()):
        return
    if var in known.spent:
        raise partly_observed(known, var)
    if known.knows(var):
        compare(known, var, seen, known.read(var), known.levels[var])
    else:
        known.expect(var, seen)


def compare(known: Knowledge, var: Var, seen: Observation, value: Any, level: Level) -> None:
    """Requires that an observed value equals the one that is computed for it."""
    agrees = seen.value == value
    if is_inexact(var):
        if level is Level.CONTINUOUS:
            raise follows_from_others(known, var)
        size = lax.stop_gradient(_size_of_terms(known, var, value, _DEPTH))
        eps = epsilon(precise(size).dtype)
        slack = 2 * eps * precise(size) + (seen.slack() if seen.slack else 0)
        agrees |= (jnp.abs(seen.value - value) <= slack) & jnp.isfinite(slack)
        agrees |= jnp.isnan(seen.value) & jnp.isnan(value)
    seen.ends_on(Measure.COUNT)
    known.terms.append(seen.penalty(agrees))


def _size_of_terms(known: Knowledge, var: Var, value: Any, depth: int) -> Any:
    """A value's size before its terms cancel, which bounds how another sum of them rounds."""
    eqn: Any = known.producers.get(var)
    name = eqn.primitive.name if eqn and known.knows(*eqn.invars) else None
    if not (depth and name in _SUMMING and all(map(is_inexact, eqn.invars))):
        return jnp.abs(value)
    sizes = [_size_of_terms(known, v, known.read(v), depth - 1) for v in eqn.invars]
    return lax.add(*sizes) if name == "sub" else evaluated(eqn, *sizes)[0]


def follows_from_others(known: Knowledge, var: Var) -> DensityError:
    eqn, draws = known.producers.get(var), _draws_behind(known, var)
    what = f"what {described(eqn)} gives" if eqn else "a value that a loop carries"
    source = f", which already determine {listed(draws)}" if draws else ""
    return DensityError(
        f"{what} follows from the other outputs{source}, so together they fill no volume. Return "
        "each draw once. To leave out a site that is computed from others, put it on the "
        "`blocklist` of `jh.reap`."
    )


def partly_observed(known: Knowledge, var: Var) -> DensityError:
    return DensityError(
        f"the result holds only some elements of {listed(_draws_behind(known, var))}, but also "
        "depends on the others. Return all of that draw."
    )


def _draws_behind(known: Knowledge, var: Var) -> list[Any]:
    return draws_among(known.ancestors([var], lambda _: True)[::-1])


def note_counted(known: Knowledge, eqn: Any) -> None:
    """Notes that the density includes a draw, unless it includes another with the same key."""
    number = draw_of(eqn).number
    for rival in known.derivation.rivals.get(number, set()) & known.counted.keys():
        raise DensityError(
            f"one key is used for two draws: {listed([known.counted[rival], eqn])}. {CURE}"
        )
    known.counted[number] = eqn


def score_draw(known: Knowledge, eqn: Any) -> None:
    """Adds the density of a draw whose result is observed, and whose parameters are known."""
    var = eqn.outvars[0]
    seen = known.pending.pop(var)
    note_counted(known, eqn)
    law, parameters = law_of(known, eqn)
    if law is continuous.HALF_OPEN_UNIFORM and seen.saturates:  # It has only rounded to the end.
        law = continuous.LAWS["uniform"]
    if seen.mask is not None and law.event_ndims:
        law, seen, parameters = _marginal(eqn, law, seen, parameters)
    _check_measure(eqn, law, seen)
    seen.ends_on(law.measure)
    is_exact = not (law.is_bounded or law.whole) or law is continuous.HALF_OPEN_UNIFORM
    slack = None if is_exact or not seen.slack else seen.slack()
    # Even a shift loses the digits next to 1, as in `1 - x`.
    needs_offset = law.mirror or (seen.saturates and (law.of_log or law.decay or law.inwards))
    offset = seen.offset() if seen.offset and needs_offset else None
    evidence = Evidence(seen.value, seen.valid, seen.jacobian, slack, offset, seen.mask)
    term, inside = score(law, evidence, parameters)
    _jax.check_under_checkify(
        ~jnp.isnan(term), f"A parameter or the value is invalid for {described(eqn)}."
    )
    known.terms.append(term)
    may_change = law.is_bounded or seen.jacobian is None  # A step has replaced an infinity.
    if may_change and not seen.is_case and var not in known.spent:
        known.mend(var, [], lambda: inside.astype(var.aval.dtype))


def law_of(known: Knowledge, eqn: Any) -> tuple[Law, list[Any]]:
    law = draw_of(eqn).law
    if law is continuous.LAWS["uniform"] and known.derivation.cases > 1:
        law = continuous.HALF_OPEN_UNIFORM
    return linked(known, law, eqn.invars)


def _marginal(eqn: Any, law: Law, seen: Observation, parameters: list[Any]) -> Any:
    """For events that are observed in part, the law of that part."""
    assert seen.mask is not None
    axis = seen.mask.ndim - law.event_ndims
    events = seen.mask.reshape(
        -1, seen.mask.shape[axis], np.prod(seen.mask.shape[axis + 1 :], dtype=int)
    )
    events = events[events.any((1, 2))]
    if events.all():
        return law, seen, parameters
    kept = np.flatnonzero(events[0, :, 0])
    part = seen.moved(lambda x, xp: xp.take(x, kept, axis))
    is_regular = (events == events[:1, :, :1]).all()
    if not (law.marginal and is_regular and (found := law.marginal(kept, *parameters))):
        raise DensityError(
            f"the result holds only some elements of {described(eqn)}, which are not independent. "
            "Return all of them."
        )
    return found[0], part, found[1]


def _check_measure(eqn: Any, law: Law, seen: Observation) -> None:
    if law.measure is Measure.SIMPLEX and seen.jacobian is not None:
        raise DensityError(
            f"{described(eqn)} fills no volume, since its elements sum to 1, so a function of it "
            "has no one density. Return it as it is, or drop its last element first."
        )
    if law.is_table and seen.slack and is_inexact(eqn.outvars[0]):
        raise DensityError(
            f"arithmetic on {described(eqn)} rounds its values, so they cannot be looked up. Apply "
            "it to the array that is drawn from."
        )
