"""Finds which values differ between the runs of a sweep, and what it takes to batch them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from .. import _jax
from .._jax import Jaxpr
from .._program import Body, bodies_of, called_jaxpr, inner_jaxprs, variables

# Under `vmap` these draw other numbers, or run other code of the user's.
_CHANGED_BY_VMAP = ("rng_bit_generator", "custom_vmap_call", "ffi_call", "pallas_call")
_DRAWS = ("random_bits", "random_split", "random_fold_in", "random_gamma")


class Variation(NamedTuple):
    """How a jaxpr depends on some of its inputs.

    Attributes:
        variables: Those that do.
        peak: The most bytes of them that are in use at once.
        can_batch: Whether a `vmap` over those inputs computes what a loop would, and no more.
    """

    variables: frozenset[Any]
    peak: int
    can_batch: bool

    def of(self, atoms: Iterable[Any]) -> tuple[bool, ...]:
        return tuple(isinstance(atom, Var) and atom in self.variables for atom in atoms)


def size_of(atoms: Iterable[Any]) -> int:
    """In bytes. A `Ref` counts as its array, and a token as nothing."""
    avals = (atom.aval for atom in atoms if hasattr(atom.aval, "dtype"))
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)


@_jax.weak_cache(trace_context_in_key=False)
def variation(jaxpr: Jaxpr, inputs: tuple[bool, ...]) -> Variation:
    """An equation with an effect counts as varying, since every run has to repeat it."""
    jaxpr = _jax.parts(jaxpr)[0]
    varying = {var for var, varies in zip(jaxpr.invars, inputs, strict=True) if varies}
    uses = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    last = {v: i for i, atoms in enumerate(uses) for v in variables(atoms)}
    peak = live = size_of(varying)
    can_batch = True
    for i, eqn in enumerate(jaxpr.eqns):
        operands = [isinstance(atom, Var) and atom in varying for atom in eqn.invars]
        if not (any(operands) or eqn.effects):
            continue
        results, inside, is_safe = _equation(eqn, list(operands))
        made = [var for var, varies in zip(eqn.outvars, results, strict=True) if varies]
        varying.update(made)
        peak, can_batch = max(peak, live + size_of(made) + inside), can_batch and is_safe
        read = {atom for atom, varies in zip(eqn.invars, operands, strict=True) if varies}
        live += size_of(made) - size_of(var for var in (*read, *made) if last.get(var, i) == i)
    return Variation(frozenset(varying), peak, can_batch)


def _equation(eqn: Any, operands: list[bool]) -> tuple[Sequence[bool], int, bool]:
    """Which results vary, the peak inside its bodies, and whether it can be batched."""
    everything = [True] * len(eqn.outvars)
    bodies = bodies_of(eqn) or [Body(j, range(len(operands))) for j in [called_jaxpr(eqn)] if j]
    is_safe = not (eqn.effects or _is_changed_by_vmap(eqn))
    if not bodies:
        inner = [variation(j, (True,) * len(_jax.parts(j)[0].invars)) for j in inner_jaxprs(eqn)]
        is_safe = is_safe and all(found.can_batch for found in inner)
        return everything, max((found.peak for found in inner), default=0), is_safe
    # A loop's test comes last, when it is known how much of the carry varies.
    inner, results = zip(*(_body(operands, body) for body in bodies[::-1]), strict=True)
    steers = bodies[0].kind == "branch" and operands[0]
    if bodies[0].kind == "test":
        steers, results = results[1][0], results[:1]
    # Batching would run every branch, and every lane of a loop for as long as the slowest.
    is_safe = is_safe and not steers and all(found.can_batch for found in inner)
    varying = everything if steers or eqn.effects else list(map(any, zip(*results, strict=True)))
    devices = eqn.params["mesh"].size if "mesh" in eqn.params else 1
    return varying, devices * max(found.peak for found in inner), is_safe


def _body(operands: list[bool], body: Body) -> tuple[Variation, list[bool]]:
    """Also marks the operands of a loop's carry that come to vary."""
    while True:
        found = variation(body.jaxpr, inputs := tuple(operands[i] for i in body.operands))
        results = list(found.of(_jax.parts(body.jaxpr)[0].outvars))
        for position, i in enumerate(body.carry if body.kind == "step" else ()):
            results[position] = operands[body.operands[i]] = inputs[i] or results[position]
        if inputs == tuple(operands[i] for i in body.operands):
            return found, results


def _is_changed_by_vmap(eqn: Any) -> bool:
    name = eqn.primitive.name
    if name in _DRAWS:  # Only the default generator promises the same numbers in a batch.
        return eqn.invars[0].aval.dtype != jax.random.key_dtype("threefry2x32")
    return name in _CHANGED_BY_VMAP or name.endswith("callback")
