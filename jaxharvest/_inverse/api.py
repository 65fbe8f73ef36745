"""`inverse`, `ildj`, `inverse_and_ildj` and `call_and_ldj`.

Each call traces `f` on one event, plans its inverse (`problem.py`) and runs that (`execute.py`).
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from .._base import UsageError, checked_function, like, transformation, usual_promotion
from .._interpreter import explicit_mesh, holds_wide, on_mesh, widened
from .arguments import DtypeError, LayoutError, as_pairs, bare, from_pairs, over_events, with_arrays
from .execute import Outcome, backwards, forwards, mode_of, unguarded, with_nan_parameters
from .execution.eager import reusing_loops
from .execution.run import conform
from .graph.graph import is_complex, is_float
from .lowering.custom import custom_inverse, inverting
from .lowering.effects import quietly
from .lowering.platforms import on_each_platform
from .options import InverseKeywords, InverseOptions, parse
from .planner.refusals import name_of
from .problem import Problem, TracedFunction, domain_of, input_types, planned, trace
from .solvers.scalar.order import keeps_order


def inverse_and_ildj(
    f: Callable[..., Any], /, *example_args: Any, **options: Unpack[InverseKeywords]
) -> Callable[..., tuple[Any, Any]]:
    """Turns `f` into a function from its outputs `y` to `(x, log|det dx/dy|)`.

    One input comes back bare, and several as a tuple. Keywords go to `f`, and are known.

    >>> x, ildj = jh.inverse_and_ildj(lambda x, scale: jnp.exp(scale * x))(jnp.e, scale=2.0)
    >>> print(f"{x:.3f} {ildj:.3f}")
    0.500 -1.693

    Args:
        f: An injective function.
        *example_args: Arrays or `jax.ShapeDtypeStruct`s that are laid out as the inputs are.
            Without them, `f` is traced on the `y` that is passed.
        **options: The same for every inversion.

            - `event_ndims=None`: `n`, or one for each array, makes all but the last `n` axes batch
              axes. `f` then sees one event, and each has a log-determinant of its own.
            - `reduce_ildj=True`: or False, for terms shaped like `x` that sum to the total.
            - `domain=None`: `(low, high)` bounds the inputs, inclusively. Each is None, a scalar,
              or laid out like `x`.
            - `assume=()`: `"monotone"` vouches that each elementwise part of `f` is strictly
              monotone, `"contractive"` that in each `x + g(x)`, `g` is a contraction, and
              `"bijective"` that `f` is one-to-one on its `domain`. A tuple may hold several.
              See [Inverses that take a solver](solvers.md).
            - `on_invalid="nan"`: what a `y` with no preimage gives. With `"-inf"`, that is a
              finite `x`, a log-determinant of minus infinity and zero gradients.

    Returns:
        A function of `(*y, **kwargs)`, which raises `NonInvertibleError` when it is traced if `f`
        cannot be inverted. See [Inversion](inversion.md).
    """
    return inverter(f, example_args, options, "inverse_and_ildj", lambda found: found[:2])


def inverse(
    f: Callable[..., Any], /, *example_args: Any, **options: Unpack[InverseKeywords]
) -> Callable[..., Any]:
    """Like `inverse_and_ildj`, but the function returns only `x`.

    >>> jh.inverse(lambda a, b: (a, b + a**2))(3.0, 10.0)[1].item()
    1.0
    """
    return inverter(f, example_args, options, "inverse", lambda found: found[0])


def ildj(
    f: Callable[..., Any], /, *example_args: Any, **options: Unpack[InverseKeywords]
) -> Callable[..., Any]:
    """Like `inverse_and_ildj`, but the function returns only log|det dx/dy|.

    >>> jh.ildj(jnp.log, event_ndims=1)(jnp.array([[1.0, 2.0], [3.0, 4.0]]))
    Array([3., 7.], dtype=float32)
    """
    return inverter(f, example_args, options, "ildj", lambda found: found[1])


@transformation("jh.call_and_ldj(f)(x)")
def call_and_ldj(
    f: Callable[..., Any], /, *, has_aux: bool = False, **options: Unpack[InverseKeywords]
) -> Callable[..., tuple[Any, Any]]:
    """Turns `f` into a function that returns `(f(*x), log|det dy/dx|)`, and computes no inverse.

    >>> y, ldj = jh.call_and_ldj(jnp.tanh)(30.0)
    >>> print(f"{y:.1f} {ldj:.3f}")
    1.0 -58.614

    Args:
        f: An injective function.
        has_aux: Whether `f` returns `(y, aux)`. The log-determinant is then that of `y` alone, and
            the result is `((y, aux), ldj)`.
        **options: Those of `inverse_and_ildj`.
    """
    parsed = parse(options, "call_and_ldj", own=["has_aux"])

    def call(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        aux: list[Any] = []

        def event(args: Any) -> Any:
            traced = trace(f, jax.tree.map(jax.typeof, args), kwargs, has_aux)

            def measure(problem: Problem, xs: Sequence[Any]) -> Outcome:
                mode = mode_of(problem, parsed, True)
                return with_nan_parameters(problem, mode, forwards(problem, mode, xs))

            xs = list(map(as_pairs, jax.tree.leaves(args)))
            outs, ldj, _ = _executed(traced, parsed, measure, xs)
            count, aux[:] = len(traced.outputs), [traced.aux]
            ldj = ldj if parsed.reduce_ildj else _terms(traced, ldj)
            y = jax.tree.unflatten(
                jax.tree.structure(traced.result), map(from_pairs, outs, traced.outputs)
            )
            return y, outs[count:], ldj

        y, arrays, ldj = with_arrays(lambda args: _mapped(event, args, parsed), args)
        return (y, aux[0](arrays)) if has_aux else y, ldj

    return like(f, call)


def inverter(
    f: Any, examples: Sequence[Any], options: Mapping[str, Any], taker: str, pick: Any
) -> Callable[..., Any]:
    """An inverse that returns `pick((x, ildj, ok))`, where `ok` is false if `x` is a stand-in.

    `taker` is the public function that the user called.
    """
    checked_function(f, taker, f"jh.{taker}(f)(y)")
    parsed = parse(options, taker)

    def event(examples: Any, kwargs: Any, args: Any) -> Any:
        ys = jax.tree.leaves(args)
        traced = _traced_for(f, examples, args, kwargs)
        way = _way_for(taker)

        def solve(problem: Problem, ys: Sequence[Any]) -> Outcome:
            ys = list(map(conform, ys, problem.graph.outputs))
            return way(problem, parsed, taker != "inverse", ys)

        xs, ildj, ok = _executed(traced, parsed, solve, _real_outputs(traced, ys))
        xs = list(map(from_pairs, xs, jax.tree.leaves(traced.args)))
        apart = taker != "inverse" and not parsed.reduce_ildj
        return pick((_like_inputs(traced, xs), _terms(traced, ildj) if apart else ildj, ok))

    def call(*args: Any, **kwargs: Any) -> Any:
        def run(given: Any) -> Any:
            return _mapped(functools.partial(event, given[0], kwargs), given[1], parsed)

        return with_arrays(run, (examples, args))

    call.__name__ = call.__qualname__ = f"{taker}_{getattr(f, '__name__', 'f')}"
    call.__doc__ = f"`jh.{taker}` of {name_of(f)}."
    return call


def _way_for(taker: str) -> Callable[..., Outcome]:
    """This is outside the closure, or cloudpickle would have to copy `inverting`."""
    return _invertibly if inverting.value and taker != "ildj" else _solved


class Preimage(NamedTuple):
    """An argument's leaves, and whether the function only moves elements, or mixes some."""

    leaves: list[Any]
    only_moves: bool
    mixes: bool


