"""Derivatives of flat functions with respect to some of their arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .. import _jax
from .._base import UnsupportedError
from .._jax import Aval

Flat = Callable[..., Sequence[Any]]


def is_inexact(x: Any) -> bool:
    """Whether a value, or a type, has a derivative."""
    aval = _jax.type_of(x)
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def chosen(mask: Sequence[bool], items: Sequence[Any]) -> list[Any]:
    return [item for item, wanted in zip(items, mask, strict=True) if wanted]


def filled(mask: Sequence[bool], items: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `items` in the places where `mask` is set."""
    remaining = iter(items)
    return [next(remaining) if m else other for m, other in zip(mask, others, strict=True)]


def _restrict(f: Flat, xs: Sequence[Any], mask: Sequence[bool]) -> Flat:
    return lambda *some: list(f(*filled(mask, some, xs)))


def partial_jvp(f: Flat, xs: Sequence[Any], dots: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """`jax.jvp`, holding still the arguments whose tangent is None."""
    mask = [dot is not None and is_inexact(x) for x, dot in zip(xs, dots, strict=True)]
    return jax.jvp(_restrict(f, xs, mask), chosen(mask, xs), chosen(mask, dots))


def partial_vjp(f: Flat, xs: Sequence[Any], moving: Sequence[bool] | None = None) -> Any:
    """`jax.vjp` for the inexact arguments that are `moving`. The others' cotangents are None."""
    mask = [is_inexact(x) and (moving is None or moving[i]) for i, x in enumerate(xs)]
    outs, pullback = jax.vjp(_restrict(f, xs, mask), *chosen(mask, xs))
    return outs, jax.tree_util.Partial(functools.partial(_pull_back, mask), pullback)


def _pull_back(mask: Sequence[bool], pullback: Any, cts: list[Any]) -> list[Any]:
    return filled(mask, pullback(cts), [None] * len(mask))


def partial_transpose(f: Flat, xs: Sequence[Any], linear: Sequence[bool], cts: Any) -> list[Any]:
    """Transposes `f` in its `linear` arguments, for which `xs` holds types."""
    examples = [ad.zeros_like_aval(aval) for aval in chosen(linear, xs)]
    return list(jax.linear_transpose(_restrict(f, xs, linear), *examples)(list(cts)))


def refused_tangents(dots: Sequence[Any], outs: Sequence[Any], reason: str) -> list[Any]:
    """Tangents for `outs` that are an error to compute, but not to leave unused."""
    avals = [jax.typeof(out).to_tangent_aval() for out in outs]
    mask = [is_inexact(aval) for aval in avals]
    moving = [dot for dot in dots if dot is not None and is_inexact(dot)]
    refused = _refused_p.bind(*moving, avals=tuple(chosen(mask, avals)), reason=reason)
    return filled(mask, refused, [ad.zeros_like_aval(aval) for aval in avals])


def _refuse(*_: Any, avals: tuple[Aval, ...], reason: str) -> Any:
    if avals:
        raise UnsupportedError(
            "A value that is reaped inside a function with a custom derivative is differentiated "
            "through that function's body, which JAX cannot do here. Sow the value outside the "
            f"function, or use reverse mode and keep the reaps out of the loss. JAX said: {reason}"
        )
    return []


def _refused_transpose(cts: Sequence[Any], *dots: Any, **params: Any) -> list[None]:
    if any(type(ct) is not ad.Zero for ct in cts):
        _refuse(**params)
    return [None] * len(dots)


def _refused_batch(axis_data: Any, dots: Any, dims: Any, **params: Any) -> Any:
    return _refused_p.bind(*dots, **params), [None] * len(params["avals"])


_refused_p = Primitive("refused_tangents")
_jax.define_by(_refused_p, _refuse)
_refused_p.def_abstract_eval(lambda *_, avals, reason: list(avals))
ad.primitive_transposes[_refused_p] = _refused_transpose
batching.fancy_primitive_batchers[_refused_p] = _refused_batch
