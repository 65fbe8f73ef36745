"""Tells a real update of a model from one that writes back what was there.

`nnx.jit`, for one, returns all of a model's state and assigns it, whether or not it changed.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from .. import _jax
from .._jax import Jaxpr
from .._program import Body, bodies_of


def origins(jaxpr: Jaxpr) -> list[Hashable]:
    """A key for each result. Two are equal if one value was only passed along to both.

    The key of an input is its index.
    """
    inner, _ = _jax.parts(jaxpr)
    known: dict[Any, Hashable] = {var: i for i, var in enumerate(inner.invars)}

    def origin(atom: Any) -> Hashable:
        if type(atom) is Literal:
            return atom.aval, np.asarray(atom.val).tobytes()
        return known.get(atom, atom)

    for eqn in inner.eqns:
        bodies = [_passed(eqn, body) for body in bodies_of(eqn) if body.kind != "test"]
        for var, operands in zip(eqn.outvars, zip(*bodies, strict=True), strict=False):
            if None not in operands and len({origin(eqn.invars[i]) for i in operands}) == 1:
                known[var] = origin(eqn.invars[operands[0]])
    return list(map(origin, inner.outvars))


def _passed(eqn: Any, body: Body) -> Sequence[int | None]:
    """For each result of an equation, the operand that this body passes on to it, if any."""

    def is_passed(result: int, source: int) -> bool:
        if body.kind == "step":  # A carry that stays in its place, or rows that are stacked again.
            is_carry = result < len(body.carry)
            return source == body.carry[result] if is_carry else source >= body.carry.stop
        if body.kind == "map":
            kind = "axes" if "in_axes" in eqn.params else "specs"
            return bool(eqn.params[f"in_{kind}"][source] == eqn.params[f"out_{kind}"][result])
        return True

    return [
        body.operands[source] if type(source) is int and is_passed(result, source) else None
        for result, source in enumerate(origins(body.jaxpr))
    ]