def preimage(f: Any, x: Any, y: Any, options: Mapping[str, Any]) -> Preimage:
    """The argument of type `x` at which `f` gives `y`.

    A function that only moves elements has no guards here, so infinities and NaN move too.
    """
    parsed, moves, mixes = parse(options, "inverse"), [], []

    def solve(problem: Problem, ys: Sequence[Any]) -> Outcome:
        moves.append(problem.only_moves)
        mixes.append(bool(problem.plan.mixing))
        way = unguarded if problem.only_moves else backwards
        ys = list(map(conform, ys, problem.graph.outputs))
        return way(problem, mode_of(problem, parsed, False), ys)

    def event(ys: Any) -> Any:
        traced = trace(f, (x,), {})
        found = _executed(traced, parsed, solve, _real_outputs(traced, jax.tree.leaves(ys)))
        return list(map(from_pairs, found.values, jax.tree.leaves(traced.args)))

    return Preimage(_mapped(event, (y,), parsed), all(moves), any(mixes))


def in_domain(x: Any, options: Mapping[str, Any]) -> Any:
    """Whether a function's one argument is within the `domain` of these options."""
    domain = domain_of(parse(options, "inverse"), (x,))
    return domain.contains(list(map(as_pairs, jax.tree.leaves(x)))) if domain else np.True_


