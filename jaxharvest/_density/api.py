"""`log_prob` traces a sampler, checks its keys, and solves for its draws from a value."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import (
    HarvestError,
    UsageError,
    call_or_explain,
    check_not_lazy,
    check_options,
    like,
    transformation,
    usual_promotion,
)
from .._interpreter import holds_wide, widened
from .._inverse import name_of, over_events, parse
from .._jax import Jaxpr
from .extraction import Source, check_model, with_draws, without_keys
from .keys import CURE
from .laws.law import precise
from .reuse import check_keys
from .samplers import trace_with_marks
from .solving.driver import solve
from .solving.knowledge import Derivation, Knowledge
from .solving.observations import Observation
from .solving.scoring import observe


@transformation("jh.log_prob(sampler)(value, *args)")
def log_prob(
    sampler: Callable[..., Any],
    /,
    *,
    assume: str | Collection[str] = (),
    event_ndims: Any = None,
    **others: Any,
) -> Callable[..., Any]:
    """Turns `sampler(key, *args, **kwargs)` into the log-density `f(value, *args, **kwargs)`.

    The sampler is plain code that calls `jax.random`.

    >>> def sampler(key, scale):
    ...     return scale * jnp.abs(jax.random.normal(key))
    >>> print(f"{jh.log_prob(sampler)(1.0, 2.0):.3f}", jh.log_prob(sampler)(-1.0, 2.0))
    -1.044 -inf

    Args:
        sampler: A function of a key, and then of any arguments.
        assume: As for `inverse`, about the steps from the draws to the result.
        event_ndims: `n`, or one for each array, makes all but the last `n` axes of the value batch
            axes. The result then has those axes.
        **others: There are none. They get an error that names the closest option.

    Returns:
        A function that gives a scalar, which is minus infinity outside the support, with zero
        gradients. It raises `NonInvertibleError` when it is traced if the sampler has no density,
        or the value does not determine its draws. See [Densities](densities.md).
    """
    check_options(others, ("assume", "event_ndims"), "log_prob")
    assumed = parse({"assume": assume}, "log_prob").assume

    def density(value: Any, /, *args: Any, **kwargs: Any) -> Any:
        jaxpr, result = _traced(sampler, args, kwargs)
        leaves = _leaves_of(value, result, sampler)
        with usual_promotion(), widened(holds_wide(jaxpr)):
            of_event = _density_of(jaxpr, assumed)
            value = jax.tree.unflatten(jax.tree.structure(result), leaves)
            return over_events(
                lambda v: of_event(_fitted(v[0], result, sampler)), [value], event_ndims
            )

    return like(sampler, density)


def _traced(sampler: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Jaxpr, Any]:
    """The sampler's jaxpr, and the types of its result. It gets a typed key if it can take one."""
    results = []

    def flat(key: Any) -> list[Any]:
        advice = (
            f"Cannot call {name_of(sampler)} with a key and the {len(args)} positional arguments "
            "that follow the value."
        )
        result = call_or_explain(sampler, (key, *args), kwargs, advice)
        check_not_lazy(result, (args, kwargs), "trace")
        result = jax.tree.map(_as_output, result)
        results.append(jax.tree.map(jax.typeof, result))
        return jax.tree.leaves(result)

    typed = jax.core.ShapedArray((), jax.random.key_dtype())
    _jax.install(_jax.CONVERSIONS)
    try:
        return trace_with_marks(flat, typed), results[-1]
    except HarvestError:
        raise
    except (TypeError, ValueError, IndexError):
        words = jax.eval_shape(jax.random.key_data, typed)
        legacy = jax.core.ShapedArray(words.shape, words.dtype)
        with contextlib.suppress(TypeError, ValueError, IndexError):
            return trace_with_marks(flat, legacy), results[-1]
        raise


def _as_output(x: Any) -> Any:
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise UsageError(f"A sampler must return arrays, not {x!r:.60}.") from error


