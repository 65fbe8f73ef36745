"""How a known coefficient was computed, to tell a singular matrix from its rounding errors.

The entries of `I - outer(u, u)` may cancel to a few digits, which they do not show themselves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from ..facts.precision import COPIES
from ..graph.graph import Agenda, Op, Var, is_float
from ..graph.masks import ALL
from ..graph.rule import Known
from .rounding import as_computed, tracked

_FREE = COPIES | {"convert_element_type"}
# Terms cancel in the arithmetic that ends the making of a matrix. An error before that, as in a
# network, only makes it another matrix of the same kind.
_ARITHMETIC = "add add_any sub neg mul div square integer_pow sqrt rsqrt reduce_sum cumsum"
_FOLLOWED = {*_FREE, *_ARITHMETIC.split(), "dot_general"}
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

        def meet(own: Var) -> None:
            met[own] = None
            if own.producer and own.shortcut is None and is_float(own):
                pending.push([own.producer])

        meet(var)
        while len(ops) < _MAX_OPS and (op := pending.pop()):
            if op.name in _FOLLOWED and not op.effects and all(known(v) is ALL for v in op.ins):
                ops.insert(0, op)
                for own in op.ins:
                    meet(own)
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
                outs = op.apply(*(made[var] for var in op.ins), **op.params)
                made.update(zip(op.outs, outs, strict=True))
            return made[self.var]

        # An accelerator rounds the factors of a product, which keeps its rank.
        return jnp.nan_to_num(tracked(compute, products=False)[1], posinf=0)
