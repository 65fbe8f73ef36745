"""Reads a draw's parameter, a location or a scale from before a function that saturates.

`sigmoid(20.0)` is 1 in floats, so the mass of a failure would be 0. Its `Offset` is still known.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ... import _jax
from ..._program import PlainCall, called_jaxpr, has_custom_rule, higher_order
from ..laws import discrete
from ..laws.law import Law, precise
from ..laws.offsets import NOTHING, Offset
from . import tails
from .knowledge import Knowledge, Level, Var, evaluated
from .named import name_of

_MOVES = {"broadcast_in_dim", "copy", "gather", "reshape", "rev", "slice", "squeeze", "transpose"}
_POWERS = {"pow": None, "integer_pow": None, "square": 2, "sqrt": 0.5}
_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "select_n", "convert_element_type", *_POWERS}
_ARITHMETIC |= {"concatenate", "log1p", "reduce_sum", "stack"}
_TINY = -40.0  # The logarithm of a rate that counts only as a power.
_DEPTH = 32  # How many operations may lie between a link and its draw.


def linked(known: Knowledge, law: Law, operands: Sequence[Var]) -> tuple[Law, list[Any]]:
    """The law and the parameters to score, in a form that keeps the digits of a probability."""
    link, of_operand = discrete.OF_LINK.get(law, ("", law))
    if link and (x := _before(known, operands[-1], link)) is not None:
        return of_operand, [x]
    parameters = [read_closely(known, var, "logits" in law.parameters) for var in operands]
    if law is discrete.LAWS["poisson"] and (offset := offset_of(known, operands[0])):
        is_tiny, rate = offset.is_at(0) & (offset.sign > 0) & (offset.log < _TINY), parameters[0]
        lack = jnp.where(is_tiny, offset.log_from(0) - _TINY, 0)
        return discrete.OF_TINY_RATE, [
            jnp.where(is_tiny, math.exp(_TINY), precise(rate)),
            lack,
            lack,
        ]
    if law in discrete.CORRECTED and (tame := tamed(known, operands[-1])):
        return discrete.CORRECTED[law], [*parameters[:-1], *tame]
    if law is discrete.PROPORTIONAL and (offset := offset_of(known, operands[0])):
        _, sign, log = offset.from_zero(p := precise(parameters[0]))
        logits = jnp.where(sign > 0, log, jnp.log(lax.stop_gradient(p)))
        return discrete.CATEGORICAL, [logits]
    return law, parameters


def read_closely(known: Knowledge, var: Var, takes_logs: bool = False) -> Any:
    """A variable's value, where a logarithm or a difference needs digits that an observation lost.

    With `takes_logs`, those that any saturating function has lost count too.
    """
    values: dict[Var, Any] = {}
    offsets: dict[Var, Any] = {}

    def closer(var: Var, depth: int) -> Any:
        """None if it is as `known` reads it."""
        is_moving = takes_logs or known.levels[var] is Level.CONTINUOUS
        eqn = known.computing(var) if depth and is_moving and var not in values else None
        if eqn is None or eqn.effects or not known.knows(*eqn.invars):
            return values.get(var)
        values[var] = _undone(known, eqn, offsets)
        if values[var] is None:
            found = [closer(own, depth - 1) for own in eqn.invars]
            if any(x is not None for x in found):
                pairs = zip(found, eqn.invars, strict=True)
                operands = (known.read(own) if x is None else x for x, own in pairs)
                values[var] = evaluated(eqn, *operands)[eqn.outvars.index(var)]
        return values[var]

    found = closer(var, _DEPTH) if takes_logs or known.offsets else None
    return known.read(var) if found is None else found


def _undone(known: Knowledge, eqn: Any, seen: dict[Var, Any]) -> Any:
    """The result of a function that takes an offset, if its operand has one. Else None."""
    name, var = name_of(eqn), eqn.outvars[0]
    if name in tails.INVERSES and (offset := _offset_of(known, eqn.invars[0], _DEPTH, seen)):
        y = known.read(eqn.invars[0])
        is_near, x = tails.taken(tails.INVERSES[name], precise(y), offset)
        (usual,) = evaluated(eqn, jnp.where(is_near, 0.5, y))
    elif (
        name in ("add", "sub")
        and known.offsets
        and (offset := _offset_of(known, var, _DEPTH, seen))
    ):
        is_near, usual = offset.is_at(0) & (offset.log < -4), known.read(var)
        x = offset.sign * jnp.exp(jnp.where(is_near, offset.log_from(0), 0))
    else:
        return None
    return jnp.where(is_near, x.astype(usual.dtype), usual)


def tamed(known: Knowledge, var: Var) -> list[Any] | None:
    """A probability that is kept off 0 and 1, and what its two logarithms then lack."""
    if (offset := offset_of(known, var)) is None:
        return None
    p = precise(jnp.asarray(known.read(var)))
    is_near, log_p, log_rest = tails.log_of_ends(offset)
    info = jnp.finfo(p.dtype)
    still = jnp.clip(lax.stop_gradient(p), info.tiny**0.5, 1 - info.eps)
    lacks = log_p - jnp.log(still), log_rest - jnp.log1p(-still)
    return [jnp.where(is_near, still, p), *(jnp.where(is_near, x, 0) for x in lacks)]


def with_offset(known: Knowledge, var: Var) -> tuple[Any, Offset | None]:
    """A variable's value and its offset, at one shape, to pass into a loop or a map."""
    value, offset = read_closely(known, var), offset_of(known, var)
    return value, offset and Offset(*(jnp.broadcast_to(x, var.aval.shape) for x in offset))