def solution(f: Any, x: Any, ys: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, Any]:
    """The leaves of the argument of type `x` at which `f` gives `ys`, and whether they are valid.

    They are not made NaN, so that XLA can share work between the inverse and `f` at its result.
    """
    parsed = parse(options, "inverse")

    def solve(problem: Problem, ys: Sequence[Any]) -> Outcome:
        return backwards(problem, mode_of(problem, parsed, False)._replace(marks=False), ys)

    with usual_promotion():
        traced = trace(f, (x,), {})
        xs, _, ok = _executed(traced, parsed, solve, _real_outputs(traced, ys))
        return list(map(from_pairs, xs, jax.tree.leaves(x))), ok


def is_monotone(f: Any, low: Any, high: Any, options: Mapping[str, Any]) -> Any:
    """Whether an invertible function of one number is proved monotone between two values."""

    def prove(problem: Problem, ends: Sequence[Any]) -> Any:
        return quietly(keeps_order, problem.plan, *map(conform, ends, problem.graph.inputs * 2))

    with usual_promotion():
        traced = trace(f, (jax.typeof(low),), {})
        return _executed(traced, parse(options, "inverse"), prove, [low, high])


def _executed(
    traced: TracedFunction,
    options: InverseOptions,
    run: Callable[[Problem, Any], Outcome],
    values: list[Any],
) -> Outcome:
    def execute(problem: Problem) -> Outcome:
        return reusing_loops(problem.plan, functools.partial(run, problem), values)

    with widened(holds_wide(traced.jaxpr)):
        return on_each_platform(traced.jaxpr, lambda: planned(traced, options), execute)


def _mapped(event: Callable[[Any], Any], args: Any, options: InverseOptions) -> Any:
    leaves = jax.tree.leaves(args)
    if not leaves or not all(isinstance(leaf, jax.Array) for leaf in leaves):
        raise UsageError(
            "Pass the arrays as positional arguments. Keywords go to `f`, and are known."
        )
    mesh = on_mesh(explicit_mesh(map(jax.typeof, leaves), (), leaves))
    with mesh, usual_promotion():
        return over_events(event, args, options.event_ndims)


def _like_inputs(traced: TracedFunction, leaves: Sequence[Any]) -> Any:
    return bare(jax.tree.unflatten(jax.tree.structure(traced.args), leaves))


def _terms(traced: TracedFunction, leaves: Sequence[Any]) -> Any:
    """A complex element has the terms of both of its parts."""
    pairs = zip(leaves, jax.tree.leaves(traced.args), strict=True)
    return _like_inputs(traced, [terms.sum(-1) if is_complex(x) else terms for terms, x in pairs])


