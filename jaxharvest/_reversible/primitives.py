"""The primitive that marks a scan as reversible, and the one that stands for its tangents.

The mark is a call around an ordinary `scan`. So harvests, cuts and `vmap` edit the loop as they do
any other, and a derivative inverts the step that they leave. A `custom_vjp` would know nothing of
their plants, and under `vmap` would make a gradient of the weights for each lane.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .. import _jax
from .._interpreter import chosen, filled, is_inexact, partial_jvp
from .._inverse import reusing_loops
from .._jax import Jaxpr, Params
from .._program import Environment, bind, source_of
from .loop import Reversal, ReversibleLoop


def scans_in(jaxpr: Jaxpr) -> list[Any]:
    eqns = _jax.parts(jaxpr)[0].eqns
    return [eqn for eqn in eqns if eqn.primitive is jax.lax.scan_p and eqn.params["length"]]


def with_scans(jaxpr: Jaxpr, scan: Callable[..., Sequence[Any]], *args: Any) -> list[Any]:
    """Evaluates a jaxpr, with `scan(params, *operands)` in the place of its own scans."""
    env, scans, jaxpr = Environment.of(jaxpr, args), scans_in(jaxpr), _jax.parts(jaxpr)[0]
    for eqn in jaxpr.eqns:
        if any(eqn is one for one in scans):
            with source_of(eqn), eqn.ctx.manager:
                env.write(eqn.outvars, scan(eqn.params, *env.read(eqn.invars)))
        else:
            env.run([eqn])
    return env.read(jaxpr.outvars)


def _run(*args: Any, jaxpr: Jaxpr, **_: Any) -> list[Any]:
    return reusing_loops(None, lambda args: _jax.evaluate(jaxpr, *args), list(args))


def _call_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    _jax.define_by(primitive, _run)
    _jax.define_checkify(primitive, _jax.call_rule)
    primitive.def_effectful_abstract_eval(
        lambda *_, jaxpr, **__: (jaxpr.out_avals, _jax.effects_of(jaxpr))
    )
    return primitive


def _jvp(f: Callable[..., Sequence[Any]], xs: Sequence[Any], dots: Sequence[Any]) -> Any:
    outs, dots = partial_jvp(f, xs, [None if type(dot) is ad.Zero else dot for dot in dots])
    return outs, [
        dot if is_inexact(out) else ad.Zero(jax.typeof(out).to_tangent_aval())
        for out, dot in zip(outs, dots, strict=True)
    ]


def _reversible_jvp(xs: Any, dots: Any, *, jaxpr: Jaxpr, reversal: Reversal) -> Any:
    def scan(params: Params, *operands: Any) -> Sequence[Any]:
        f = jax.custom_jvp(lambda *operands: bind(jax.lax.scan_p, params, operands))
        f.defjvp(functools.partial(_scan_jvp, params, reversal), symbolic_zeros=True)
        return f(*operands)

    return _jvp(functools.partial(with_scans, jaxpr, scan), xs, dots)


def _scan_jvp(params: Params, reversal: Reversal, operands: Any, dots: Any) -> Any:
    loop = ReversibleLoop.of(params, reversal).as_edited()
    outs, saved = reusing_loops(None, loop.forwards, list(operands), are_primal=True)
    moving = [type(dot) is not SymbolicZero and is_inexact(dot) for dot in dots]
    residuals, tree = jax.tree.flatten((list(operands), saved))
    floats = list(map(is_inexact, outs))

    def tangents(*args: Any) -> list[Any]:
        own = filled(moving, args[len(residuals) :], [None] * len(moving))
        return chosen(floats, partial_jvp(loop.silently, args[: len(moving)], own)[1])

    def transposed(args: Sequence[Any], cts: Sequence[Any]) -> list[Any]:
        cts = filled(floats, cts, [None] * len(floats))
        operands, saved = jax.tree.unflatten(tree, args)
        return chosen(moving, loop.backwards(operands, saved, cts, moving))

    args = [*residuals, *chosen(moving, dots)]
    jaxpr, consts = _jax.closure_convert(_jax.trace(tangents, list(map(jax.typeof, args))))
    places = range(len(consts), len(consts) + len(residuals))
    found = tangents_p.bind(*consts, *args, jaxpr=jaxpr, transposed=transposed, residuals=places)
    return outs, filled(
        floats, found, [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in outs]
    )


def _transpose(cts: Any, *args: Any, jaxpr: Jaxpr, transposed: Any, residuals: range) -> list[Any]:
    cts = [None if type(ct) is ad.Zero else ct for ct in cts]
    given = list(args[residuals.start : residuals.stop])
    found = [*[None] * residuals.stop, *reusing_loops(None, lambda x: transposed(x, cts), given)]
    return [ct if ad.is_undefined_primal(x) else None for x, ct in zip(args, found, strict=True)]


def _batch_reversible(axis_data: Any, args: Any, dims: Any, *, jaxpr: Jaxpr, **params: Any) -> Any:
    jaxpr, dims = _jax.batch_for(axis_data, jaxpr, dims)
    return reversible_p.bind(*args, jaxpr=jaxpr, **params), dims


def _batch_tangents(axis_data: Any, args: Any, dims: Any, *, jaxpr: Jaxpr, **_: Any) -> Any:
    jaxpr, dims = _jax.batch_for(axis_data, jaxpr, dims)
    return _jax.evaluate(jaxpr, *args), dims


reversible_p = _call_primitive("reversible")
ad.primitive_jvps[reversible_p] = _reversible_jvp
batching.fancy_primitive_batchers[reversible_p] = _batch_reversible

# Forward mode runs its jaxpr, which starts from `init`. Reverse mode calls `transposed` instead.
tangents_p = _call_primitive("reversible_tangents")
ad.primitive_jvps[tangents_p] = lambda xs, dots, jaxpr, **_: _jvp(
    functools.partial(_jax.evaluate, jaxpr), xs, dots
)
ad.primitive_transposes[tangents_p] = _transpose
batching.fancy_primitive_batchers[tangents_p] = _batch_tangents
