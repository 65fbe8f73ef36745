"""Moves an observation back through one operation, whose other operands are known.

These are the common steps, such as a location and a scale. Unlike the inverse's planner, they keep
a validity and a Jacobian for each element, which costs no reduction. `regions.py` does the rest.
"""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..draws import draw_of, draws_in
from ..laws.law import Measure
from .elementwise import RULES, BackStep, Undo, half_of, unfolded
from .knowledge import Knowledge, Var, evaluated, is_inexact
from .named import last_step
from .observations import Observation
from .scoring import compare, observe, score_draw

_LONGEST_CHAIN = 32  # How far a step looks for its draw.
_MOST_TRIED = 1024  # A draw with no more values than this has each tried, and nothing undone.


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
    undo = unfolded if is_fold else _RULES.get(name)
    if not undo or jnp.issubdtype(var.aval.dtype, jnp.complexfloating):
        return False
    raw = (seen := known.pending[var]).value
    draw = None if name in _MOVES else _draw_at_end(known, source)
    if draw and is_inexact(var) and name != "convert_element_type":
        if draw.cases and len(draw.cases[: _MOST_TRIED + 1]) <= _MOST_TRIED:
            return False  # Trying each is exact, even where two give one value.
        if draw.law.measure is not Measure.COUNT and seen.jacobian is None:
            seen = seen.requiring(~jnp.isinf(raw)).but(value=jnp.where(jnp.isinf(raw), 1, raw))
    if (earlier := undo(step := BackStep(known, eqn, unknown[0], draw), seen)) is None:
        return False
    del known.pending[var]
    observe(known, source, earlier)
    if seen.mask is None:
        own = None if earlier.valid is seen.valid or name in _MOVES else earlier.valid
        after = known.given[var] if seen.value is raw else seen.value.astype(var.aval.dtype)
        known.mend(var, eqn.invars, functools.partial(_mended, step, own, after))
    return True


def _is_symmetric(known: Knowledge, var: Var) -> bool:
    """Whether a variable is a draw whose sign changes neither its density nor anything else."""
    draw = draw_of(known.producers[var])
    return bool(draw and draw.law.is_even and known.is_read_once(var))


def _draw_at_end(known: Knowledge, var: Var) -> Any:
    """The `Draw` that a variable is an elementwise function of, if there is one."""
    for _ in range(_LONGEST_CHAIN):
        eqn = last_step(known, var)
        unknown = {v for v in eqn.invars if not known.knows(v)}
        if len(unknown) != 1 or not (eqn.primitive.name in _RULES or half_of(known, eqn)):
            return draw_of(eqn)
        (var,) = unknown
    return draw_of(eqn)


def _mended(step: BackStep, valid: Any, after: Any, *operands: Any) -> Any:
    """The observed value, or where that is invalid, what the operation makes of a valid operand."""
    eqn, operand, before = step.eqn, operands[step.place], step.known.given[step.source]
    if operand is before and valid is None:
        return after
    if eqn.primitive.name in _MOVES:
        return evaluated(eqn, *operands)[0]
    is_kept = (operand == before) & (True if valid is None else valid)
    return jnp.where(is_kept, after, evaluated(eqn, *lax.stop_gradient(operands))[0])


def _take_apart(known: Knowledge, eqn: Any) -> bool:
    """Turns the observation of a `concatenate` or a `stack` into one for each operand."""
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


def _same(step: BackStep, seen: Observation) -> Observation | None:
    return seen if step.place == 0 else None


def _reshaped(step: BackStep, seen: Observation) -> Observation | None:
    axes = step.eqn.params.get("broadcast_dimensions", ())
    if (step.name == "reshape" and step.eqn.params["dimensions"]) or sorted(axes) != [*axes]:
        return None
    return seen.moved(lambda x, _: x.reshape(step.source.aval.shape))


def _transposed(step: BackStep, seen: Observation) -> Observation:
    order = np.argsort(step.eqn.params["permutation"]).tolist()
    return seen.moved(lambda x, _: x.transpose(order))


def _reversed(step: BackStep, seen: Observation) -> Observation:
    return seen.moved(lambda x, xp: xp.flip(x, step.eqn.params["dimensions"]))


_COPIES = "copy device_put name reshard sharding_constraint stage stop_gradient"
_MOVES: dict[str, Undo] = {
    **dict.fromkeys(_COPIES.split(), _same),
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim"], _reshaped),
    "transpose": _transposed,
    "rev": _reversed,
}
_RULES: dict[str, Undo] = _MOVES | RULES
