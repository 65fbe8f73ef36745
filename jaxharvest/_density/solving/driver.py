"""Settles each observation in the order of the program, by the simplest way that works."""

import functools
from typing import Any

import jax.numpy as jnp

from ..._inverse import belatedly, site_names
from ..draws import draws_in
from ..refusals import RETURN_IT, DensityError, described, first_that_works, listed
from . import choices, loops, regions, rewrites, sums
from .knowledge import Group, Knowledge, evaluated
from .observations import total
from .scoring import partly_observed
from .steps import step_back

# Each makes progress on a group and says so, declines, or raises the reason why it cannot.
_WAYS = (
    rewrites.simplify,
    loops.solve_loop,
    loops.rewrite_loop,
    regions.solve_moves,
    choices.choose_singly,
    sums.sum_out_draw,
    regions.solve_region,
    choices.choose,
    sums.sum_over_signs,
    loops.unroll_loop,
    loops.hoist_draws,
)


def solve(known: Knowledge) -> Any:
    """The log-density of the pending observations."""
    known.wanted.update(var for eqn in known.effects for var in eqn.invars)
    while (var := known.earliest()) is not None:
        if not step_back(known, var):
            _advance(known, known.group_of(var))
    for eqn in known.effects:
        if known.knows(*eqn.invars) and not draws_in(eqn):
            belatedly(evaluated, eqn, *map(known.read, eqn.invars))
        elif names := site_names(eqn):
            raise DensityError(
                f"the value does not determine the site {names[0]!r}, in {described(eqn)}. Put the "
                "harvest inside, as in `jh.log_prob(jh.reap(sampler))`, or give the site another "
                "tag."
            )
    # A sum around a single term gives it no gradient anyway, if it is minus infinity.
    is_single = len(known.terms) == 1 and known.derivation.cases > 1
    result = known.terms[0] if is_single else total(known.terms or [jnp.zeros(())])
    return functools.reduce(lambda x, doubt: jnp.where(doubt, jnp.nan, x), known.doubts, result)


def _advance(known: Knowledge, group: Group) -> None:
    if any(step_back(known, var) for var in group.observed):
        return
    for var in (v for eqn in group.eqns for v in eqn.invars if v in known.spent):
        raise partly_observed(known, var)
    if not first_that_works(functools.partial(way, known, group) for way in _WAYS):
        raise _hidden(known, group)


def _hidden(known: Knowledge, group: Group) -> DensityError:
    """No way applies, so what is observed comes straight from draws or loops that need more."""
    ends = [known.producers[var] for var in group.observed]
    hidden = [own for eqn in group.eqns if eqn not in ends for own in draws_in(eqn)]
    if hidden:
        return DensityError(
            f"the result does not determine {listed(hidden)}, but {listed(ends)} depends on it. "
            + RETURN_IT
        )
    return DensityError(
        f"the result does not determine {listed(own for eqn in ends for own in draws_in(eqn))} at "
        f"each step of {listed(ends)}. Return what each step draws."
    )
