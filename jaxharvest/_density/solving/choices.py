"""Solves a group for each value of a predicate or an index that is known when the program runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from .cases import (
    FEW_PROGRAMS,
    MOST_PROGRAMS,
    CaseResult,
    adopt,
    by_lanes,
    combinations,
    parts_for,
    shown_outside,
    solved,
)
from .choosers import chooser_behind, choosers_of, count_of_choices
from .constants import is_constant
from .knowledge import Knowledge, ObservationGroup
from .scoring import observe


def choose_singly(known: Knowledge, group: ObservationGroup) -> bool:
    """`choose` for one element at a time. The planner would refuse a mask that hides a draw."""
    return choose(known, group, singly=True)


def choose(known: Knowledge, group: ObservationGroup, singly: bool = False) -> bool:
    """Solves for each value of a known predicate or index, and takes the one that it has."""
    uses = [(eqn, var) for eqn in group.eqns for var in choosers_of(known, eqn, known.levels)]
    found = [
        (n, *chooser_behind(known, var)) for eqn, var in uses if (n := count_of_choices(eqn, var))
    ]
    # A chooser that is observed must first get its own density.
    found = [own for own in found if own[0] > 1 and own[1] not in group.observed]
    found = [own for own in found if not is_constant(known, own[1])]
    if not found:
        return False
    var = min((var for _, var, _ in found), key=lambda var: var.aval.size)
    counts = {2 if var.aval.dtype == bool else n for n, source, _ in found if source is var}
    between = {eqn for _, source, eqns in found if source is var for eqn in eqns}
    group = group._replace(eqns=sorted([*between, *group.eqns], key=known.positions.__getitem__))
    if by_lanes(known, group, var):
        return True
    around, count = known.derivation, max(counts)
    most = (FEW_PROGRAMS if singly else MOST_PROGRAMS) // around.programs
    cases = combinations(range(count), var, max(most, 1))
    if cases is None or (singly and var.aval.size > 1):
        return False
    shown, counted = shown_outside(known, group), dict[int, Any]()
    make = parts_for(known, group, programs=around.programs * len(cases))

    def solve(case: Any) -> CaseResult:
        part = make({var: case.astype(var.aval.dtype)})
        for v in group.observed:
            observe(part, v, known.pending[v])
        return solved(known, part, shown, counted)

    traced = [jax.make_jaxpr(functools.partial(solve, case), return_shape=True)() for case in cases]
    each = [set(shape.values) for _, shape in traced]
    kept = set.intersection(*each) | {i for i in set.union(*each) if known.knows(shown[i])}

    def branch(jaxpr: Any, shape: Any) -> CaseResult:
        log_prob, values = jax.tree.unflatten(jax.tree.structure(shape), _jax.evaluate(jaxpr))
        values = {i: values[i] if i in values else known.given[shown[i]] for i in kept}
        return CaseResult(log_prob.astype(jnp.result_type(*dtypes)), values)

    dtypes = [shape.log_prob.dtype for _, shape in traced]
    digits = jnp.clip(jnp.ravel(known.read(var)).astype(int), 0, count - 1)
    index = digits @ count ** np.arange(var.aval.size)[::-1]
    result = lax.switch(index, [functools.partial(branch, *own) for own in traced])
    known.effects = [eqn for eqn in known.effects if eqn not in group.eqns]
    adopt(known, group, shown, result, counted)
    return True
