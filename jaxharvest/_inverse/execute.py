"""Runs a plan in either direction, with the guards that concern the function as a whole.

If any guard fails, the whole event is invalid: NaN, or with `on_invalid="-inf"` a finite stand-in
whose log-determinant is minus infinity.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from .. import _jax
from .._base import NonInvertibleError
from .._interpreter import Check, require
from .._jax import Jaxpr
from .._program import ShardMap, equations_in, higher_order, inner_jaxprs
from .execution.rounding import as_edited, exact, explains, growth, second_opinion, tracked
from .execution.run import QUIET, Binding, Mode, NoPreimage, Run, blank, conform
from .execution.schedule import PlanAction, evaluate
from .facts.precision import epsilon
from .facts.propagation import has_products
from .graph.graph import Op, is_float
from .graph.masks import ALL
from .lowering.effects import merging, quietly
from .options import InverseOptions
from .planner.refusals import check_log_det, name_of
from .problem import Problem, source

_CONTRADICTION = NoPreimage("The outputs contradict one another, so no input gives them.")


class Outcome(NamedTuple):
    """The flat results, their log-determinant (a total, or terms), and whether they are valid."""

    values: list[Any]
    log_det: Any
    ok: Any = True


def mode_of(problem: Problem, options: InverseOptions, log_det: bool) -> Mode:
    per_element = log_det and not options.reduce_ildj
    if log_det:
        check_log_det(problem.traced.f, problem.plan, per_element)
    avals = (*problem.traced.jaxpr.in_avals, *problem.traced.outputs)
    dtype = jnp.result_type(
        jnp.float32, *(aval.dtype for aval in avals if is_float(aval) and aval.dtype.itemsize > 2)
    )
    mends = options.on_invalid == "-inf"
    return Mode(dtype, log_det, per_element, mends, not _maps_devices(problem.traced.jaxpr))


def _maps_devices(jaxpr: Jaxpr) -> bool:
    """Whether it holds a `shard_map`. `checkify` fails if there are checks on both sides of one."""
    return any(isinstance(higher_order(eqn.primitive), ShardMap) for eqn in equations_in(jaxpr))


def backwards(problem: Problem, mode: Mode, ys: Sequence[Any]) -> Outcome:
    return _guarded(_backwards, problem, mode, ys, lambda: _again(problem, mode, _point(problem)))


def unguarded(problem: Problem, mode: Mode, ys: Sequence[Any]) -> Outcome:
    """`backwards`, for a function that `only_moves`, and so has a preimage for any `ys`."""
    return Outcome(_solved(problem, mode, ys)[1], None)


def forwards(problem: Problem, mode: Mode, xs: Sequence[Any]) -> Outcome:
    return _guarded(_forwards, problem, mode, xs, lambda: _point(problem))


def _point(problem: Problem) -> list[Any]:
    pairs = zip(problem.domain.point(), problem.graph.inputs, strict=True)
    return [conform(x, var) if is_float(var) else blank(var) for x, var in pairs]


def _guarded(way: Any, problem: Problem, mode: Mode, values: Sequence[Any], safe: Any) -> Outcome:
    """Runs `way`, so that with `on_invalid="-inf"` no NaN reaches a gradient.

    Each step replaces its own invalid values. If an earlier one may have made a NaN by then, a
    trial run first finds the events that are invalid or not smooth, which get a `safe` value.
    """
    if not (mode.mends and problem.fragile):
        return way(problem, mode, values)
    trial = lax.stop_gradient(quietly(way, problem, mode, lax.stop_gradient(values)))
    finite = [jnp.isfinite(terms).all() for terms in jax.tree.leaves(trial.log_det)]
    smooth = functools.reduce(jnp.logical_and, finite, trial.ok)
    outcome = way(problem, mode, _chosen(smooth, values, lax.stop_gradient(safe())))
    return jax.tree.map(functools.partial(jnp.where, smooth), outcome, trial)


def with_nan_parameters(problem: Problem, mode: Mode, outcome: Outcome) -> Outcome:
    """Where a parameter is NaN, a failed guard does not show that the density is zero."""
    if not (mode.mends and mode.log_det) or outcome.ok is True:
        return outcome
    with jax.ensure_compile_time_eval():  # Or XLA would fold the weights, slowly.
        unsure = ~_all([~jnp.isnan(x) for x in _parameters(problem.traced.jaxpr) if is_float(x)])
    if not isinstance(unsure, jax.core.Tracer) and not unsure:
        return outcome
    spoil = functools.partial(jnp.where, unsure & ~outcome.ok, jnp.nan)
    return outcome._replace(log_det=jax.tree.map(spoil, outcome.log_det))


def _parameters(jaxpr: Jaxpr) -> list[Any]:
    """The arrays that it closes over, and any NaN among the numbers that it computes with."""
    jaxpr, found = _jax.parts(jaxpr)
    found = list(found)
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("add", "sub", "mul", "div"):
            numbers = (np.asarray(x.val) for x in eqn.invars if type(x) is Literal)
            found += [x for x in numbers if (x != x).any()]
        found += [x for body in inner_jaxprs(eqn) for x in _parameters(body)]
    return found


def _backwards(problem: Problem, mode: Mode, ys: Sequence[Any]) -> Outcome:
    graph, domain, checks = problem.graph, problem.domain, Run(mode)
    ys = [_finite(checks, y, "The value to invert is not finite.") for y in ys]
    run, xs = _solved(problem, mode, ys)
    run.absorb_run(checks)
    _check_errors(problem, run, problem.flats, lambda: _replayed(problem, run, ys))
    _check_other_outputs(problem, run, xs, ys)
    if domain:
        xs = _into_domain(problem, run, xs, ys)
    xs = [_finite(run, x, "The inverse is not finite.") for x in xs]
    terms = [-run.terms(v) for v in graph.inputs] if mode.per_element else 0 - run.ledger().log_det
    return _marked(problem, run, xs, domain.point(), terms)


def _solved(problem: Problem, mode: Mode, ys: Sequence[Any]) -> tuple[Run, list[Any]]:
    inputs = problem.graph.inputs
    run = problem.plan.solve(mode, [None] * len(inputs), list(map(Binding, ys)))
    return run, [conform(run.read(var), var) for var in inputs]


def _replayed(problem: Problem, first: Run, ys: Sequence[Any]) -> Run:
    """Solves again, for the errors. What a site has written takes its value in the `first` run.

    So the guards judge the function as plants have edited it. That cannot reach a guard in the same
    body as a site, so if there are guards in bodies, the sites of undone bodies refuse plants.
    """
    plan, is_nested = problem.plan, not set(problem.graph.ops).issuperset(problem.flats)

    def following(action: PlanAction, run: Run) -> None:
        before = dict(run.pieces)
        if is_nested and not action.plain and action.op.name != "sow":
            quietly(action.do, run)
        else:
            merging(as_edited, action.do, run)
        # A fork, since a run keeps what it assembles, and this trace will end.
        earlier = first.fork()
        for var in [var for var, own in run.pieces.items() if own is not before.get(var)]:
            value, own = earlier.read(var), run.read(var)
            if is_float(var):  # Adds zero, with this run's errors, which grow as the value has.
                errors = (own - exact(own)) * growth(own, value)
                value = value + jnp.where(jnp.isfinite(own), errors, 0)
            run.write(var, Binding(value))

    actions = [
        action._replace(do=functools.partial(following, action)) if action.op.effects else action
        for action in plan.actions
    ]
    replaying = problem._replace(plan=dataclasses.replace(plan, actions=actions))
    return _solved(replaying, _bare(first.mode), ys)[0]


def _bare(mode: Mode) -> Mode:
    """The mode of a run that is only asked for its rounding errors."""
    return QUIET._replace(dtype=mode.dtype, tracks=True)


def _check_errors(
    problem: Problem, run: Run, flats: Sequence[Op], again: Callable[[], Run]
) -> None:
    """Runs the plan `again` with its errors tracked, if a guard needs those from other steps.

    Two do. Undoing later steps does not give the value of a flat piece back exactly. And a loop's
    body cannot see how much cancelled in a matrix that it is passed.
    """
    if doubted := [*flats, *problem.imported]:
        ok, _ = tracked(lambda: again().ledger().ok, products=bool(flats))
        places = " or ".join(dict.fromkeys(map(str, doubted)))
        run.require(ok, f"Several inputs give the same result at {places}, to within rounding.")


def _forwards(problem: Problem, mode: Mode, xs: Sequence[Any]) -> Outcome:
    graph, domain, checks = problem.graph, problem.domain, Run(mode)
    count = len(problem.traced.outputs)
    if domain:
        checks.require(inside := domain.contains(xs), "The input is outside the `domain`.")
        xs = _chosen(inside, xs, domain.point()) if mode.mends else xs
    xs = [_finite(checks, x, "The input is not finite.") for x in xs]

    def measure(terms: Sequence[Any]) -> Any:
        run = problem.plan.measure(mode, list(map(Binding, xs, terms)))
        guarded.append(run.is_guarded)
        outs = [run.read(var) for var in graph.outputs]
        return [run.terms(var) for var in graph.outputs[:count]], (outs, run.ledger())

    guarded: list[bool] = []
    if mode.per_element:
        # Terms travel with the elements, which only a permutation moves. Its transpose undoes that.
        terms, back, (outs, ledger) = jax.vjp(
            measure, [checks.terms(v) for v in graph.inputs], has_aux=True
        )
        (terms,) = back(terms)
    else:
        _, (outs, ledger) = measure([None] * len(xs))
        terms = ledger.log_det
    checks.absorb(ledger, guarded[0])
    _check_errors(
        problem, checks, [], lambda: problem.plan.measure(_bare(mode), [*map(Binding, xs)])
    )
    for y in filter(is_float, outs[:count]):
        checks.require(jnp.isfinite(y) if mode.mends else ~jnp.isnan(y), "The result is NaN.")
    marked = _marked(problem, checks, outs[:count], [0.5] * count, terms)
    return marked._replace(values=[*marked.values, *outs[count:]])


def _finite(run: Run, x: Any, failure: str) -> Any:
    if not is_float(x):
        return x
    run.require(finite := jnp.isfinite(x), NoPreimage(failure))
    return jnp.where(finite, x, 0.5) if run.mode.mends else x


def _check_other_outputs(problem: Problem, run: Run, xs: Sequence[Any], ys: Sequence[Any]) -> None:
    """Outputs that the inverse did not use must be what the function gives."""
    graph, failure = problem.graph, _CONTRADICTION
    if problem.plan.surplus:
        made, masks = _again(problem, run.mode, xs), [ALL] * len(ys)
    else:
        masks = problem.constant
        pairs = zip(graph.outputs, masks, strict=True)
        made = [run.read(source(var)) if mask else None for var, mask in pairs]
    agreed = {}
    for i, (y, own, mask) in enumerate(zip(ys, made, masks, strict=True)):
        if not mask or not y.size:
            continue
        agrees = y == own
        if is_float(y):
            eps, largest = epsilon(y.dtype), _largest(ys).astype(y.dtype)
            agrees |= jnp.abs(y - own) <= eps ** (2 / 3) * jnp.abs(y) + 4 * eps * largest
        if is_float(y) and problem.plan.surplus:
            agreed[i] = agrees
        else:
            run.require(run.where(mask, agrees, True), failure)
    if agreed:
        run.require(_fit(problem, run, ys, agreed, lambda xs: xs), failure)


def _fit(problem: Problem, run: Run, ys: Sequence[Any], agreed: dict[int, Any], moved: Any) -> Any:
    """Whether the `moved` inverse gives these outputs: as `agreed`, or else to within rounding."""

    def misses() -> dict[int, Any]:
        made = _again(problem, run.mode, moved(_solved(problem, _bare(run.mode), ys)[1]))
        return {i: ys[i] - made[i] for i in agreed}

    def explained() -> Any:
        within = explains(misses, dict.fromkeys(agreed, _largest(ys)))
        return _all(jax.tree.map(jnp.logical_or, agreed, within))

    return second_opinion(_all(agreed), ~run.ledger().ok, explained)


def _all(checks: Any) -> Any:
    return functools.reduce(jnp.logical_and, map(jnp.all, jax.tree.leaves(checks)), jnp.array(True))


def _largest(ys: Sequence[Any]) -> Any:
    return functools.reduce(jnp.maximum, (jnp.abs(y).max() for y in ys if is_float(y) and y.size))


def _again(problem: Problem, mode: Mode, xs: Sequence[Any]) -> list[Any]:
    return evaluate(problem.graph, mode, list(map(Binding, lax.stop_gradient(xs))))


def _into_domain(problem: Problem, run: Run, xs: Sequence[Any], ys: Sequence[Any]) -> list[Any]:
    """Clips `xs` to the domain, and requires that this undoes no more than rounding."""
    nearest, inside = problem.domain.nearest(xs), problem.domain.contains(xs)
    agreed, same = {}, jnp.array(True)
    at_edge, outside = _again(problem, run.mode, nearest), _again(problem, run.mode, xs)
    for i, (y, near, own) in enumerate(zip(ys, at_edge, outside, strict=True)):
        if is_float(y):
            slack = 4 * epsilon(y.dtype) * jnp.abs(y) + jnp.nan_to_num(abs(own - y))
            agreed[i] = (jnp.abs(near - y) <= slack) | inside
        else:
            same &= jnp.all(near == y)
    # Only products of matrices round so coarsely that the slack may be too little.
    coarse = has_products(_jax.parts(problem.traced.jaxpr)[0].eqns)
    fits = _fit(problem, run, ys, agreed, problem.domain.nearest) if coarse else _all(agreed)
    run.require(inside | (fits & same), NoPreimage("The inverse is outside the `domain`."))
    return nearest


def _chosen(ok: Any, values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    pairs = zip(values, others, strict=True)
    return [jnp.where(ok, x, other) if is_float(x) else x for x, other in pairs]


def _marked(
    problem: Problem, run: Run, values: list[Any], safe: list[Any], log_det: Any
) -> Outcome:
    """The outcome, which is NaN or the `safe` values if one of the run's guards has failed."""
    if run.mode.log_det and any(map(is_float, values)):
        for terms in jax.tree.leaves(log_det):
            run.require(~jnp.isnan(terms), "The log-determinant is NaN.")
    if not run.is_guarded:
        return Outcome(values, log_det)
    # With a `domain`, integers that fail a guard raise when the program runs.
    if not any(map(is_float, values)) and problem.domain and not run.mode.mends:
        failure = "is outside its `domain` or its range, or an integer overflows"
        require(Check(run.ledger().ok, f"A value for {name_of(problem.traced.f)} {failure}."))
        return Outcome(values, log_det)
    if not any(map(is_float, values)) and not problem.domain:
        raise NonInvertibleError(
            f"Cannot invert {name_of(problem.traced.f)} on integers: only a check at run time can "
            "tell whether a result is right, and an integer cannot be NaN to say so. Pass floats."
        )
    ok = run.ledger().ok
    if not run.mode.marks:
        return Outcome(values, log_det, ok)
    if run.mode.mends:
        log_det = jax.tree.map(lambda t: jnp.where(ok, t, -jnp.inf), log_det)
        return Outcome(_chosen(ok, values, safe), log_det, ok)
    if not run.mode.explains:
        _jax.check_under_checkify(ok, f"A value is invalid for {name_of(problem.traced.f)}.")
    # A product, unlike a selection, makes the gradient NaN too.
    factor = jnp.where(ok, 1.0, jnp.nan)
    return Outcome(*jax.tree.map(lambda x: x * factor if is_float(x) else x, (values, log_det)))
