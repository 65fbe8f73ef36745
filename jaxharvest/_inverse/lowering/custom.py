"""`custom_inverse`: a function that carries its own inverse.

The function runs as it always does. While it is traced for an inversion, a `custom_inverse`
equation also takes its arguments and its results, and returns the results. That marker holds no
jaxpr, so transformations and harvests see the function's equations as they would without it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from ... import _jax
from ..._base import NonInvertibleError, UsageError, caller, checked_callable, checked_function
from ..._interpreter import chosen, filled
from ..graph.closure import Closure
from .effects import belatedly

# Whether a function is being traced to be inverted. It is part of JAX's cache keys.
inverting: Any = jax.make_user_context(False)

Flat = Sequence[Any]


class CustomRule(NamedTuple):
    """A custom inverse, as functions of the marker's flat operands.

    Attributes:
        closure: How many operands, the first ones, must be known.
        forward: From the operands to the results.
        backward: From the operands, None where unknown, and the results, to the operands again
            and a list of arrays that sum to log|det dx/dy|. Either is None if it is to be derived.
    """

    name: str
    closure: int
    forward: Callable[..., Flat]
    backward: Callable[[Flat, Flat], tuple[Flat | None, Flat | None]]

    def __repr__(self) -> str:
        return self.name


# (*operands, *results) -> results
marker_p = Primitive("custom_inverse")


def _results(*args: Any, recipe: CustomRule, count: int) -> list[Any]:
    return list(args[count:])


def _jvp(xs: Flat, dots: Flat, recipe: CustomRule, count: int) -> tuple[Flat, Flat]:
    return marker_p.bind(*xs, recipe=recipe, count=count), dots[count:]


def _transpose(cts: Flat, *xs: Any, recipe: CustomRule, count: int) -> list[Any]:
    pairs = zip(xs[count:], cts, strict=True)
    return [None] * count + [ct if ad.is_undefined_primal(x) else None for x, ct in pairs]


def _batch(args: Flat, dims: Flat, recipe: CustomRule, count: int) -> tuple[Flat, Flat]:
    size = next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
    axes = [None if dim is None else 0 for dim in dims[:count]]
    shared = [dim is None and i < count for i, dim in enumerate(dims)]
    args = [
        x if s else batching.bdim_at_front(x, d, size)
        for x, d, s in zip(args, dims, shared, strict=True)
    ]

    def backward(operands: Flat, results: Flat) -> Any:
        own = [None if x is None else axis for x, axis in zip(operands, axes, strict=True)]
        return jax.vmap(solved, (own, 0))(list(operands), results)

    def solved(operands: Flat, results: Flat) -> Any:
        xs, terms = recipe.backward(operands, results)
        new = xs and [x if old is None else None for x, old in zip(xs, operands, strict=True)]
        return new, terms

    forward = jax.vmap(recipe.forward, tuple(axes), axis_size=size)
    batched = recipe._replace(forward=forward, backward=backward)
    outs = marker_p.bind(*args, recipe=batched, count=count)
    return outs, [0] * len(outs)


_jax.define_by(marker_p, _results)
marker_p.def_abstract_eval(_results)
ad.primitive_jvps[marker_p] = _jvp
ad.primitive_transposes[marker_p] = _transpose
batching.primitive_batchers[marker_p] = _batch


def call_pruned(f: Any, args: Sequence[Any], swap: Callable[[Any], Any] = lambda x: x) -> Any:
    """`f(*args)` without its dead code, and with `swap` applied to what it closes over."""
    jaxpr, consts, tree = Closure.of(f, *args)
    jaxpr = _jax.prune(jaxpr, [True] * tree.num_leaves)
    return tree.unflatten(_jax.evaluate(jaxpr, *map(swap, consts), *jax.tree.leaves(args)))


class custom_inverse:  # noqa: N801
    """Wraps a function so that you can give it an inverse, which is then trusted, unchecked.

    Use it where an inversion refuses a part of your function, or where you know a better formula.
    Give the inverse with `def_inverse_unary` or `def_inverse_and_ildj`. Outside an inversion, the
    wrapper only calls the function.

    >>> @jh.custom_inverse
    ... def cubic(x):
    ...     return x**3 + 3 * x
    >>> _ = cubic.def_inverse_unary(lambda y: 2 * jnp.sinh(jnp.arcsinh(y / 2) / 3))
    >>> x, ildj = jh.inverse_and_ildj(lambda x: cubic(x) + 1)(15.0)
    >>> print(f"{x:.3f} {ildj:.3f}")
    2.000 -2.708

    Args:
        f: The function. Its keywords are known values, which its inverse also gets.
    """

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = checked_function(f, "custom_inverse", "jh.custom_inverse(f)")
        self._name = f"the inverse given to `{getattr(f, '__name__', 'f')}` at {caller()}"
        self._unary: tuple[Any, Any] | None = None
        self._rule: Callable[..., Any] | None = None
        functools.update_wrapper(self, f, updated=())

    def def_inverse_unary(self, f_inv: Any = None, f_ildj: Any = None) -> Any:
        """Gives the inverse of a function of one argument, which may be a pytree.

        Both functions also get the keywords of the call.

        Args:
            f_inv: `f_inv(y)` is x. Without it, the function is inverted as any other is.
            f_ildj: `f_ildj(y)` is log|det dx/dy|, as a term for each element or as one total.
                Without it, that is derived from the function.

        Returns:
            `f_inv`, so that this method can be a decorator.
        """
        if f_inv is None and f_ildj is None:
            raise UsageError("`def_inverse_unary` needs `f_inv`, `f_ildj` or both.")
        f_inv, f_ildj = (f and checked_callable(f, "def_inverse_unary") for f in (f_inv, f_ildj))
        self._unary, self._rule = (f_inv, f_ildj), None
        return f_inv

    def def_inverse_and_ildj(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Gives the inverse of a function of any arguments.

        Args:
            rule: `rule(invals, outvals, out_ildjs) -> (invals, in_ildjs)`. `invals` is the tuple of
                arguments, with None for each unknown array, and `out_ildjs` holds zeros. It fills
                in what it can solve for, and the terms of those inputs sum to log|det dx/dy|. It
                also gets the keywords of the call, and may raise `NonInvertibleError` to decline.

        Returns:
            `rule`, so that this method can be a decorator.
        """
        self._unary, self._rule = None, checked_callable(rule, "def_inverse_and_ildj")
        return rule

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not inverting.value or not (self._unary or self._rule):
            return self._f(*args, **kwargs)
        if self._unary and len(args) != 1:
            raise UsageError(
                f"The call has {len(args)} arguments, but {self._name} is for one. Pass the others "
                "as keywords, or use `def_inverse_and_ildj`."
            )
        return _marked(self._f, self._unary, self._rule, self._name, args, kwargs)


