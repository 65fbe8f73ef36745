"""Finds `ndtr`, `logit` and the like among a model's equations, so that each is one step back.

The inverse's planner undoes most of them too, but takes no `Offset`. As there, the equations are
compared with those that the running JAX traces the function to.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.scipy import special

from ... import _jax
from ..._inverse import evaluating
from ..._jax import Jaxpr
from ..._program import PlainCall, called_jaxpr, has_custom_rule, higher_order
from ..laws.discrete import log_weight
from .constants import is_constant, value_of_constant
from .knowledge import Derivation, Knowledge, Var


class _Function(Primitive):
    """Stands for a whole function in an equation."""

    def __init__(self, name: str, f: Callable[[Any], Any]) -> None:
        super().__init__(name)
        self.f = f

    def bind(self, *args: Any, **_: Any) -> Any:
        return self.f(*args)


_DTYPES = np.float32, np.float64
_FUNCTIONS = (
    _Function("ndtr", special.ndtr),
    _Function("ndtri", special.ndtri),
    _Function("log", log_weight),
    _Function("log_ndtr", special.log_ndtr),
    _Function("softplus", jax.nn.softplus),
    _Function("elu", jax.nn.elu),
    _Function("odds", lambda p: p / (1 - p)),
    _Function("logit", special.logit),
    _Function("logit", lambda p: jnp.log(p / (1 - p))),
    _Function("logit", lambda p: jnp.log(p) - jnp.log1p(-p)),
    _Function("logit", lambda p: jnp.log(p) - jnp.log(1 - p)),
)


def last_step(known: Knowledge, var: Var) -> Any:
    """The equation that computes a variable, or one for the whole function that ends there."""
    eqn = known.producers[var]
    for function in _FUNCTIONS if var.aval.dtype in _DTYPES else ():
        model, x, y = _reference(function, var.aval.dtype)
        bound: dict[Var, Var] = {}
        if _matches(model, y, known, var, bound) and bound[x].aval.shape == var.aval.shape:
            return eqn.replace(primitive=function, invars=[bound[x]], params={})
    return eqn


def name_of(eqn: Any) -> str:
    """The name of the function in `_FUNCTIONS` that an equation calls, or else of its primitive."""
    inner = _unwrapped(eqn)
    y = inner.outvars[0]
    is_candidate = has_custom_rule(inner.primitive) and y.aval.dtype in _DTYPES
    for function in _FUNCTIONS if is_candidate else ():
        model, x, own = _reference(function, y.aval.dtype)
        call = model.producers[own]
        if call.invars == [x] and _is_same_operation(call, own, inner, y):
            return function.name
    return eqn.primitive.name


def _unwrapped(eqn: Any) -> Any:
    """The equation inside a `jit` that does nothing else, or else the equation itself."""
    if isinstance(higher_order(eqn.primitive), PlainCall):
        body = _jax.parts(called_jaxpr(eqn))[0]
        if [(own.invars, own.outvars) for own in body.eqns] == [(body.invars, body.outvars)]:
            return _unwrapped(body.eqns[0])
    return eqn


@functools.cache
def _reference(function: _Function, dtype: Any) -> tuple[Knowledge, Var, Var]:
    with evaluating():
        jaxpr = _jax.trace(lambda x: [function.f(x)], [jax.core.ShapedArray((), dtype)])
    model, (x,), y = _loaded(jaxpr)
    return model, x, y


def _loaded(jaxpr: Jaxpr) -> tuple[Knowledge, list[Var], Var]:
    """A function of unknowns as a model, those unknowns, and the result."""
    model, xs = Knowledge(Derivation(id, frozenset(), {})), _jax.parts(jaxpr)[0].invars
    return model, xs, model.load(jaxpr, xs)[0]


def _stripped(known: Knowledge, var: Var) -> Var:
    """Goes back past the casts that only make a weak type strong."""
    while (eqn := known.producers.get(var)) and eqn.primitive.name == "convert_element_type":
        if known.knows(var) or eqn.invars[0].aval.dtype != var.aval.dtype:
            break
        var = eqn.invars[0]
    return var


def _matches(model: Knowledge, own: Var, known: Knowledge, var: Var, bound: dict[Var, Var]) -> bool:
    """Whether `var` is computed as the model's `own` is. `bound` collects the pairs met."""
    if bound:  # The variable that it starts from is observed.
        if model.knows(own) or known.knows(var):
            return _is_same_constant(model, own, known, var)
        own, var = _stripped(model, own), _stripped(known, var)
    if own in bound or own not in model.producers:
        return bound.setdefault(own, var) is var and not known.knows(var)
    if var not in known.producers:
        return False
    ours, theirs, bound[own] = model.producers[own], known.producers[var], var
    return _is_same_operation(ours, own, theirs, var) and all(
        _matches(model, a, known, b, bound) for a, b in zip(ours.invars, theirs.invars, strict=True)
    )


def _is_same_constant(model: Knowledge, own: Var, known: Knowledge, var: Var) -> bool:
    if not (model.knows(own) and known.knows(var) and is_constant(known, var)):
        return False
    pairs = (model, own), (known, var)
    ours, theirs = (np.asarray(value_of_constant(*pair), own.aval.dtype) for pair in pairs)
    is_alike = ours.shape == theirs.shape or not ours.ndim
    return is_alike and np.array_equal(np.broadcast_to(ours, theirs.shape), theirs, equal_nan=True)


def _is_same_operation(ours: Any, own: Var, theirs: Any, var: Var) -> bool:
    if _signature(ours, own) != _signature(theirs, var):
        return False
    if not has_custom_rule(ours.primitive):
        return True
    return _is_same_body(called_jaxpr(theirs), called_jaxpr(ours))


@_jax.weak_cache(trace_context_in_key=False)
def _is_same_body(theirs: Jaxpr, ours: Jaxpr) -> bool:
    (model, xs, own), (known, ys, var) = _loaded(ours), _loaded(theirs)
    return _matches(model, own, known, var, dict(zip(xs, ys, strict=True)))


def _signature(eqn: Any, result: Var) -> tuple[Any, ...]:
    place = eqn.primitive, len(eqn.invars), eqn.outvars.index(result), result.aval.dtype
    return *place, *map(eqn.params.get, ("y", "length", "reverse"))