def _leaves_of(value: Any, result: Any, sampler: Any) -> list[Any]:
    """The value's arrays. A list of numbers may stand for one, and a list for a tuple."""

    def matched(given: Any, wanted: Any) -> list[Any]:
        if isinstance(wanted, jax.core.ShapedArray):
            return [_as_array(given)]
        tree: Any
        children, tree = jax.tree.flatten(wanted, lambda x: x is not wanted)
        is_mapping = type(wanted) is dict and isinstance(given, Mapping)
        if is_mapping or (type(wanted) in (tuple, list) and isinstance(given, tuple | list)):
            given = type(wanted)(given)
        pairs = zip(tree.flatten_up_to(given), children, strict=True)
        return [leaf for pair in pairs for leaf in matched(*pair)]

    try:
        return matched(value, result)
    except (TypeError, ValueError) as error:
        shapes = jax.tree.map(lambda aval: aval.str_short().lstrip("~"), result)
        raise UsageError(
            f"The value must be laid out as the result of {name_of(sampler)} is, {shapes}, but is "
            f"{value!r:.200}. It comes first, in the place of the key."
        ) from error


def _as_array(x: Any) -> Any:
    """A leaf of the value, as a NumPy array if possible: JAX would wrap a large integer."""
    is_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    array = jnp.asarray(x) if is_jax else np.asarray(x)
    if not (array.dtype == np.bool_ or jnp.issubdtype(array.dtype, jnp.number)):
        raise TypeError(array.dtype)
    return array


def _fitted(value: Any, result: Any, sampler: Any) -> list[Observation]:
    observations, avals = [], jax.tree.leaves_with_path(result)
    for (path, aval), x in zip(avals, jax.tree.leaves(value), strict=True):
        name = f"The value{jax.tree_util.keystr(path)}"
        if x.shape != aval.shape:
            raise UsageError(
                f"{name} has the shape {x.shape}, but {name_of(sampler)} returns {aval.shape}. "
                "Nothing broadcasts: use `event_ndims` or `jax.vmap` for a batch."
            )
        if jnp.iscomplexobj(x) and not jnp.issubdtype(aval.dtype, jnp.complexfloating):
            raise UsageError(f"{name} is complex, but {name_of(sampler)} returns {aval.dtype}.")
        observations.append(_observation(x, aval.dtype))
    return observations


def _observation(x: Any, dtype: Any) -> Observation:
    """The observation of one output. A value that a discrete type cannot hold is invalid."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return Observation(jnp.asarray(x, precise(np.zeros((), dtype)).dtype))
    if x.dtype == dtype:
        return Observation(jnp.asarray(x))
    with np.errstate(invalid="ignore"):
        whole = x.astype(dtype)
    return Observation(jnp.asarray(whole), jnp.asarray(whole.astype(x.dtype) == x))


def _density_of(jaxpr: Jaxpr, assume: frozenset[str]) -> Callable[[list[Observation]], Any]:
    jaxpr, consts = _jax.closure_convert(jaxpr)
    traced = (isinstance(x, jax.core.Tracer) for x in consts)
    sources = [*(Source.TRACER if is_traced else Source.NONE for is_traced in traced), Source.KEY]
    keyed = with_draws(jaxpr, sources)
    model = without_keys(keyed)
    check_model(model, sources)
    keys = check_keys(keyed, sources, consts)

    def density(observations: list[Observation]) -> Any:
        known = Knowledge(Derivation(solve, assume, keys.rivals))
        inputs = list(map(known.new, model.in_avals, [*consts, None]))
        for var, seen in zip(known.load(model, inputs), observations, strict=True):
            observe(known, var, seen)
        result = solve(known)
        if keys.holds is None:
            return result
        _jax.check_under_checkify(
            keys.holds, f"With these arguments, one key is used twice. {CURE}"
        )
        return result * jnp.where(keys.holds, 1, jnp.nan)

    return density
