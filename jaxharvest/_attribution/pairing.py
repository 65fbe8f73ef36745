"""For a linear map J, computes <cotangent r, J tangent s> for every pair of slices s and r.

One pass for each slice would repeat most of its work. Instead, tangents go forwards and cotangents
backwards, a batch of slices at a time, and each equation runs in the direction in which fewer
slices reach it. An addition computes nothing: it only joins or hands on its batches. Inner products
are taken where the two directions meet.

In a transformer, each head's tangent thus goes as far as the residual stream, as does each query's
cotangent, and all edges are one matrix product there. A model without such a stream needs no other
code. Its equations just run for more slices.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from .. import _jax
from .._interpreter import Staged
from .._program import Environment, While, all_equations, bind, higher_order
from .batches import Labelled, Pairs, Stacked, Sum, added, apart, products
from .labels import BACKWARDS, FORWARDS, present
from .unrolling import flattened

# What a `custom_vjp` leaves in a linear program. It can only be transposed.
_REVERSE_ONLY = ("custom_lin", "call_hi_primitive_linearized")


def pair_products(
    linear: Staged, tangents: list[Labelled], cotangents: list[Labelled], shape: tuple[int, int]
) -> jax.Array:
    """The matrix of products. Each input has a tangent, and each result a cotangent."""
    known = len(linear.consts)
    closed = flattened(_jax.close(linear.program.jaxpr), known)
    env = Environment.of(closed, [*linear.consts, *[None] * len(tangents)])
    jaxpr = _jax.parts(closed)[0]
    sources = dict(zip(jaxpr.invars[known:], tangents, strict=True))
    eqns = _past_sources(jaxpr.eqns, env, sources)
    sinks = _before_sinks(eqns, env, list(zip(jaxpr.outvars, cotangents, strict=True)))
    forwards = _directions(eqns, env, sources, sinks)

    dots: dict[Var, Sum] = {var: apart(source) for var, source in sources.items()}
    for eqn in itertools.compress(eqns, forwards):
        operands = [dots[var] for var in _unknown(eqn, env)]
        dots.update(zip(eqn.outvars, _through(eqn, env, operands, False), strict=True))
    bars: dict[Var, Sum] = collections.defaultdict(collections.Counter)
    for var, sink in sinks:
        bars[var] += apart(sink)
    for eqn in reversed([eqn for eqn, ahead in zip(eqns, forwards, strict=True) if not ahead]):
        found = _through(eqn, env, [bars[var] for var in eqn.outvars], True)
        for var, part in zip(_unknown(eqn, env), found, strict=True):
            bars[var] += part

    pairs: Pairs = collections.Counter()
    for var in (var for var in dots if var in bars):
        for (dot, m), (bar, n) in itertools.product(dots[var].items(), bars[var].items()):
            pairs[dot, bar] += m * n
    dtype = jnp.result_type(np.float32, *(x.array.real.dtype for x in (*tangents, *cotangents)))
    return products(pairs, jnp.zeros(shape, dtype))


def _is_unknown(atom: Any, env: Environment) -> bool:
    return isinstance(atom, Var) and env.get(atom) is None


def _unknown(eqn: Any, env: Environment) -> list[Any]:
    """The operands in which an equation is linear."""
    return [atom for atom in eqn.invars if _is_unknown(atom, env)]


def _as_function(eqn: Any, env: Environment, *unknowns: Any) -> list[Any]:
    given = iter(unknowns)
    operands = [next(given) if _is_unknown(x, env) else env.read([x])[0] for x in eqn.invars]
    with eqn.ctx.manager:
        return list(bind(eqn.primitive, eqn.params, operands))


def _transposed(eqn: Any, env: Environment, *cotangents: Any) -> list[Any]:
    types = (var.aval for var in _unknown(eqn, env))
    f = functools.partial(_as_function, eqn, env)
    return list(jax.linear_transpose(f, *types)(list(cotangents)))


def _past_sources(eqns: Iterable[Any], env: Environment, sources: dict[Var, Labelled]) -> list[Any]:
    """Runs the equations of constants, and those that only move a source. Returns the others."""
    others = []
    for eqn in eqns:
        rule = FORWARDS.get(eqn.primitive.name)
        if not (unknown := _unknown(eqn, env)):
            env.run([eqn])
        elif rule and (one := sources.get(unknown[0])) and (labels := rule(one.labels, eqn)):
            arrays = _as_function(eqn, env, one.array)
            sources.update(zip(eqn.outvars, map(Labelled, arrays, labels), strict=True))
        else:
            others.append(eqn)
    return others


def _before_sinks(
    eqns: Iterable[Any], env: Environment, sinks: list[tuple[Any, Labelled]]
) -> list[tuple[Var, Labelled]]:
    """Takes each cotangent back through the equations that only move it."""
    makers, found = {eqn.outvars[0]: eqn for eqn in eqns if eqn.primitive.name in BACKWARDS}, []
    while sinks:
        var, sink = sinks.pop()
        if not _is_unknown(var, env):
            continue
        if (eqn := makers.get(var)) and (labels := BACKWARDS[eqn.primitive.name](sink.labels, eqn)):
            own = itertools.compress(labels, (_is_unknown(x, env) for x in eqn.invars))
            parts = map(Labelled, _transposed(eqn, env, sink.array), own)
            sinks += zip(_unknown(eqn, env), parts, strict=True)
        else:
            found.append((var, sink))
    return found


def _directions(
    eqns: Sequence[Any],
    env: Environment,
    sources: dict[Var, Labelled],
    sinks: list[tuple[Var, Labelled]],
) -> list[bool]:
    """Whether each equation runs forwards. If so, all those that it depends on do too."""

    def bits(one: Labelled) -> int:
        return sum(1 << i for i in present(one.labels))

    receivers: dict[Var, int] = collections.defaultdict(int)
    for var, sink in sinks:
        receivers[var] |= bits(sink)
    before_while: set[Var] = set()  # A `while_loop` has no transpose.
    behind = []
    for eqn in reversed(eqns):
        reached = functools.reduce(operator.or_, (receivers[var] for var in eqn.outvars), 0)
        must = not before_while.isdisjoint(eqn.outvars) or any(
            isinstance(higher_order(e.primitive), While) for e in all_equations([eqn])
        )
        for var in _unknown(eqn, env):
            receivers[var] |= reached
        before_while.update(_unknown(eqn, env) * must)
        behind.append((reached.bit_count(), must))

    senders, forwards = {var: bits(source) for var, source in sources.items()}, []
    for eqn, (count, must) in zip(eqns, reversed(behind), strict=True):
        is_forward = all(var in senders for var in _unknown(eqn, env))
        if is_forward:
            reached = functools.reduce(operator.or_, (senders[var] for var in _unknown(eqn, env)))
            is_forward = must or reached.bit_count() <= count
            is_forward &= not any(e.primitive.name in _REVERSE_ONLY for e in all_equations([eqn]))
        if is_forward:
            senders.update(dict.fromkeys(eqn.outvars, reached))
        forwards.append(is_forward)
    return forwards


def _through(eqn: Any, env: Environment, sums: list[Sum], transposed: bool) -> list[Sum]:
    """From the tangents of the operands to those of the results, or the reverse for cotangents."""
    ins, outs = (_unknown(eqn, env), eqn.outvars)[:: -1 if transposed else 1]
    slices = tuple(dict.fromkeys(i for one in sums for batch in one for i in batch.slices))
    is_addition = eqn.primitive.name in ("add", "add_any")
    if not slices or (is_addition and len({var.aval.shape for var in (*ins, *outs)}) == 1):
        return [sum(sums, collections.Counter())] * len(outs)
    f = functools.partial(_transposed if transposed else _as_function, eqn, env)
    arrays = [added(one, slices, var.aval) for one, var in zip(sums, ins, strict=True)]
    return [collections.Counter([Stacked(slices, array)]) for array in jax.vmap(f)(*arrays)]
