"""The inverse that a density needs. It may leave out inputs on which no output depends."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._base import NonInvertibleError
from .._jax import Aval
from .arguments import as_pairs, from_pairs
from .execute import backwards, mode_of
from .execution.eager import reusing_loops
from .execution.run import conform
from .facts.domain import Domain
from .graph.graph import GraphSetting, Var, is_complex
from .graph.masks import Mask
from .lowering.normalise import normalise
from .lowering.platforms import on_each_platform
from .options import InverseOptions
from .planner.plan import surely_computable
from .problem import Problem, planned, trace


class PartialInverse(NamedTuple):
    """The inputs at which a function gives some outputs.

    Attributes:
        ildj: The log-determinant. It is NaN if there may be several preimages, or a search failed.
        exists: Whether there is a preimage. If not, `xs` are finite stand-ins.
        solved: For each input, the elements that the outputs determine. No other affects them.
        varying: For each output, the elements that depend on the inputs.
    """

    xs: list[Any]
    ildj: Any
    exists: Any
    solved: list[np.ndarray]
    varying: list[np.ndarray]


def partial_inverse(
    f: Callable[..., Sequence[Any]],
    avals: Sequence[Aval],
    bounds: Sequence[tuple[Any, Any]],
    ys: Sequence[Any],
    assume: frozenset[str],
    parameters: Mapping[str, Any],
) -> PartialInverse:
    """Inverts `f(*xs, **parameters)`, for inputs within `bounds`. The caller must check those."""
    lows, highs = zip(*bounds, strict=True)
    options = InverseOptions(domain=(lows, highs), assume=assume, on_invalid="-inf")
    traced, problems = trace(f, tuple(avals), parameters), []

    def solve(problem: Problem, ys: Sequence[Any]) -> Any:
        mode = mode_of(problem, options, True)._replace(marks=False, doubts=True)
        if "bijective" not in assume:
            unbounded = [None] * len(avals)
            problem = problem._replace(domain=Domain(traced.jaxpr.in_avals, unbounded, unbounded))
        return backwards(problem, mode, list(map(conform, ys, problem.graph.outputs)))

    def execute(problem: Problem) -> Any:
        for op in (op for op in problem.flats if op.setting.flats[op]):
            raise NonInvertibleError(f"{op} ends a function with a flat piece.")
        problems.append(problem)
        return reusing_loops(problem.plan, functools.partial(solve, problem), [*map(as_pairs, ys)])

    plan = functools.partial(planned, traced, options, _ignores_the_rest)
    xs, ildj, exists = on_each_platform(traced.jaxpr, plan, execute)
    solved = list(map(_bits, problems[0].plan.solved, avals))
    varying = list(map(_bits, (~mask for mask in problems[0].constant), traced.outputs))
    return PartialInverse([*map(from_pairs, xs, avals)], ildj, jnp.asarray(exists), solved, varying)


def determined_by(
    f: Callable[..., Sequence[Any]], avals: Sequence[Aval], given: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The elements of the results of `f` that depend only on the `given` ones of its arguments."""
    traced = trace(f, tuple(avals), {})
    inputs = [Var(aval, live=aval.size > 0) for aval in traced.jaxpr.in_avals]
    pairs = zip(given, avals, strict=True)
    known = [Mask.where(bits[..., None] if is_complex(aval) else bits) for bits, aval in pairs]
    masks = surely_computable(normalise(traced.jaxpr, inputs, GraphSetting()), known)
    return [~_bits(~mask, aval) for mask, aval in zip(masks, traced.outputs, strict=True)]


def _ignores_the_rest(problem: Problem) -> bool:
    """Whether the inputs that a plan solves for give all of the outputs."""
    solved, inputs = problem.plan.solved, problem.traced.args
    if problem.plan.surplus or any(mask.key for mask in (*solved, *problem.constant)):
        return False
    if any(map(is_complex, inputs)):  # One part of a number would be no element.
        return False
    return not any(~mask for mask in surely_computable(problem.graph, solved))


def _bits(mask: Mask, aval: Aval) -> np.ndarray:
    if is_complex(aval):
        return np.asarray(mask.bits((*aval.shape, 2)).any(-1))
    return mask.bits(aval.shape)
