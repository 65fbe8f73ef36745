"""Reads the parameter of a discrete draw from before the function that saturates.

`sigmoid(20.0)` is 1 in floats, so the mass of a failure would be 0. Its `Offset` is still known.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._program import PlainCall, called_jaxpr, higher_order
from ..laws import discrete
from ..laws.law import Law, precise
from ..laws.offsets import Offset
from . import tails
from .knowledge import Knowledge, Var, evaluated
from .named import name_of

_MOVES = {"broadcast_in_dim", "copy", "gather", "reshape", "rev", "slice", "squeeze", "transpose"}
_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "select_n", "convert_element_type"}
_DEPTH = 16  # How many operations may lie between a link and its draw.


def linked(known: Knowledge, law: Law, operands: Sequence[Var]) -> tuple[Law, list[Any]]:
    """The law and the parameters to score, in a form that keeps the digits of a probability."""
    link, of_operand = discrete.OF_LINK.get(law, ("", law))
    if link and (x := _before(known, operands[-1], link)) is not None:
        return of_operand, [x]
    parameters = list(map(known.read, operands))
    if law in discrete.CORRECTED and (tame := tamed(known, operands[-1])):
        return discrete.CORRECTED[law], [*parameters[:-1], *tame]
    return law, parameters


def tamed(known: Knowledge, var: Var) -> list[Any] | None:
    """A probability that is kept off 0 and 1, and what its two logarithms then lack."""
    if (offset := _offset_of(known, var, _DEPTH, {})) is None:
        return None
    p = precise(jnp.asarray(known.read(var)))
    is_near, log_p, log_rest = tails.log_of_ends(offset)
    info = jnp.finfo(p.dtype)
    still = jnp.clip(lax.stop_gradient(p), info.tiny**0.5, 1 - info.eps)
    lacks = log_p - jnp.log(still), log_rest - jnp.log1p(-still)
    return [jnp.where(is_near, still, p), *(jnp.where(is_near, x, 0) for x in lacks)]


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


def _offset_of(known: Knowledge, var: Var, depth: int, seen: dict[Var, Any]) -> Offset | None:
    """That of a known variable, if a function that saturates leads to it."""
    if var in seen:
        return seen[var]
    eqn = known.computing(var) if depth and jnp.issubdtype(var.aval.dtype, jnp.floating) else None
    if eqn is None or eqn.effects or not known.knows(*eqn.invars):
        return None
    name, is_call = name_of(eqn), isinstance(higher_order(eqn.primitive), PlainCall)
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