def _real_outputs(traced: TracedFunction, ys: Sequence[Any]) -> list[Any]:
    pairs = zip(ys, traced.outputs, strict=True)
    return [as_pairs(y.astype(aval.dtype)) if is_complex(aval) else y for y, aval in pairs]


def _traced_for(f: Any, examples: Any, args: Any, kwargs: Any) -> TracedFunction:
    """Traces `f` so that its outputs fit the arrays of `args`."""
    ys, tree = jax.tree.flatten(args)
    traced = trace(f, input_types(examples or args, ys), kwargs)
    given, made = [y.shape for y in ys], [aval.shape for aval in traced.outputs]
    if given != made:
        cure = "Pass example arguments, as in `jh.inverse(f, x)`, if its inputs have other shapes."
        if len(given) > len(made):
            cure = "Pass only its results. What is known goes in as a keyword, or is closed over."
        elif examples:
            cure = "Nothing broadcasts: use `event_ndims` or `jax.vmap` for a batch."
        raise LayoutError(
            f"The arrays to invert have the shapes {given}, but {name_of(f)} returns {made}. {cure}"
        )
    keys, own = _dict_keys(args), _dict_keys(traced.result)
    if keys and own and keys != own:
        raise LayoutError(
            f"The arrays to invert have the keys {keys}, but {name_of(f)} returns {own}."
        )
    pairs = list(zip(ys, traced.outputs, strict=True))
    if not examples and any(_kind(y) < _kind(aval) for y, aval in pairs):
        wider = [y.astype(aval.dtype) if _kind(y) < _kind(aval) else y for y, aval in pairs]
        return _traced_for(f, (), jax.tree.unflatten(tree, wider), kwargs)
    for y, aval in pairs:
        if is_complex(y) and not is_complex(aval):
            raise DtypeError(
                f"An array to invert is complex, but {name_of(f)} returns {aval.dtype}. Pass its "
                "real part."
            )
        if examples and not _fits(y, aval):
            raise DtypeError(
                f"An array to invert has the type {y.dtype}, but on the example arguments "
                f"{name_of(f)} returns {aval.dtype}. Give them the types of the real inputs."
            )
    return traced


def _kind(x: Any) -> int:
    """Integers can be cast to floats, and floats to complex numbers."""
    return 2 if is_complex(x) else int(is_float(x))


def _dict_keys(tree: Any) -> list[Any]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [step.key for path in paths for step in path if isinstance(step, jax.tree_util.DictKey)]


def _fits(y: Any, aval: Any) -> bool:
    """Whether `y` may be cast to a result's type. A Python integer may if its value survives."""
    if y.dtype == aval.dtype or _kind(aval) or _kind(y):
        return _kind(y) <= _kind(aval)
    is_python = y.weak_type and not isinstance(y, jax.core.Tracer)
    survives = is_python and np.array_equal(y, np.asarray(y).astype(aval.dtype))
    return survives or jnp.can_cast(y.dtype, aval.dtype)


def _solved(problem: Problem, options: InverseOptions, log_det: bool, ys: Sequence[Any]) -> Outcome:
    mode = mode_of(problem, options, log_det)
    return with_nan_parameters(problem, mode, backwards(problem, mode, ys))


def _invertibly(
    problem: Problem, options: InverseOptions, log_det: bool, ys: Sequence[Any]
) -> Outcome:
    """`_solved`, inside a function that is being inverted. Its custom inverse is `f` itself."""

    def undone(xs: Sequence[Any], log_det: bool) -> Outcome:
        plain = InverseOptions(reduce_ildj=bool(problem.plan.mixing))
        return quietly(forwards, problem, mode_of(problem, plain, log_det), xs)

    marked = custom_inverse(lambda ys: _solved(problem, options, False, ys).values)
    marked.def_inverse_unary(
        lambda xs: undone(xs, False).values, lambda xs: undone(xs, True).log_det
    )
    xs = marked(ys)
    return Outcome(xs, *quietly(_solved, problem, options, True, ys)[1:] if log_det else [False])
