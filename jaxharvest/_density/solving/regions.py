"""Moves observations back through any operations that the inverse's planner can undo.

A *region* reaches from observed variables back to *barriers*: draws, loops and branches that hold
draws, casts from integers, and sometimes *folds*, which are even functions such as `abs`. It is
inverted as one function.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._base import NonInvertibleError
from ..._inverse import determined_by, epsilon, is_float, partial_inverse
from ..digits.offsets import Offset
from ..draws import draw_of, draws_among, draws_in
from ..laws.law import Measure, precise
from ..moves import MOVES
from ..refusals import RETURN_IT, DeadEndError, first_that_works, listed
from .choosers import choosers_of
from .elementwise import half_of
from .knowledge import Knowledge, Level, ObservationGroup, Var, evaluated, is_inexact, operands_of
from .links import read_closely
from .observations import Observation, OneMeasure, partial_mask
from .scoring import follows_from_others, observe

_MOVES = {*MOVES, "stop_gradient"}
_CLIPS = ("`max`", "`min`", "`clamp`", "flat piece")


def solve_moves(known: Knowledge, group: ObservationGroup) -> bool:
    """Solves a region that only rearranges elements, and ends at any other operation."""
    others = {eqn for eqn in group.eqns if not _is_move(known, eqn)}
    wholes = [set(region.observed) for region in _regions(known, group, ())]
    return first_that_works(
        # Elements that it leaves out may reach other outputs by arithmetic.
        functools.partial(_Region(known, region, ()).solve, set(region.observed) in wholes)
        for region in _regions(known, group, others)
    )


def solve_region(known: Knowledge, group: ObservationGroup) -> bool:
    """Solves any region. It first tries those that end at a fold whose operand has no other use."""
    folds = {eqn for eqn in group.eqns if half_of(known, eqn)}
    lone = {eqn for eqn in folds if len(known.consumers[eqn.invars[0]]) == 1}
    is_due = any(known.producers[var] in lone for var in group.observed)  # For a sum over signs.
    return first_that_works(
        _Region(known, region, barriers).solve
        for barriers in dict.fromkeys(map(frozenset, [lone] if is_due else [lone, (), folds]))
        for region in _regions(known, group, barriers)
    )


def _regions(
    known: Knowledge, group: ObservationGroup, more: Collection[Any]
) -> list[ObservationGroup]:
    def is_barrier(eqn: Any) -> bool:
        is_cast = eqn.primitive.name == "convert_element_type" and is_inexact(eqn.outvars[0])
        return bool(
            draws_in(eqn) or eqn in more or (is_cast and _holds_counts(known, eqn.invars[0]))
        )

    regions: list[ObservationGroup] = []
    for var in group.observed:
        if not (is_barrier(known.producers[var]) or any(var in own.observed for own in regions)):
            regions.append(known.group_of(var, is_barrier))
    return regions


def _holds_counts(known: Knowledge, var: Var) -> bool:
    """Whether a variable holds integers from discrete draws, and not from comparing floats."""
    eqns = known.ancestors([var], lambda v: not (known.knows(v) or is_inexact(v)))
    operands = (v for eqn in eqns if not draws_in(eqn) for v in eqn.invars if not known.knows(v))
    return not any(map(is_inexact, (var, *operands)))


def _is_move(known: Knowledge, eqn: Any) -> bool:
    unknown = {var for var in eqn.invars if not known.knows(var)}
    return eqn.primitive.name in _MOVES and not choosers_of(known, eqn, unknown)


class _Region:
    def __init__(self, known: Knowledge, group: ObservationGroup, folds: Collection[Any]) -> None:
        self.known, self.group, self.folds = known, group, folds
        self.seen = [known.pending[var] for var in group.observed]
        self.inputs = [var for var in operands_of(group.eqns) if not known.knows(var)]
        self.avals = [var.aval.update(weak_type=False) for var in self.inputs]
        read = dict.fromkeys(v for eqn in group.eqns for v in eqn.invars if known.knows(v))
        # The planner needs to see which parameters are constants, masked or positive.
        self.derivation = known.derivation_of(read)
        made = {var for eqn in self.derivation for var in eqn.outvars}
        leaves = [var for var in (*operands_of(self.derivation), *read) if var not in made]
        self.values = {var: read_closely(known, var) for var in leaves}

    def evaluate(self, xs: Sequence[Any], values: dict[Var, Any]) -> dict[Var, Any]:
        return _computed([*self.derivation, *self.group.eqns], self.inputs, xs, values)

    def outputs(self, *xs: Any, values: Sequence[Any]) -> list[Any]:
        made = self.evaluate(xs, dict(zip(self.values, values, strict=True)))
        return list(map(_observed_part, self.seen, map(made.get, self.group.observed)))

    def _inverse(self, ys: Sequence[Any]) -> Any:
        bounds, assume = list(map(self._bounds, self.inputs)), self.known.derivation.assume
        parameters = {"values": [*self.values.values()]}
        return partial_inverse(self.outputs, self.avals, bounds, ys, assume, parameters)

    def solve(self, may_leave_out: bool = True) -> bool:
        known, observed = self.known, self.group.observed
        ys = [_observed_part(seen, seen.value) for seen in self.seen]
        try:
            found = self._inverse(ys)
        except NonInvertibleError as error:
            if not may_leave_out:
                return False
            raise self._refusal(error) from error
        if not (may_leave_out or all(bits.all() for bits in found.solved)):
            return False
        self._check_constants(found.varying)
        earlier = self._earlier(found)
        for var in observed:
            del known.pending[var]
        known.terms += [seen.penalty() for seen in self.seen]
        # The planner takes no infinity, which a constant may be.
        pairs = zip(ys, found.varying, strict=True)
        infinite = [(jnp.isinf(y) & ~own).any() for y, own in pairs if not own.all()]
        is_unclear = functools.reduce(jnp.logical_or, infinite, jnp.isnan(found.ildj))
        for seen in self.seen:
            if seen.offset:  # Rounding may have put a value that has a preimage onto a limit.
                is_rounded = _observed_part(seen, seen.offset().is_at(seen.value)).any()
                is_unclear |= is_rounded & ~found.exists
        known.terms.append(jnp.where(is_unclear, jnp.nan, jnp.where(found.exists, 0, -jnp.inf)))
        for var, seen in zip(self.inputs, earlier, strict=True):
            observe(known, var, seen)
        if known.knows(*self.inputs):
            self._mend(found.exists)
        else:
            self._learn_from_parts(found)
        return True

    def _bounds(self, var: Var) -> tuple[Any, Any]:
        eqn = self.known.producers[var]
        draw = draw_of(eqn)
        low, high = draw.bounds if draw else (0 if eqn in self.folds else None, None)
        is_empty = low is not None and high is not None and not low < high
        return (low, high) if is_float(var.aval) and not is_empty else (None, None)

    def _check_constants(self, varying: Sequence[np.ndarray]) -> None:
        """Refuses an output element that no draw here reaches, if it follows from other outputs."""
        floats = [i for i, var in enumerate(self.group.observed) if is_inexact(var)]
        if all(varying[i].all() for i in floats):
            return
        moving = [var for var in self.values if self.known.levels[var] is Level.CONTINUOUS]

        def outputs(*xs: Any) -> list[Any]:
            values = self.values | dict(zip(moving, xs[len(self.inputs) :], strict=True))
            return self.outputs(*xs[: len(self.inputs)], values=[*values.values()])

        avals = [*self.avals, *(var.aval for var in moving)]
        fixed = determined_by(outputs, avals, [np.zeros((), bool)] * len(avals)) if moving else None
        for i in (i for i in floats if not varying[i].all()):
            if fixed and not (fixed[i] | varying[i]).all():
                raise follows_from_others(self.known, self.group.observed[i])
            self.seen[i].ends_on(Measure.COUNT)

    def _earlier(self, found: Any) -> list[Observation]:
        """The observations of the inputs. They share the log-determinant equally."""
        demands = tuple(dict.fromkeys(demand for seen in self.seen for demand in seen.demands))
        pairs = list(zip(map(precise, found.xs), map(partial_mask, found.solved), strict=True))
        only_moves = all(_is_move(self.known, eqn) for eqn in self.group.eqns)
        is_exact = only_moves and all(seen.jacobian is None for seen in self.seen)
        if is_exact or not any(map(is_inexact, self.inputs)):
            return [Observation(x, mask=mask, demands=demands) for x, mask in pairs]
        total = jnp.where(found.exists, found.ildj, 0)
        for seen, varying in zip(self.seen, found.varying, strict=True):
            if seen.jacobian is not None:
                terms = _observed_part(seen, jnp.broadcast_to(seen.jacobian, seen.value.shape))
                total += jnp.where(varying, terms, 0).sum()
        share = total / max(1, sum(int(bits.sum()) for bits in found.solved))
        demands += (OneMeasure(self._mixes_measures),)

        def slack(x: Any, aval: Any) -> Callable[[], Any] | None:
            if not is_float(aval):
                return None
            return lambda: 16 * epsilon(aval.dtype) * jnp.abs(lax.stop_gradient(x)).max()

        earlier = [
            Observation(x, None, share, slack(x, aval), mask, demands)
            for (x, mask), aval in zip(pairs, self.avals, strict=True)
        ]
        if not (only_moves and all(seen.saturates for seen in self.seen)):
            return earlier
        offsets = (functools.partial(self._moved_offset, i) for i in range(len(earlier)))
        return [own.but(offset=f, saturates=True) for own, f in zip(earlier, offsets, strict=True)]

    def _moved_offset(self, i: int) -> Offset:
        """The offset of input `i`, in a region that only moves elements."""
        offsets = [seen.offset() for seen in self.seen if seen.offset]

        def moved(*fields: Any) -> Any:
            whole = (
                jnp.broadcast_to(x, s.value.shape) for x, s in zip(fields, self.seen, strict=True)
            )
            return precise(self._inverse(list(map(_observed_part, self.seen, whole))).xs[i])

        return Offset(*map(moved, *offsets))

    def _mend(self, exists: Any) -> None:
        known = self.known

        def mended(var: Var, *xs: Any) -> Any:
            same = (jnp.all(x == known.given[v]) for v, x in zip(self.inputs, xs, strict=True))
            again = self.evaluate(xs, self.values)
            is_kept = functools.reduce(jnp.logical_and, same, exists)
            return jnp.where(is_kept, known.given[var], lax.stop_gradient(again[var]))

        for var in self.group.observed:
            known.mend(var, self.inputs, functools.partial(mended, var))

    def _learn_from_parts(self, found: Any) -> None:
        """Finds the variables that are read elsewhere, and need only elements that are solved."""
        known, eqns = self.known, set(self.group.eqns)
        starts = [var for var, bits in zip(self.inputs, found.solved, strict=True) if bits.any()]
        later, stack = set(), list(starts)
        while stack:
            for eqn in known.consumers.get(stack.pop(), ()):
                if eqn not in later and not draws_in(eqn):
                    later.add(eqn)
                    stack += [var for var in eqn.outvars if not known.knows(var)]
        have, able = set(starts), []
        for eqn in sorted(later, key=known.positions.__getitem__):
            if all(var in have or known.knows(var) for var in eqn.invars):
                able.append(eqn)
                have.update(eqn.outvars)
        targets = [v for eqn in able for v in eqn.outvars if not known.knows(v)]
        if not any(known.is_read_beyond(var, eqns) for var in targets):
            return
        values = {v: known.read(v) for eqn in able for v in eqn.invars if known.knows(v)}

        def forwards(*xs: Any) -> list[Any]:
            return list(map(_computed(able, starts, xs, values).get, targets))

        solved = [bits for bits in found.solved if bits.any()]
        determined = determined_by(forwards, [v.aval for v in starts], solved)
        for var, bits in zip(targets, determined, strict=True):
            if bits.all() and var not in known.spent:
                known.learn(var)

    def _draws(self) -> str:
        eqns = self.known.unknown_ancestors(self.inputs)
        return listed(draws_among(eqns or map(self.known.producers.get, self.inputs)))

    def _mixes_measures(self) -> str:
        return (
            f"arithmetic mixes {self._draws()}, of which some are discrete and some are not. "
            "Return them in separate arrays."
        )

    def _refusal(self, error: NonInvertibleError) -> DeadEndError:
        cause = getattr(error, "cause", str(error).rstrip("."))
        inputs = sum(var.aval.size for var in self.inputs)
        outputs = sum(_observed_part(seen, seen.value).size for seen in self.seen)
        counts = f"{inputs} number{'s' * (inputs > 1)} that {'are' if inputs > 1 else 'is'} drawn"
        cure = "Return the value from before that operation, or give it a `jh.custom_inverse`."
        if outputs > inputs:
            return DeadEndError(
                f"{outputs} outputs come from {counts}, by {self._draws()}, so they fill no "
                "volume. Draw as many numbers as you return, each with a key or an element of its "
                "own."
            )
        if outputs < inputs:
            cause, cure = f"{counts} make only {outputs}", RETURN_IT
        elif any(clip in cause for clip in _CLIPS):
            cure = (
                "That makes a point mass. Return the value from before it, or draw from "
                "`truncated_normal`."
            )
        elif getattr(error, "is_searchable", False):
            cure = 'If it does, `assume="bijective"` finds the draws numerically.'
        return DeadEndError(f"the result does not determine {self._draws()}: {cause}. {cure}")


def _computed(
    eqns: Sequence[Any], inputs: Sequence[Var], xs: Sequence[Any], values: dict[Var, Any]
) -> dict[Var, Any]:
    """The result of each equation. An operand in `values` is read from there, even if computed."""
    made, env = dict[Var, Any](), dict(zip(inputs, xs, strict=True)) | values
    for eqn in eqns:
        made.update(zip(eqn.outvars, evaluated(eqn, *map(env.get, eqn.invars)), strict=True))
        env.update((var, made[var]) for var in eqn.outvars if var not in values)
    return made


def _observed_part(seen: Observation, x: Any) -> Any:
    return x if seen.mask is None else x[seen.mask]
