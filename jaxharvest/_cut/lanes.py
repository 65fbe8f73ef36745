"""Gives each lane of a `vmap` its own copy of a site that is the same on all of them.

JAX batches only what differs between lanes. So the code after such a site takes one value for all,
and has no derivative for each. Tracing again with the site's result batched mends that.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from .. import _jax
from .._interpreter import is_inexact
from .._jax import Jaxpr
from .._program import Program, bodies_of
from .._runtime import Gate, gate, sow_effect
from .plans import CutPlan
from .results import Results

Call = tuple[CutPlan, list[Any], Results]


def by_lane(trace: Callable[[], Call]) -> Call:
    """The traced call, with the site on every lane if that changes nothing else."""
    first = plan, operands, _ = trace()
    compiled = plan.compiled()
    sown, avals = compiled.site.sown, compiled.site.avals
    has_keys = any(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key) for aval in avals)
    if not any(compiled.halves.shared) or not any(map(is_inexact, avals)) or has_keys:
        return first  # Some kinds of key draw other numbers once they are batched.
    # The function has been traced once, so any error is due to batching: `out_axes=None`, say.
    with contextlib.suppress(Exception):
        with gate(gate.value.union(Gate(by_lane=frozenset([(sown.tag, sown.name.name)])))):
            second = other, other_operands, _ = trace()
        if (
            not any(other.compiled().halves.shared)
            and _sensitive(plan.jaxpr) == _sensitive(other.jaxpr)
            # A function with state in Python may use other numbers in a second call.
            and _is_subsequence(_literals(plan.jaxpr), iter(_literals(other.jaxpr)))
            and _only_in(operands, other_operands) == _only_in(other_operands, operands)
        ):
            return second
    return first


def _sensitive(jaxpr: Jaxpr) -> list[Hashable]:
    """The equations whose meaning batching could change, and the types that show if it has."""
    found: list[Hashable] = []
    for eqn in _jax.parts(jaxpr)[0].eqns:
        bodies = bodies_of(eqn)
        inside = [one for body in bodies for one in _sensitive(body.jaxpr)]
        # A backward rule may not be linear, and so differ between a sum and its terms.
        has_rule = "bwd" in eqn.params or eqn.primitive is _jax.hi_primitive_p
        has_effect = not bodies and eqn.effects - {sow_effect}  # It would run once for each lane.
        if has_rule or has_effect or (inside and bodies[0].kind == "map"):
            found.append((eqn.primitive, *(var.aval for var in eqn.invars)))
        elif eqn.primitive is jax.lax.cond_p:  # It would run every branch.
            found.append(eqn.primitive)
        found += inside
    return found


def _literals(jaxpr: Jaxpr) -> list[bytes]:
    atoms = (atom for _, _, eqn in Program(jaxpr).equations() for atom in eqn.invars)
    return [np.asarray(atom.val).tobytes() for atom in atoms if type(atom) is Literal]


def _is_subsequence(some: list[bytes], others: Iterator[bytes]) -> bool:
    return all(x in others for x in some)


def _only_in(arrays: list[Any], others: list[Any]) -> list[bytes]:
    """The contents of the arrays that are not among the others. Batching may change their order."""
    known = set(map(id, others))
    return sorted(np.asarray(x).tobytes() for x in arrays if id(x) not in known)
