"""Tells when two places in a formula hold the same array, however it was broadcast to each."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .... import _jax
from ...._program import PlainCall, called_jaxpr, has_custom_rule, higher_order
from ...digits.arithmetic import Operation
from ...digits.offsets import Offset
from ...laws.law import precise
from ..constants import SPREADING
from ..knowledge import Knowledge, Var, evaluated

OffsetOf = Callable[[Var], Offset | None]
_COMPARED = 50  # Variables that differ in more operations than this count as unlike.


def source(known: Knowledge, var: Var) -> Any:
    """The equation that a variable can be computed by again, or None."""
    eqn = known.computing(var)
    return eqn if eqn and not eqn.effects and known.knows(*eqn.invars) else None


def is_open_call(eqn: Any) -> bool:
    """Whether a call may be replaced by its body. Only JAX's own rules are sure to be true."""
    if has_custom_rule(eqn.primitive):
        return _jax.is_jax_code(called_jaxpr(eqn))
    return isinstance(higher_order(eqn.primitive), PlainCall)


def value_of(known: Knowledge, var: Var) -> Any:
    return precise(jnp.asarray(known.read(var)))


def operation(known: Knowledge, var: Var, offsets: Sequence[Offset | None]) -> Operation:
    """The operation that computes a variable, given the offsets of its operands."""
    eqn = known.producers[var]
    apply = lambda *args: evaluated(eqn, *args)[eqn.outvars.index(var)]  # noqa: E731
    values = [value_of(known, own) for own in eqn.invars]
    return Operation(eqn.primitive.name, eqn.params, values, offsets, apply)


def literal(known: Knowledge, var: Var) -> float | None:
    """The variable's value, if it is a number in the program's text."""
    is_literal = var in known.given and not isinstance(known.given[var], jax.Array)
    is_number = not var.aval.shape and not jnp.issubdtype(var.aval.dtype, jnp.complexfloating)
    return float(known.given[var]) if is_literal and is_number else None


def _are_alike(known: Knowledge, a: Var, b: Var) -> bool:
    """Whether two variables are computed alike, as when `sigmoid(x @ w)` is written twice."""
    stack, met = [(a, b)], set()
    while stack:
        a, b = pair = stack.pop()
        number = literal(known, a)
        if a is b or pair in met or (number is not None and number == literal(known, b)):
            continue
        met.add(pair)
        ours, theirs = source(known, a), source(known, b)
        if not (ours and theirs and _kind(ours, a) == _kind(theirs, b)) or len(met) > _COMPARED:
            return False
        stack += zip(ours.invars, theirs.invars, strict=True)
    return True


def _kind(eqn: Any, result: Var) -> tuple[Any, ...]:
    return eqn.primitive, result.aval, len(eqn.invars), eqn.outvars.index(result), eqn.params


def long_axes(var: Var) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(var.aval.shape) if size != 1)


class Placed(NamedTuple):
    """A variable in a formula. `labels` names the formula's axis for each of its `long_axes`."""

    known: Knowledge
    var: Var
    labels: tuple[int, ...]

    @property
    def name(self) -> str | None:
        """The name of the primitive that computes it."""
        return (eqn := source(self.known, self.var)) and eqn.primitive.name

    @property
    def eqn(self) -> Any:
        return self.known.producers[self.var]

    @property
    def by_axis(self) -> dict[int, int]:
        return dict(zip(long_axes(self.var), self.labels, strict=True))

    def operands(self) -> list["Placed"]:
        """The operands of an elementwise operation."""
        return [placed(self.known, var, self.by_axis) for var in self.eqn.invars]

    def is_same(self, other: "Placed") -> bool:
        return self.labels == other.labels and _are_alike(self.known, self.var, other.var)


def placed(known: Knowledge, var: Var, labels: Any = None) -> Placed:
    """What a variable is a broadcast or a cast of. `labels[axis]` is by default the axis."""
    own = Placed(known, var, tuple(a if labels is None else labels[a] for a in long_axes(var)))
    if own.name not in SPREADING or not _is_real(earlier := own.eqn.invars[0]):
        return own
    if own.name == "broadcast_in_dim":
        axes = own.eqn.params["broadcast_dimensions"]
        return placed(known, earlier, [own.by_axis.get(axis) for axis in axes])
    before, after = ([n for n in v.aval.shape if n != 1] for v in (earlier, var))
    if before != after or (own.name == "reshape" and own.eqn.params["dimensions"] is not None):
        return own
    return placed(known, earlier, dict(zip(long_axes(earlier), own.labels, strict=True)))


def _is_real(var: Var) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.floating)
