"""For each hook of `hooks.py`, a tiny program that says whether the hook works on this JAX.

A check also passes by being refused. All but the last only trace, which takes milliseconds.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.extend.core import get_opaque_trace_state, set_current_trace

from .. import _jax
from .._interpreter import fusing, handled
from .._jax import Jaxpr, Params
from .filters import Replay
from .primitives import sow_p
from .site import Name, Sown
from .tags import Gate, GateLevel, gate

_TAG = "check"
_LANES = np.ones(2, np.float32)


def _site(x: Any) -> Any:
    sow_p.bind(x, sown=Sown(Name((), "x"), _TAG, "append", jax.tree.structure(0), ""))
    return x


def _traced(f: Callable[..., Any], x: Any = 1.0) -> Jaxpr:
    with gate(Gate().opened(_TAG, GateLevel.READ)):
        return jax.make_jaxpr(f)(x)


def _sows(jaxpr: Jaxpr) -> list[list[str]]:
    """For each sow in a jaxpr, the names of the primitives around it, outermost first."""
    found: list[list[str]] = []
    for eqn in _jax.parts(jaxpr)[0].eqns:
        inner = (path for body in _jax.jaxprs_in(eqn.params) for path in _sows(body))
        found += [[]] if eqn.primitive is sow_p else [[eqn.primitive.name, *path] for path in inner]
    return found


def _is_deferred(f: Callable[..., Any], primitive: str) -> bool:
    return _sows(_traced(jax.vmap(f), _LANES)) == [["deferred_vmap", primitive]]


def _loop(x: Any) -> Any:
    return lax.while_loop(lambda x: lax.gt(x, x), lambda x: lax.sin(_site(x)), x)


def batched_cond() -> bool:
    return _is_deferred(lambda x: lax.cond(lax.gt(x, x), _site, lax.neg, x), "cond")


def batched_while() -> bool:
    return _is_deferred(_loop, "while")


def batched_shard_map() -> bool:
    mesh = jax.sharding.AbstractMesh((1,), ("device",), (jax.sharding.AxisType.Auto,))
    f = jax.shard_map(_site, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    return _is_deferred(f, "shard_map")


def split_while() -> bool:
    def tangent(f: Callable[..., Any], x: Any) -> Any:
        return jax.linearize(f, x)[1](x)

    traces = (_traced(functools.partial(tangent, f)) for f in (_loop, jax.checkpoint(_loop)))
    return all(len(_sows(jaxpr)) == 1 for jaxpr in traces)


def scan_hoisting() -> bool:
    def f(w: Any) -> Any:
        return lax.scan(lambda x, _: (lax.mul(x, _site(w)), None), w, length=2)[0]

    found = (_sows(_traced(jax.grad(g))) for g in (f, jax.checkpoint(f)))
    return all(["scan" in path for path in paths] == [True] for paths in found)


def linear_solve() -> bool:
    def solve(b: Any) -> Any:
        return lax.custom_linear_solve(lambda x: x, b, lambda _, x: _site(x))

    return len(_sows(_traced(lambda b: jax.jvp(solve, (b,), (b,))))) == 1


def custom_rules() -> bool:
    def rule(x: Any) -> tuple[Any, Any]:
        is_open.append(gate.value.is_open)
        return x, x

    is_open: list[bool] = []
    with_jvp, with_vjp = jax.custom_jvp(lax.neg), jax.custom_vjp(lax.neg)
    with_jvp.defjvps(lambda dot, out, x: rule(dot)[0])
    with_vjp.defvjp(rule, lambda _, g: (g,))
    jaxpr = _traced(lambda x: with_vjp(with_jvp(x)))
    jax.make_jaxpr(jax.grad(lambda x: _jax.evaluate(jaxpr, x)[0]))(1.0)
    return len(is_open) >= 2 and all(is_open)


def checked_condition() -> bool:
    f = checkify.checkify(lambda x: lax.while_loop(lambda x: lax.gt(_site(x), x), lax.neg, x))
    return len(_sows(_traced(f))) == 1


def custom_vmap() -> bool:
    f = jax.custom_batching.custom_vmap(_site)
    f.def_vmap(lambda size, batched, x: (x, True))
    return len(_sows(_traced(jax.vmap(f), _LANES))) == 1


def hi_primitives() -> bool:
    with _jax.option_set("remat3", True):
        return len(_sows(_traced(jax.checkpoint(lambda x: _site(x))))) == 1


def trace_state() -> bool:
    return bool(handled(Replay(), get_opaque_trace_state) == get_opaque_trace_state())


def dispatch() -> bool:
    def fuse(_: Params, out_tree: Any) -> Any:
        return zero, out_tree

    zero = _traced(lambda x: np.float32(0))
    with set_current_trace(fusing(Replay(), fuse)):
        out = jax.jit(lambda x: _site(x))(1.0)
    return bool(np.asarray(out) == 0)
