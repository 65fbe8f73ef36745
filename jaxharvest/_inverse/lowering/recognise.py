"""Finds softplus, logit and the like, which JAX traces to many operations that no rule inverts.

It compares the graph with the function as the running JAX traces it. The name of a `jit` would
prove nothing, since a user's function may have the same one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.scipy import special

from ..facts.constants import fixed
from ..graph.evaluation import original
from ..graph.graph import Op, Var

_FLOATS, _INTEGERS = (jnp.floating,), (jnp.integer,)
# The name of each function, one spelling of it, the number of its arguments, and their types.
_FUNCTIONS: list[tuple[str, Callable[..., Any], int, tuple[Any, ...]]] = [
    ("logaddexp", jnp.logaddexp, 2, _FLOATS),
    ("logaddexp2", jnp.logaddexp2, 2, _FLOATS),
    ("logit", special.logit, 1, _FLOATS),
    ("logit", lambda p: jnp.log(p) - jnp.log1p(-p), 1, _FLOATS),
    ("logit", lambda p: jnp.log(p) - jnp.log(1 - p), 1, _FLOATS),
    ("ndtr", special.ndtr, 1, _FLOATS),
    ("ndtri", special.ndtri, 1, _FLOATS),
    ("remainder", jnp.remainder, 2, _FLOATS + _INTEGERS),
    ("remainder", lambda x, p: x - p * jnp.floor(x / p), 2, _FLOATS),
    ("remainder", lambda x, p: x - jnp.floor(x / p) * p, 2, _FLOATS),
    ("wrapped_angle", lambda x: jnp.arctan2(jnp.sin(x), jnp.cos(x)), 1, _FLOATS),
    ("rotation", lambda x, a, b: (x << a) | lax.shift_right_logical(x, b), 3, _INTEGERS),
    ("rotation", lambda x, a, b: lax.shift_right_logical(x, b) | (x << a), 3, _INTEGERS),
]
_SINGLE_PRECISION = ("ndtr", "ndtri")


class Reference(NamedTuple):
    """The graph of one of those functions."""

    inputs: list[Var]
    output: Var


def recognise(var: Var, references: Any) -> tuple[str, Callable[..., Any], list[Var]] | None:
    """The name, function and operands of what computes `var`, if it is one of these."""
    if not var.live or var.dtype is None or (last := original(var).producer) is None:
        return None
    for name, f, reference in _ending_in(last.name, var.dtype, references):
        bound: dict[Var, Var] = {}
        if _matches(reference.output, var, bound):
            operands = [bound[v] for v in reference.inputs]
            if all(v.shape == var.shape or not v.live for v in operands):
                return name, f, operands
    return None


@functools.cache
def _ending_in(last: str, dtype: Any, references: Any) -> list[tuple[str, Any, Reference]]:
    """The functions of this dtype whose last operation has this name. Few have any."""
    found = [
        (name, f, references(f, arity, dtype))
        for name, f, arity, kinds in _FUNCTIONS
        if any(jnp.issubdtype(dtype, kind) for kind in kinds)
        and (name not in _SINGLE_PRECISION or dtype.itemsize >= 4)
    ]
    return [x for x in found if (op := original(x[2].output).producer) and op.name == last]


def _matches(model: Var, var: Var, bound: dict[Var, Var]) -> bool:
    """Whether `var` is computed as `model` is. `bound` collects the pairs of variables met."""
    model = original(model)
    if not model.live:
        return _same_constant(model, var)
    if model.producer is None:  # An argument.
        first = bound.setdefault(model, var)
        return original(first, past_calls=False) is original(var, past_calls=False)
    var = original(var)
    if model in bound:
        return bound[model] is var
    ours, theirs = model.producer, var.producer
    if theirs is None or model.dtype != var.dtype or _signature(ours) != _signature(theirs):
        return False
    bound[model] = var
    same_result = ours.outs.index(model) == theirs.outs.index(var)
    return same_result and all(map(_matches, ours.ins, theirs.ins, [bound] * len(ours.ins)))


def _same_constant(model: Var, var: Var) -> bool:
    ours, theirs = fixed(model), fixed(var)
    if ours is None or theirs is None:
        return False
    # A weakly typed literal is held in double precision.
    ours, theirs = ours.astype(model.dtype).ravel(), theirs.astype(var.dtype).ravel()
    return np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f")


def _signature(op: Op) -> tuple[Any, ...]:
    bodies = [
        [eqn.primitive for eqn in jaxpr.eqns if eqn.primitive.name != "pvary"]
        for jaxpr in jaxprs_in_params(op.params)
    ]
    return op.name, len(op.ins), bodies, [*map(op.params.get, ("y", "length", "reverse"))]
