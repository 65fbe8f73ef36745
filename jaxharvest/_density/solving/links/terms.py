"""Tells when two places in a formula hold the same array, however it was broadcast to each."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .... import _jax
from ...._program import Checkpoint, PlainCall, called_jaxpr, has_custom_rule, higher_order
from ...digits.arithmetic import Operation
from ...digits.offsets import Offset
from ...laws.law import precise
from ...moves import PICKS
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
    return isinstance(higher_order(eqn.primitive), PlainCall | Checkpoint)


def opened(known: Knowledge, var: Var) -> tuple[Knowledge, list[Var], Var]:
    """The body of the call that computes a variable, with its operands and that result."""
    eqn, inner = known.producers[var], known.part()
    operands = [inner.new(own.aval, known.read(own)) for own in eqn.invars]
    return inner, operands, inner.load(called_jaxpr(eqn), operands)[eqn.outvars.index(var)]


def value_of(known: Knowledge, var: Var) -> Any:
    return precise(jnp.asarray(known.read(var)))


def operation(known: Knowledge, var: Var, offsets: Sequence[Offset | None]) -> Operation:
    """The operation that computes a variable, given the offsets of its operands."""
    eqn = known.producers[var]
    if "preferred_element_type" in eqn.params:  # Offsets have at least single precision.
        eqn = eqn.replace(params={**eqn.params, "preferred_element_type": None})
    apply = lambda *args: evaluated(eqn, *args)[eqn.outvars.index(var)]  # noqa: E731
    values = [value_of(known, own) for own in eqn.invars]
    return Operation(eqn.primitive.name, eqn.params, values, offsets, apply)


def literal(known: Knowledge, var: Var) -> float | None:
    """The variable's value, if it is a number in the program's text."""
    is_number = not var.aval.shape and not jnp.issubdtype(var.aval.dtype, jnp.complexfloating)
    return float(known.given[var]) if is_number and _is_written(known, var) else None


def _are_alike(known: Knowledge, a: Var, b: Var) -> bool:
    """Whether two variables are computed alike, as when `sigmoid(x @ w)` is written twice."""
    stack, met = [(a, b)], set()
    while stack:
        a, b = pair = stack.pop()
        if a is b or pair in met or _are_one_constant(known, a, b):
            continue
        met.add(pair)
        ours, theirs = source(known, a), source(known, b)
        if not (ours and theirs and _kind(ours, a) == _kind(theirs, b)) or len(met) > _COMPARED:
            return False
        stack += zip(ours.invars, theirs.invars, strict=True)
    return True


def _are_one_constant(known: Knowledge, a: Var, b: Var) -> bool:
    is_written = _is_written(known, a) and _is_written(known, b)
    return is_written and np.array_equal(known.given[a], known.given[b])


def _is_written(known: Knowledge, var: Var) -> bool:
    """Whether it is a constant in the program's text. Equal results may differ in their offsets."""
    return var in known.given and not isinstance(known.given[var], jax.Array)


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

    def _new_labels(self, axes: Iterable[int]) -> dict[int, int]:
        return dict(zip(axes, itertools.count(min([0, *self.labels]) - 1, -1), strict=False))

    def summand(self) -> tuple["Placed", set[int]]:
        """The operand of a `reduce_sum`, and new labels for the axes that it sums."""
        (var,), kept = self.eqn.invars, iter(self.labels)
        new = self._new_labels(a for a in long_axes(var) if a in self.eqn.params["axes"])
        labels = {axis: new[axis] if axis in new else next(kept) for axis in long_axes(var)}
        return placed(self.known, var, labels), {*new.values()}

    def contracted(self) -> tuple[list["Placed"], set[int]]:
        """The operands of a `dot_general`, and new labels for the axes that it sums."""
        summed, batch = self.eqn.params["dimension_numbers"]
        free, operands = itertools.count(len(batch[0])), []
        for i, var in enumerate(self.eqn.invars):
            others = sorted({*range(var.aval.ndim)} - {*batch[i], *summed[i]})
            places = [*zip(batch[i], itertools.count()), *zip(others, free, strict=False)]
            new = self._new_labels(axis for axis in summed[i] if axis in long_axes(var))
            labels = {axis: self.by_axis.get(place) for axis, place in places}
            operands.append(placed(self.known, var, labels | new))
        return operands, {*new.values()}

    def is_same(self, other: "Placed") -> bool:
        return self.labels == other.labels and _are_alike(self.known, self.var, other.var)

    def picks_as(self, other: "Placed") -> bool:
        """Whether both take the same elements, each of its own first operand."""
        if self.name not in PICKS or (self.name, self.labels) != (other.name, other.labels):
            return False
        indices = zip(self.eqn.invars[1:], other.eqn.invars[1:], strict=True)
        return (
            self.eqn.invars[0].aval.shape == other.eqn.invars[0].aval.shape
            and self.eqn.params.get("fill_value") is None
            and _kind(self.eqn, self.var) == _kind(other.eqn, other.var)
            and all(_are_alike(self.known, *pair) for pair in indices)
        )


def placed(known: Knowledge, var: Var, labels: Any = None) -> Placed:
    """What a variable is a broadcast or a cast of. `labels[axis]` is by default the axis."""
    own = Placed(known, var, tuple(a if labels is None else labels[a] for a in long_axes(var)))
    if own.name not in SPREADING or not is_real(earlier := own.eqn.invars[0]):
        return own
    if own.name == "broadcast_in_dim":
        axes = own.eqn.params["broadcast_dimensions"]
        return placed(known, earlier, [own.by_axis.get(axis) for axis in axes])
    before, after = ([n for n in v.aval.shape if n != 1] for v in (earlier, var))
    if before != after or (own.name == "reshape" and own.eqn.params["dimensions"] is not None):
        return own
    return placed(known, earlier, dict(zip(long_axes(earlier), own.labels, strict=True)))


def is_real(var: Var) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.floating)
