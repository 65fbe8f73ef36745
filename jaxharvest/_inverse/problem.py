"""Traces a function and plans its inverse, or says why there is none."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import NonInvertibleError, UsageError, call_or_explain, is_jax_array, partition
from .._jax import Aval, Jaxpr
from .._program import equations_in
from . import rules  # noqa: F401
from .arguments import as_pairs, from_pairs, leaf_names, per_leaf
from .execution.schedule import Plan
from .facts.domain import Domain
from .graph.graph import Graph, GraphSetting, Op, Var, is_complex, is_float
from .graph.masks import NONE, Mask, TangledError
from .graph.rule import only_moves
from .lowering.custom import inverting
from .lowering.normalise import normalise
from .options import InverseOptions
from .planner.plan import computable, plan
from .planner.refusals import name_of, unsolved
from .solvers.systems import numerical
from .solvers.table import SOLVERS

# How deep loops inside loops are unrolled.
_MAX_EXPANSIONS = 8
# Up to this many elements, a refusal first tries the search that it would suggest.
_MAX_TRIAL = 2**20


class TracedFunction(NamedTuple):
    """A function and its jaxpr, which returns the arrays of its result, then those of its `aux`.

    In the jaxpr, complex arguments and results are real (`as_pairs`).

    Attributes:
        args: The types of its arguments, laid out as they are.
        result: Likewise, of its result.
        aux: Builds its auxiliary result from that result's arrays.
    """

    f: Callable[..., Any]
    jaxpr: Jaxpr
    args: Any
    kwargs: Mapping[str, Any]
    result: Any
    aux: Callable[[Sequence[Any]], Any]

    @property
    def outputs(self) -> list[Aval]:
        return jax.tree.leaves(self.result)


def trace(f: Any, args: Any, kwargs: Mapping[str, Any], has_aux: bool = False) -> TracedFunction:
    avals, tree = jax.tree.flatten(args)
    found = []

    def flat(*xs: Any) -> list[Any]:
        advice = (
            f"Cannot call {name_of(f)} with {len(args)} positional arguments. An inverse takes "
            "their number from its examples, as in `jh.inverse(f, a, b)`, or else from its own "
            "arguments. Pass what is known as a keyword."
        )
        own = jax.tree.unflatten(tree, map(from_pairs, xs, avals))
        result = call_or_explain(f, own, kwargs, advice)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise UsageError(f"With `has_aux=True`, {name_of(f)} must return a pair `(y, aux)`.")
        result, aux = result if has_aux else (result, None)
        result, (arrays, build) = jax.tree.map(_output, result), partition(aux, is_jax_array)
        found.extend([jax.tree.map(jax.typeof, result), build])
        return [*map(as_pairs, jax.tree.leaves(result)), *arrays]

    _jax.install(_jax.CONVERSIONS)
    with inverting(True), _jax.snapshots():
        jaxpr = _jax.trace(flat, list(map(as_pairs, avals)))
    return TracedFunction(f, jaxpr, args, kwargs, *found)


def _output(x: Any) -> Any:
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise UsageError(f"A function to invert must return arrays, not {x!r:.60}.") from error


class Problem(NamedTuple):
    """A function with a complete plan.

    Attributes:
        constant: The elements of each output that do not depend on the inputs.
        fragile: Whether an invalid value could make a gradient NaN before a guard finds it.
        flats: The operations that end a function with a flat piece.
        imported: The products in a body whose matrix is computed outside of it.
    """

    traced: TracedFunction
    domain: Domain
    plan: Plan
    constant: list[Mask]
    fragile: bool
    flats: list[Op]
    imported: list[Op]

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @property
    def only_moves(self) -> bool:
        """Whether each output element is a copy of an input element of its own."""
        if self.domain or self.plan.surplus or any(self.constant):
            return False
        return all(only_moves(op) for op in self.graph.ops if any(var.live for var in op.ins))


def domain_of(options: InverseOptions, args: Any) -> Domain:
    sides = (None, None) if options.domain is None else options.domain
    avals = jax.tree.leaves(args)
    bounds = (map(_on_parts, per_leaf(side, args, "domain"), avals) for side in sides)
    return Domain(list(map(as_pairs, avals)), *map(list, bounds))


def _on_parts(bound: Any, aval: Aval) -> Any:
    """A real bound on a complex input holds for both of its parts."""
    if bound is None or not is_complex(aval):
        return bound
    xp = jnp if isinstance(bound, jax.core.Tracer) else np
    bound = xp.asarray(bound)
    return xp.stack([bound.real, bound.imag if is_complex(bound) else bound], -1)


def planned(
    traced: TracedFunction,
    options: InverseOptions,
    suffices: Callable[[Problem], bool] = lambda _: False,
) -> Problem:
    """A problem whose plan is complete, or else `suffices`."""
    domain = domain_of(options, traced.args)
    # Arrays passed as keywords are parameters. If the plan can do without their values, a zero or
    # a singular matrix among them has the same outcome with and without `jit`.
    arrays = [x for x in jax.tree.leaves(traced.kwargs) if isinstance(x, jax.Array)]
    hidden = frozenset(id(x) for x in arrays if is_float(x) and not isinstance(x, jax.core.Tracer))
    floats = [aval.dtype for aval in traced.jaxpr.in_avals if is_float(aval)]
    widest = tuple(d for d in floats if d.itemsize == max(d.itemsize for d in floats))
    settings = [
        GraphSetting(SOLVERS, options.assume, widest, unseen)
        for unseen in dict.fromkeys([hidden, frozenset[int]()])
    ]
    problem = _first_complete(traced, domain, settings)
    if problem and (problem.plan.complete or suffices(problem)):
        return problem
    # Proofs go first, even those that take unrolling.
    searching, assumed = [numerical.enabled(settings[0])], "bijective" in options.assume
    if assumed:
        problem = _first_complete(traced, domain, searching) or problem
        if problem and problem.plan.complete:
            return problem
    if problem is None:
        raise NonInvertibleError(
            f"Cannot invert {name_of(traced.f)}: could not prove that it is injective, since two "
            "traced predicates decide over the same elements. Build the masks with NumPy."
        )
    names, credit = leaf_names(traced.f, traced.args), [~mask for mask in problem.constant]
    would_help = not (assumed or any(obstacle.lossy for obstacle in problem.plan.obstacles))
    if would_help and sum(v.size for op in problem.graph.ops for v in op.outs) <= _MAX_TRIAL:
        trial = _first_complete(traced, domain, searching)
        would_help = bool(trial and trial.plan.complete)
    raise unsolved(traced.f, problem.plan, names, credit, would_help)


def _first_complete(
    traced: TracedFunction, domain: Domain, settings: Sequence[GraphSetting]
) -> Problem | None:
    """The first complete plan, or else the last. None if traced predicates are tangled."""
    problem = None
    try:
        for setting in settings:
            # What a plan notes in its setting must not reach another plan.
            setting = dataclasses.replace(
                setting, fragile=set(), flats={}, imported={}, predicates=set()
            )
            problem = _expanding(traced, domain, setting)
            if problem.plan.complete:
                return problem
            if setting.predicates:  # Solving case by case may have broken up an affine region.
                whole = _expanding(traced, domain, dataclasses.replace(setting, by_case=False))
                if whole.plan.complete:
                    return whole
    except TangledError:
        return None
    return problem


def _expanding(traced: TracedFunction, domain: Domain, setting: GraphSetting) -> Problem:
    """Plans. Complex arithmetic, a `scan` or a `cond` in the way is rewritten for another try."""
    for _ in range(_MAX_EXPANSIONS):
        problem = _attempt(traced, domain, setting)
        # Only in real arithmetic is a filter checked for gains that rounding drowns.
        suffices = problem.plan.complete and not _may_filter(traced.jaxpr)
        if not (suffices or setting.in_parts) and _holds_complex(traced.jaxpr):
            fresh = dataclasses.replace(setting, fragile=set(), flats={}, imported={})
            other = _expanding(traced, domain, dataclasses.replace(fresh, in_parts=True))
            return problem if problem.plan.complete and not other.plan.complete else other
        more = {id(o.expandable): o.expandable for o in problem.plan.obstacles if o.expandable}
        if problem.plan.complete or more.keys() <= setting.expanded.keys():
            break
        setting = dataclasses.replace(setting, expanded={**setting.expanded, **more})
    return problem


def _may_filter(jaxpr: Jaxpr) -> bool:
    return sum(eqn.primitive.name == "fft" for eqn in equations_in(jaxpr)) > 1


def _holds_complex(jaxpr: Jaxpr) -> bool:
    avals = (v.aval for eqn in equations_in(jaxpr) for v in eqn.outvars)
    return any(isinstance(aval, jax.core.ShapedArray) and is_complex(aval) for aval in avals)


def _attempt(traced: TracedFunction, domain: Domain, setting: GraphSetting) -> Problem:
    inputs = [Var(aval, live=aval.size > 0) for aval in traced.jaxpr.in_avals]
    domain.declare(inputs)
    graph = normalise(traced.jaxpr, inputs, setting)
    unknown, count = [NONE] * len(inputs), len(traced.outputs)
    constant = computable(graph, unknown)[:count]
    credit = [~mask for mask in constant] + [NONE] * (len(graph.outputs) - count)
    wanted = [source(var) for var, mask in zip(graph.outputs, constant, strict=False) if mask]
    found = plan(graph, unknown, credit, wanted)
    doubts = list(setting.flats), list(setting.imported)
    return Problem(traced, domain, found, constant, bool(setting.fragile), *doubts)


def source(output: Var) -> Var:
    """What an output is a copy of."""
    assert output.producer is not None
    return output.producer.ins[0]


def input_types(examples: Any, ys: Sequence[Any]) -> Any:
    """Inside a `shard_map`, the inputs may differ between devices wherever the outputs do."""
    axes = _jax.varying_axes(ys)

    def typed(x: Any) -> Aval:
        if isinstance(x, jax.ShapeDtypeStruct):
            x = jax.eval_shape(lambda x: x, x) if not axes else jnp.zeros(x.shape, x.dtype)
        return jax.typeof(_jax.vary(x, axes))

    return jax.tree.map(typed, examples)