def _before(known: Knowledge, var: Var, name: str) -> Any:
    """The operand of this function, if the variable holds nothing but its results."""
    if (eqn := known.computing(var)) is None:
        return None
    if eqn.primitive.name == name:
        return known.read(eqn.invars[0])
    if not _is_move(eqn) or (x := _before(known, eqn.invars[0], name)) is None:
        return None
    return evaluated(eqn, x, *map(known.read, eqn.invars[1:]))[0]


def _is_move(eqn: Any) -> bool:
    """A gather may also fill with a value of its own."""
    return eqn.primitive.name in _MOVES and eqn.params.get("fill_value") is None


def offset_of(known: Knowledge, var: Var) -> Offset | None:
    """That of a known variable, if a function that saturates leads to it."""
    return _offset_of(known, var, _DEPTH, {})


def _offset_of(known: Knowledge, var: Var, depth: int, seen: dict[Var, Any]) -> Offset | None:
    if var in seen:
        return seen[var]
    if var in known.offsets:  # It says nothing of a value that has been replaced.
        value, compute = known.offsets[var]
        return compute().where(known.read(var) == value, NOTHING)
    eqn = known.computing(var) if depth and jnp.issubdtype(var.aval.dtype, jnp.floating) else None
    if eqn is None or eqn.effects or not known.knows(*eqn.invars):
        return None
    name, is_call = name_of(eqn), isinstance(higher_order(eqn.primitive), PlainCall)
    if has_custom_rule(eqn.primitive):  # JAX's rules, as of `softmax`, are true derivatives.
        is_call = _jax.is_jax_code(called_jaxpr(eqn))
    if not (is_call or name in tails.MAKES or name in _ARITHMETIC or _is_move(eqn)):
        return None
    offsets = [_offset_of(known, own, depth - 1, seen) for own in eqn.invars]
    seen[var] = None
    if is_call:
        inner = known.part()
        operands = [inner.new(own.aval, known.read(own)) for own in eqn.invars]
        seen.update(zip(operands, offsets, strict=True))
        result = inner.load(called_jaxpr(eqn), operands)[eqn.outvars.index(var)]
        seen[var] = _offset_of(inner, result, depth, seen)
    elif name in tails.MAKES or any(offsets):
        seen[var] = _result(eqn, [precise(jnp.asarray(known.read(v))) for v in eqn.invars], offsets)
    return seen[var]


def _result(eqn: Any, values: list[Any], offsets: list[Any]) -> Offset | None:
    name, first = name_of(eqn), offsets[0]
    if name == "exp" and first:
        return tails.of_exp(values[0], first)
    if name in tails.MAKES:
        return tails.MAKES[name](values[0])
    if name in _POWERS:
        power = values[1] if name == "pow" else eqn.params.get("y", _POWERS[name])
        is_fixed = first and not any(offsets[1:])
        return tails.of_power(values[0], first, jnp.asarray(power, float))[1] if is_fixed else None
    if name == "log1p":
        return first.where(first.is_at(0) & (first.log < -40), NOTHING)
    if name in ("concatenate", "reduce_sum", "stack"):
        pairs = zip(offsets, values, strict=True)
        wholes = [jnp.broadcast_arrays(x, *tails.whole(own or NOTHING, x))[1:] for own, x in pairs]
        if name == "reduce_sum":
            return tails.summed(Offset(*wholes[0]), eqn.params["axes"])
        pieces = ([x.astype(values[0].dtype) for x in own] for own in zip(*wholes, strict=True))
        return Offset(*(evaluated(eqn, *own)[0] for own in pieces))
    if name == "select_n":
        return tails.picked(values[0], offsets[1:])
    if name in _MOVES:
        fields = (jnp.broadcast_to(x, values[0].shape) for x in first)
        return Offset(*(evaluated(eqn, x, *values[1:])[0] for x in fields))
    if len(values) == 1:
        return first.negated() if name == "neg" else first
    if all(offsets):
        return _of_both(name, values, offsets)
    i = 0 if first else 1
    own, other = offsets[i], values[1 - i]
    if name == "mul":
        return tails.scaled(own, other)
    if name == "div":
        return tails.of_quotient(other, values[1], own) if i else tails.scaled(own, 1 / other)
    if name == "sub":
        return own.negated().plus(other) if i else own.plus(-other)
    return own.plus(other)


def _of_both(name: str, values: list[Any], offsets: list[Offset]) -> Offset:
    """Each operand may have lost digits, as in `sigmoid(a) * sigmoid(b)`."""
    (x, y), (a, b) = values, offsets
    if name == "div":
        y, b = 1 / y, tails.of_quotient(jnp.ones((), y.dtype), y, b)
    a, b = tails.whole(a, x), tails.whole(b, y)
    if name in ("add", "sub"):
        return tails.added(a, b.negated() if name == "sub" else b)
    # With x = p + d and y = q + e, the product is p q + d y + p e.
    size = b.from_zero(y)
    product = tails.added(
        Offset(0.0, a.sign * size.sign, a.log + size.log), tails.scaled(b, a.base)
    )
    return product._replace(base=a.base * b.base)
