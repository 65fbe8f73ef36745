"""Finds how a known matrix was computed, to tell whether it is singular but for rounding.

`I - outer(u, u)` is singular, but in floats its entries are off by far more than their own size
suggests, since terms cancelled. Running those last operations again, with their errors tracked,
shows by how much.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from ..._interpreter import is_inexact
from ..._program import all_equations
from ..graph.graph import Agenda, Op, Var, is_float
from ..graph.masks import ALL
from ..graph.primitives import COPIES, FACTORISATIONS, SUMS
from ..graph.rule import Known
from .rounding import as_computed, exact, tracked

_FREE = COPIES | {"convert_element_type"}
# Terms cancel in the arithmetic that ends the making of a matrix. An error before that, as in a
# network, only makes it another matrix of the same kind.
_ARITHMETIC = "neg mul div square integer_pow sqrt rsqrt reduce_sum cumsum dot_general"
_FOLLOWED = {*_FREE, *SUMS, *_ARITHMETIC.split()}
# Linear algebra has errors of many roundings, which matter once its results are subtracted, as in
# `S - eigvalsh(S).min() * I`.
_SOLVES = {"triangular_solve", "custom_linear_solve"}
_PICKS = {"reduce_min", "reduce_max", "min", "max", "sort", "real", "abs"}
_MAX_OPS = 32


class Recipe(NamedTuple):
    """The last operations that compute a variable, and the `leaves` that they start from.

    It has neither if the variable is only copied. It `is_imported` if its computation starts
    outside the body that it is in.
    """

    var: Var
    ops: list[Op]
    leaves: list[Var]
    is_imported: bool

    @classmethod
    def of(cls, var: Var, known: Known) -> Self:
        pending, ops, met = Agenda(-1), list[Op](), dict[Var, None]()

        def meet(own: Var, follow: bool = True) -> None:
            met[own] = None
            if follow and own.producer and own.shortcut is None and is_inexact(own.aval):
                pending.push([own.producer])

        meet(var)
        while len(ops) < _MAX_OPS and (op := pending.pop()):
            if op.effects or any(known(v) is not ALL for v in op.ins):
                continue
            cancels = any(later.name in SUMS for later in ops)
            if op.name in _FOLLOWED or (cancels and _leads_to_linear_algebra(op)):
                ops.insert(0, op)
                for own in op.ins:
                    meet(own, not _factorises(op))
        leaves = [own for own in met if own.producer not in ops]
        outside = (cls.of(v.outer, lambda _: ALL) for v in leaves if v.outer and is_float(v))
        is_imported = any(own.ops or own.is_imported for own in outside)
        if all(op.name in _FREE for op in ops):
            return cls(var, [], [], is_imported)
        return cls(var, ops, leaves, is_imported)

    def errors(self, read: Callable[[Var], Any]) -> Any:
        """How far rounding may have moved each element, or None if nothing was computed."""
        if not self.ops:
            return None
        leaves = {var: read(var) for var in self.leaves}

        def compute() -> Any:
            made = {var: as_computed(x, var) for var, x in leaves.items()}
            for op in self.ops:
                args = [exact(made[var]) if _factorises(op) else made[var] for var in op.ins]
                made.update(zip(op.outs, op.apply(*args, **op.params), strict=True))
            return made[self.var]

        # An accelerator rounds the factors of a product, which keeps its rank.
        return jnp.nan_to_num(tracked(compute, products=False)[1], posinf=0)


def _factorises(op: Op) -> bool:
    """Its operand counts as exact, since `S - eigvalsh(S)[0] * I` is singular for any `S`."""
    eqns = all_equations([op.origin.eqn]) if op.origin.eqn else []
    return op.name not in _SOLVES and any(eqn.primitive.name in FACTORISATIONS for eqn in eqns)


def _leads_to_linear_algebra(op: Op, depth: int = 4) -> bool:
    if depth and op.name in _PICKS | _FREE:
        return any(_leads_to_linear_algebra(v.producer, depth - 1) for v in op.ins if v.producer)
    return op.name in _SOLVES or _factorises(op)
