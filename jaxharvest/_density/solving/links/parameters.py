"""Reads a draw's parameters with the digits that their offsets have kept."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...digits import tails
from ...digits.arithmetic import ELEMENTWISE
from ...digits.offsets import Offset, quiet_exp
from ...laws import continuous, discrete
from ...laws.law import Law, precise
from ...moves import PICKS
from ..knowledge import Knowledge, Level, Var, evaluated, operands_of
from ..named import name_of
from .forwards import DEPTH, offset_of
from .terms import source, value_of

_TINY = -40.0  # The logarithm of a rate that counts only as a power.


def linked(known: Knowledge, law: Law, operands: Sequence[Var]) -> tuple[Law, list[Any]]:
    """The law and the parameters to score, in a form that keeps the digits of a probability."""
    link, of_operand = discrete.OF_LINK.get(law, ("", law))
    if link and (x := _before(known, operands[-1], link)) is not None:
        return of_operand, [x]
    parameters = [read_closely(known, var, "logits" in law.parameters) for var in operands]
    if law in discrete.RAISED and (offset := offset_of(known, operands[-1])):
        is_small = offset.is_at(0) & (offset.sign > 0) & (offset.log < -4)
        log = jnp.where(is_small, offset.log_from(0), 0)
        lack = jnp.where(log < _TINY, log - _TINY, 0)
        p = jnp.where(is_small, jnp.exp(log - lack), precise(parameters[-1]))
        return discrete.RAISED[law], [*parameters[:-1], p, lack, lack]
    if law in discrete.CORRECTED and (tame := tamed(known, operands[-1])):
        return discrete.CORRECTED[law], [*parameters[:-1], *tame]
    if law is discrete.PROPORTIONAL and (offset := offset_of(known, operands[0])):
        _, sign, log = offset.from_zero(p := precise(parameters[0]))
        logits = jnp.where(sign > 0, log, jnp.log(lax.stop_gradient(p)))
        return discrete.CATEGORICAL, [logits]
    return law, parameters


def takes_offset(law: Law) -> bool:
    """Whether a law has a probability or a rate. A uniform draw may be compared with one."""
    others = discrete.PROPORTIONAL, continuous.LAWS["uniform"]
    return law in discrete.CORRECTED or law in discrete.RAISED or law in others


def read_closely(known: Knowledge, var: Var, takes_logs: bool = False) -> Any:
    """A variable's value, with the digits restored that rounding took from an observation.

    A logarithm or a difference needs them. With `takes_logs`, it also restores the digits that any
    other saturating function has lost.
    """
    values: dict[Var, Any] = {}
    offsets: dict[Var, Any] = {}

    def closer(var: Var, depth: int) -> Any:
        """The more exact value, or None if `known.read` is as good."""
        is_moving = takes_logs or known.levels[var] is Level.CONTINUOUS
        eqn = source(known, var) if depth and is_moving and var not in values else None
        if eqn is None:
            return values.get(var)
        values[var] = _undone(known, eqn, offsets)
        if values[var] is None:
            found = [closer(own, depth - 1) for own in eqn.invars]
            if any(x is not None for x in found):
                pairs = zip(found, eqn.invars, strict=True)
                operands = (known.read(own) if x is None else x for x, own in pairs)
                values[var] = evaluated(eqn, *operands)[eqn.outvars.index(var)]
        return values[var]

    found = closer(var, DEPTH) if takes_logs or known.rounds else None
    return known.read(var) if found is None else found


def _undone(known: Knowledge, eqn: Any, seen: dict[Var, Any]) -> Any:
    """The result of a function that takes an offset, if its operand has one. Else None."""
    name, var = name_of(eqn), eqn.outvars[0]
    if name in tails.INVERSES and (offset := offset_of(known, eqn.invars[0], seen)):
        is_near, x = tails.taken(tails.INVERSES[name], precise(known.read(eqn.invars[0])), offset)
    elif name in ELEMENTWISE and known.rounds and (offset := offset_of(known, var, seen)):
        is_near = offset.is_at(0) & (abs(offset.log) > 4)
        x = offset.sign * quiet_exp(jnp.where(is_near, offset.log_from(0), 0))
    else:
        return None
    (usual,) = evaluated(eqn, *(jnp.where(is_near, 0.5, known.read(own)) for own in eqn.invars))
    return jnp.where(is_near, x.astype(usual.dtype), usual)


def result_at(known: Knowledge, step: Any, chain: Sequence[Any], value: Any) -> Any:
    """The result of `step`, if the draw that starts the `chain` to its operand has this value."""
    part, (draw, *eqns) = known.part(), chain
    part.give(draw.outvars[0], jnp.asarray(value), Level.ARGUMENTS)
    for var in (var for var in operands_of(eqns) if not part.knows(var)):
        part.give(var, known.read(var), Level.ARGUMENTS, offset_of(known, var))
    for eqn in eqns:
        part.add(eqn, known.positions[eqn])
    found = _undone(part, step, {})
    return evaluated(step, part.read(step.invars[0]))[0] if found is None else found


def tamed(known: Knowledge, var: Var) -> list[Any] | None:
    """The parameters of a `CORRECTED` law: `p` kept off 0 and 1, and what its two logs lack."""
    if (offset := offset_of(known, var)) is None:
        return None
    p = offset.overruling(value_of(known, var))
    is_near, *logs = tails.log_of_ends(offset)
    info = jnp.finfo(p.dtype)
    # Terms that add up to 1 only within rounding leave open how likely a failure is. For one minus
    # their sum, that holds of a success.
    is_high = ~is_near & (offset.sign != 0) & (abs(p - 1) <= 4 * info.eps)
    is_difference = jnp.where(offset.is_at(0), offset.sign < 0, abs(offset.base) > info.eps**0.5)
    is_low = (is_difference | offset.is_lost()) & (offset.sign != 0) & (abs(p) <= 4 * info.eps)
    log_p = jnp.select([is_low, is_high], [p + jnp.nan, p - 1], logs[0])
    log_rest = jnp.select([is_low, is_high], [-p, p + jnp.nan], logs[1])
    is_tamed = is_near | is_low | is_high
    still = jnp.clip(lax.stop_gradient(p), info.tiny**0.5, 1 - info.eps)
    lacks = log_p - jnp.log(still), log_rest - jnp.log1p(-still)
    return [jnp.where(is_tamed, still, p), *(jnp.where(is_tamed, x, 0) for x in lacks)]


def with_offset(known: Knowledge, var: Var) -> tuple[Any, Offset | None]:
    """A variable's value and its offset, at one shape, to pass into a loop or a map."""
    value, offset = read_closely(known, var), offset_of(known, var)
    return value, offset and Offset(*(jnp.broadcast_to(x, var.aval.shape) for x in offset))


def _before(known: Knowledge, var: Var, name: str) -> Any:
    """The operand of the function `name`, if the variable holds only results of that function."""
    if (eqn := known.computing(var)) is None:
        return None
    if eqn.primitive.name == name:
        return read_closely(known, eqn.invars[0], takes_logs=True)
    # A gather may also fill with a value of its own.
    only_picks = eqn.primitive.name in PICKS and eqn.params.get("fill_value") is None
    if not only_picks or (x := _before(known, eqn.invars[0], name)) is None:
        return None
    return evaluated(eqn, x, *map(known.read, eqn.invars[1:]))[0]
