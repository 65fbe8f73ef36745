"""The density of a `scan` that draws: the sum of its steps', given what each step carries in."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._interpreter import filled
from ..._inverse import muted
from ..._program import (
    Environment,
    ScanSteps,
    bodies_of,
    rows_in_order,
    scan_at_once,
    scan_operands,
    source_of,
    unrolled,
)
from ..digits.offsets import NOTHING, Offset
from ..draws import draw_of, draw_p, draws_among, draws_in
from ..extraction import Source, inputs_of, sources_in
from ..laws.law import precise
from ..refusals import RETURN_IT, DeadEndError, DensityError, first_that_works, line_of, listed
from .knowledge import Knowledge, Level, ObservationGroup, Var
from .links import offset_of, takes_offset, with_offset
from .scoring import compare, observe

# A loop that cannot be solved a step at a time is written out, if it has no more draws than this.
MOST_UNROLLED = 256
_MOST_REWRITES = 8


def _loops(group: ObservationGroup) -> list[Any]:
    return [eqn for eqn in group.eqns if eqn.primitive.name == "scan" and draws_in(eqn)]


def _ys(eqn: Any) -> list[Any]:
    return eqn.outvars[_jax.scan_counts(eqn.params)[1] :]


def solve_loop(known: Knowledge, group: ObservationGroup) -> bool:
    """Solves a loop whose operands are known, and some of whose `ys` are observed."""
    ready = (e for e in _loops(group) if known.knows(*e.invars) and _is_observed_alike(known, e))
    return first_that_works(functools.partial(_by_steps, known, group, eqn) for eqn in ready)


def _is_observed_alike(known: Knowledge, eqn: Any) -> bool:
    """Whether the same elements are observed at every step, and some are."""
    masks = [known.pending[var].mask for var in _ys(eqn) if var in known.pending]
    return bool(masks) and all(mask is None or (mask == mask[0]).all() for mask in masks)


def _by_steps(known: Knowledge, group: ObservationGroup, eqn: Any) -> bool:
    (body,) = bodies_of(eqn)
    consts, first, xs = scan_operands(eqn.params, eqn.invars)
    avals = scan_operands(eqn.params, body.jaxpr.in_avals)
    ys, carried = _ys(eqn), len(first)
    observed = {i: known.pending[var] for i, var in enumerate(ys) if var in known.pending}
    shown = [i for i, var in enumerate(ys) if known.is_read_beyond(var)]
    read = {var for own in group.eqns for var in own.invars if var not in known.pending}
    is_moving = (known.levels[var] is Level.CONTINUOUS for var in eqn.invars)
    sources = inputs_of(body, [Source.DRAW if moves else Source.NONE for moves in is_moving])
    levels = [Level.CONTINUOUS if own else Level.DISCRETE for own in sources[len(consts) :]]
    made, counted = sources_in(body.jaxpr, sources).outputs, {}
    lend = known.lender(consts)

    takes_offsets = any(takes_offset(draw_of(own).law) for own in draws_in(eqn))

    def handed_on(source: Knowledge, var: Var) -> tuple[Any, Offset | None]:
        """A carry and its offset. It has one type at every step, so the offset may be `NOTHING`."""
        value = jnp.asarray(source.read(var))
        if not (takes_offsets and jnp.issubdtype(value.dtype, jnp.floating)):
            return value, None
        zeros = jnp.zeros_like(precise(value))
        fields = (jnp.asarray(x + zeros, zeros.dtype) for x in offset_of(source, var) or NOTHING)
        return value, Offset(*fields)

    def step(carry: Sequence[Any], row: Any) -> Any:
        lend(part := known.part())
        given = zip([*avals[1], *avals[2]], [*carry, *row[0]], levels, strict=True)
        inputs = [part.new(aval, x, level, offset) for aval, (x, offset), level in given]
        outs = part.load(body.jaxpr, [*consts, *inputs])
        last, rows = outs[:carried], outs[carried:]
        for i, seen in observed.items():
            mask = None if seen.mask is None else seen.mask[0]
            observe(part, rows[i], seen.with_arrays(row[1][i], mask))
        part.wanted.update(last, (rows[i] for i in shown))
        log_prob = known.derivation.solve(part)
        needed = [*last, *(rows[i] for i, var in enumerate(ys) if var in read)]
        if hidden := part.unknown_ancestors(needed):
            raise _undetermined(eqn, hidden, part.knows(*last))
        counted.update(part.counted)
        values = {i: part.read(rows[i]) for i in shown if part.knows(rows[i])}
        return [handed_on(part, var) for var in last], (log_prob, values)

    rows = (
        [with_offset(known, var) for var in xs],
        {i: seen.arrays() for i, seen in observed.items()},
    )
    start = [handed_on(known, var) for var in first]
    try:
        last, (terms, values) = scan_at_once(step, start, rows, eqn.params["reverse"])
    except DensityError as error:
        raise DeadEndError(error.cause) from None
    known.terms.append(terms.sum())
    known.counted.update(counted)
    known.effects = [own for own in known.effects if own is not eqn]
    results = [*(x for x, _ in last), *map(values.get, range(len(ys)))]
    for i, (var, value, source) in enumerate(zip(eqn.outvars, results, made, strict=True)):
        level = Level.at_most(var, Level.CONTINUOUS if source else Level.DISCRETE)
        seen = known.pending.pop(var, None)
        if seen and i < carried:
            compare(known, var, seen, value, level)
        if value is None:
            known.spent.update(() if known.knows(var) else [var])
        elif seen:
            known.mend(var, [], lambda value=value: value)
        else:
            known.give(var, value, level)
    return True


def _undetermined(loop: Any, hidden: list[Any], knows_carry: bool) -> DensityError:
    draws = listed(draws_among(hidden))
    if knows_carry:
        return DensityError(f"the result does not determine {draws}. {RETURN_IT}")
    return DensityError(
        f"the loop at {line_of(loop)} carries {draws} to its next step, but what a step returns "
        "does not determine it. Return the carry from each step too, or sow it and take the "
        "density of `jh.reap(sampler)`."
    )


def rewrite_loop(known: Knowledge, group: ObservationGroup) -> bool:
    """Puts a loop in a form whose steps return what they draw."""
    for eqn in _loops(group):
        if len(known.positions[eqn]) > 4 * _MOST_REWRITES or eqn.params["length"] < 2:
            continue
        if (steps := _steps_observed(known, eqn)) is not None:
            known.replace(eqn, functools.partial(_in_two, eqn.params, steps))
            return True
        if any(late := _late_outputs(known, eqn)):
            known.replace(eqn, functools.partial(_rotated, eqn.params, late))
            return True
    return False


def _steps_observed(known: Knowledge, eqn: Any) -> int | None:
    """The step at which the observed elements of a row first change."""
    masks = [known.pending[var].mask for var in _ys(eqn) if var in known.pending]
    changes = [(m[1:] != m[:-1]).reshape(len(m) - 1, -1).any(1) for m in masks if m is not None]
    order = slice(None, None, -1 if eqn.params["reverse"] else 1)
    places = np.flatnonzero(np.any([own[order] for own in changes], 0))
    return int(places[0]) + 1 if 0 < len(places) <= _MOST_REWRITES else None


def _joined(params: Any, first: Any, rest: Any) -> Any:
    return jnp.concatenate([rest, first] if params["reverse"] else [first, rest])


def _in_two(params: Any, steps: int, *operands: Any) -> list[Any]:
    loop, rows = ScanSteps(params, operands), rows_in_order(params)
    carry, first = loop.scan(loop.init, rows[:steps])
    carry, rest = loop.scan(carry, rows[steps:])
    return [*carry, *map(functools.partial(_joined, params), first, rest)]


def _late_outputs(known: Knowledge, eqn: Any) -> list[bool]:
    """The results of a step that show only what earlier steps drew, such as its carry on entry."""
    (body,) = bodies_of(eqn)
    sources = inputs_of(body, [Source.NONE if known.knows(v) else Source.DRAW for v in eqn.invars])
    earlier = (Source.TRACER if own and i in body.carry else own for i, own in enumerate(sources))
    made = sources_in(body.jaxpr, tuple(earlier)).outputs
    return [i >= len(body.carry) and own is Source.TRACER for i, own in enumerate(made)]


def _rotated(params: Any, late: Sequence[bool], *operands: Any) -> list[Any]:
    """Runs a scan so that each step returns the `late` results of the next. The last runs apart."""
    loop, body, length = ScanSteps(params, operands), params["jaxpr"], params["length"]
    ahead = functools.partial(_jax.evaluate, _jax.prune(muted(body), late), *loop.consts)
    now, then = (slice(1, None), slice(-1)) if params["reverse"] else (slice(-1), slice(1, None))
    late = loop.parted(late)[1]

    def step(carry: Any, rows: Any) -> Any:
        carry, ys = loop.parted(_jax.evaluate(body, *loop.consts, *carry, *rows[0]))
        return carry, filled(late, ahead(*carry, *rows[1]), ys)

    rows = [[x[part] for x in loop.xs] for part in (now, then)]
    carry, ys = lax.scan(step, list(loop.init), rows, length - 1, params["reverse"])
    first = filled(late, ahead(*loop.inputs(loop.init, 0)[len(loop.consts) :]), ys)
    carry, last = loop.parted(_jax.evaluate(body, *loop.inputs(carry, length - 1)))
    return [
        *carry,
        *(
            _joined(params, a[None], y) if is_late else _joined(params, y, jnp.asarray(z)[None])
            for is_late, a, y, z in zip(late, first, ys, last, strict=True)
        ),
    ]


def unroll_loop(known: Knowledge, group: ObservationGroup) -> bool:
    for eqn in _loops(group):
        if 0 < eqn.params["length"] * len(draws_in(eqn)) <= MOST_UNROLLED:
            known.replace(eqn, functools.partial(unrolled, eqn.params))
            return True
    return False


def hoist_draws(known: Knowledge, group: ObservationGroup) -> bool:
    """Makes the draws of all steps before the loop, so that the planner can undo the loop."""
    for eqn in _loops(group):
        (body,) = bodies_of(eqn)
        moves = (Source.DRAW if i >= body.carry.start else Source.NONE for i in body.operands)
        sources = sources_in(body.jaxpr, tuple(moves))
        draws = [own for own in _jax.parts(body.jaxpr)[0].eqns if draw_of(own)]
        is_steady = not any(any(sources.of(draw.invars)) for draw in draws)
        ends_on_carry = not any(var in known.pending for var in _ys(eqn))
        if draws == draws_in(eqn) and is_steady and ends_on_carry and not eqn.effects:
            known.replace(eqn, functools.partial(_hoisted, eqn.params, draws))
            return True
    return False


def _hoisted(params: Any, draws: list[Any], *operands: Any) -> Sequence[Any]:
    loop, body = ScanSteps(params, operands), _jax.parts(params["jaxpr"])[0]
    env, length = Environment.of(params["jaxpr"], loop.inputs(loop.init, 0)), params["length"]
    env.run(body.eqns)  # For the parameters. Nothing else of this is ever read.

    def for_all_steps(eqn: Any) -> Any:
        draw, aval = draw_of(eqn), eqn.outvars[0].aval
        with source_of(eqn):
            return draw_p.bind(
                *(jnp.expand_dims(x, 0) for x in env.read(eqn.invars)),
                draw=dataclasses.replace(draw, lanes=draw.lanes + 1),
                aval=aval.update(shape=(length, *aval.shape)),
            )[0]

    def step(carry: Any, rows: Any) -> Any:
        own = Environment.of(params["jaxpr"], [*loop.consts, *carry, *rows[0]])
        own.write([eqn.outvars[0] for eqn in draws], rows[1])
        own.run([eqn for eqn in body.eqns if eqn not in draws])
        return loop.parted(own.read(body.outvars))

    rows = loop.xs, list(map(for_all_steps, draws))
    carry, ys = lax.scan(step, list(loop.init), rows, length, params["reverse"])
    return [*carry, *ys]