def _marked(f: Any, unary: Any, rule: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Calls `f`, and binds the marker that tells the planner about its inverse."""
    # Keywords come first, since they are known.
    leaves, tree = jax.tree.flatten((kwargs, args))
    dynamic = [isinstance(leaf, jax.Array) for leaf in leaves]
    arrays, static = chosen(dynamic, leaves), filled(dynamic, [None] * len(leaves), leaves)
    keywords = sum(dynamic[: len(jax.tree.leaves(kwargs))])

    def rebuilt(arrays: Flat) -> Any:
        return jax.tree.unflatten(tree, filled(dynamic, arrays, static))

    def call(*arrays: Any) -> Any:
        kwargs, args = rebuilt(arrays)
        return f(*args, **kwargs)

    def flat_args(value: Any, what: str) -> list[Any]:
        layout: Any = jax.tree.structure(args)
        try:
            flat = layout.flatten_up_to(tuple(value))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The {what} from {name} are not laid out as its arguments are: {error}"
            ) from None
        flat = chosen(dynamic[len(leaves) - len(flat) :], flat)
        if not jax.tree_util.all_leaves([x for x in flat if x is not None]):
            raise UsageError(f"The {what} from {name} are not laid out as its arguments are.")
        return flat

    body = Closure.of(call, *arrays)
    operands = [*body.consts, *arrays]
    # The rule would know nothing of a plant in the body.
    run = body._replace(consts=[]).evaluate  # The marker's parameters must hold no tracer.
    results = (functools.partial(belatedly, run) if body.jaxpr.effects else run)(*operands)
    if unary:
        consts, backward = _unary_rule(unary, kwargs, results, body.out_tree, flat_args)
    else:
        consts = []
        general = _general_rule(rule, rebuilt, body.out_tree, flat_args, keywords, len(body.consts))
        backward = _rebound(general, operands, name)
    skipped = len(consts)
    closure = skipped + len(body.consts) + keywords
    recipe = CustomRule(name, closure, lambda *xs: run(*xs[skipped:]), backward)
    operands = [*consts, *operands]
    outs = marker_p.bind(*operands, *results, recipe=recipe, count=len(operands))
    return jax.tree.unflatten(body.out_tree, outs)


def _unary_rule(unary: Any, kwargs: Any, results: Flat, tree: Any, flat_args: Any) -> Any:
    """Traces the rule now, while the tracers that it closes over are alive."""
    f_inv, f_ildj = unary

    def both(*ys: Any) -> Any:
        y = jax.tree.unflatten(tree, ys)
        xs = f_inv and flat_args([f_inv(y, **kwargs)], "values")
        return xs, f_ildj and jax.tree.leaves(f_ildj(y, **kwargs))

    try:
        with inverting(False):
            traced = Closure.of(both, *results)
    except NonInvertibleError as error:
        return [], functools.partial(_decline, str(error))
    consts, count, traced = traced.consts, len(traced.consts), traced._replace(consts=[])

    def backward(operands: Flat, ys: Flat) -> Any:
        xs, terms = jax.tree.unflatten(traced.out_tree, traced.evaluate(*operands[:count], *ys))
        return xs and [None] * (len(operands) - len(xs)) + xs, terms

    return consts, backward


def _decline(reason: str, operands: Flat, ys: Flat) -> Any:
    raise NonInvertibleError(reason)


def _general_rule(
    rule: Any, rebuilt: Any, tree: Any, flat_args: Any, keywords: int, consts: int
) -> Any:
    def backward(operands: Flat, ys: Flat) -> Any:
        kwargs, args = rebuilt(operands[consts:])
        zeros = [jnp.zeros(y.shape, jnp.result_type(y.dtype, float)) for y in ys]
        values, terms = rule(args, tree.unflatten(ys), tree.unflatten(zeros), **kwargs)
        xs, terms = flat_args(values, "values"), flat_args(terms, "log-determinants")
        each = zip(operands[consts + keywords :], xs, terms, strict=True)
        terms = [0.0 if t is None else t for old, x, t in each if old is None and x is not None]
        return [None] * (consts + keywords) + xs, terms

    return backward


def _rebound(backward: Any, originals: Flat, name: str) -> Any:
    """A rule runs after the function's trace has ended, so the tracers that it closes over are
    dead. This swaps them for the marker's operands that stand for the same values.
    """
    places = {id(x): i for i, x in enumerate(originals) if isinstance(x, jax.core.Tracer)}

    def rebound(operands: Flat, ys: Flat) -> Any:
        def current(x: Any) -> Any:
            place = places.get(id(x)) if isinstance(x, jax.core.Tracer) else None
            if place is not None and operands[place] is not None:
                return operands[place]
            if not _jax.is_alive(x):
                raise UsageError(
                    f"The rule that is {name} closes over a traced value that the function itself "
                    "does not use. Pass that value as a keyword."
                )
            return x

        return call_pruned(backward, (operands, ys), current)

    return rebound
