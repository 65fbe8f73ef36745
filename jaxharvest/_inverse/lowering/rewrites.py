"""Replaces equations by simpler ones that compute the same, so that fewer need a rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._interpreter import vmap
from ..._jax import Jaxpr
from ..._program import (
    Cond,
    HiCall,
    PlainCall,
    Scan,
    Vmap,
    called_jaxpr,
    has_custom_rule,
    higher_order,
    scan_like,
    unrolled,
)
from ..facts.constants import constant, evaluating, fixed
from ..graph.graph import GraphSetting, Var
from .complexes import in_parts
from .conditions import unstacked_argmax
from .effects import muted
from .platforms import branch_taken


class Inlined(NamedTuple):
    """A jaxpr that stands for an equation.

    Attributes:
        keeps_call: Whether to evaluate the equation itself when all of its operands are known.
        mutes: Whether to drop the jaxpr's sows, which would be laid out differently. The equation
            then runs for them.
        borrowed: Whether the user did not write the jaxpr, so that errors name the equation.
        operands: What the jaxpr takes, if that is not what the equation does.
    """

    jaxpr: Jaxpr
    keeps_call: bool = True
    mutes: bool = False
    borrowed: bool = False
    operands: list[Var] | None = None


def inlined(eqn: Any, ins: list[Var], setting: GraphSetting) -> Inlined | None:
    """What to put in the place of an equation with these operands, if anything."""
    name, params, how = eqn.primitive.name, eqn.params, higher_order(eqn.primitive)
    is_plain = isinstance(how, PlainCall)
    if not (is_plain or (eqn.outvars and any(var.live for var in ins)) or _is_softmax(eqn)):
        return None
    if setting.seals and setting.seals(eqn.primitive, params):
        return None
    if (body := called_jaxpr(eqn)) is not None:
        return None if _jax.owns_refs(body) else Inlined(body, keeps_call=not is_plain)
    if isinstance(how, HiCall):
        with eqn.ctx.manager:
            return Inlined(_jax.expand_hi_primitive(eqn.primitive, params), borrowed=True)
    if isinstance(how, Cond) and (index := _only_branch(eqn, ins, setting)) is not None:
        branch = functools.partial(_jax.evaluate, params["branches"][index])
        return Inlined(_trace(lambda _, *args: branch(*args), eqn), mutes=True)
    if isinstance(how, Cond | Scan) and id(eqn) in setting.expanded:
        written_out = _selected if isinstance(how, Cond) else unrolled
        return Inlined(_trace(functools.partial(written_out, params), eqn), mutes=True)
    if isinstance(how, Scan) and (masks := _outside_masks(params, ins)):
        operands = [*ins, *masks.values()]
        jaxpr = _trace(functools.partial(_remasked, params, list(masks)), eqn, operands)
        return Inlined(jaxpr, keeps_call=False, operands=operands)
    if isinstance(how, Vmap):
        return Inlined(_trace(functools.partial(_batched, params), eqn), mutes=True)
    if name == "sort" and params["is_stable"] and any(v.live for v in ins[params["num_keys"] :]):
        return Inlined(_trace(functools.partial(_sorted_by_keys, params), eqn), borrowed=True)
    if name == "psum" and all(isinstance(axis, int) for axis in params["axes"]):  # From `vmap`.
        sums = _trace(lambda *xs: [lax.reduce_sum(x, params["axes"]) for x in xs], eqn)
        return Inlined(sums, borrowed=True)
    if name == "argmax" and (unstacked := unstacked_argmax(ins[0], params)):
        argmax, operands = unstacked
        return Inlined(_trace(argmax, eqn, operands), False, borrowed=True, operands=operands)
    if setting.in_parts and (real := in_parts(eqn, ins)):
        return Inlined(_trace(real[0], eqn, real[1]), False, borrowed=True, operands=real[1])
    simpler = _ARITHMETIC.get(name) or _split_scatter(eqn, ins)
    return Inlined(_trace(lambda *xs: [simpler(*xs)], eqn), borrowed=True) if simpler else None


def _is_softmax(eqn: Any) -> bool:
    """Whether a call looks like one. Even on known values, its zeros may order the unknowns."""
    body = called_jaxpr(eqn) if has_custom_rule(eqn.primitive) else None
    names = {own.primitive.name for own in _jax.parts(body)[0].eqns} if body else set()
    return names >= {"reduce_max", "exp", "div"}


def _trace(f: Callable[..., Sequence[Any]], eqn: Any, operands: Sequence[Var] = ()) -> Jaxpr:
    with eqn.ctx.manager:
        return _jax.trace(f, [v.aval for v in operands or eqn.invars])


def _only_branch(eqn: Any, ins: list[Var], setting: GraphSetting) -> int | None:
    """The branch that a `cond` can be replaced by."""
    if platforms := eqn.params.get("branches_platforms"):
        return branch_taken(platforms)
    if any(map(raises_for_equinox, eqn.params["branches"][-1].eqns)):
        return 0
    index = constant(ins[0]) if id(eqn) in setting.expanded else None
    return None if index is None else int(index)


def _selected(params: Any, index: Any, *args: Any) -> list[Any]:
    """A `cond` as a select among the results of all its branches."""
    results = [_jax.evaluate(branch, *args) for branch in params["branches"]]
    return [lax.select_n(index, *choices) for choices in zip(*results, strict=True)]


def raises_for_equinox(eqn: Any) -> bool:
    """`equinox.error_if` returns its operand, or else raises from a callback."""
    callback = getattr(eqn.params.get("callback"), "callback_func", None)
    return getattr(callback, "__module__", None) == "equinox._errors"


def _outside_masks(params: Any, ins: list[Var]) -> dict[int, Var]:
    """The traced masks that zeroed a scan's operands, by operand, unless its body has them."""
    consts, carried = _jax.scan_counts(params)
    masks = {i: _mask_of(var) for i, var in enumerate(ins) if not consts <= i < consts + carried}
    return {i: mask for i, mask in masks.items() if mask and mask not in ins}


def _mask_of(var: Var) -> Var | None:
    if var.live or (op := var.producer) is None:
        return None
    masks = []
    if op.name == "select_n" and (other := fixed(op.ins[1])) is not None and not other.any():
        masks = op.ins[:1]
    elif op.name == "mul":
        casts = (v.producer for v in op.ins if v.producer)
        masks = [cast.ins[0] for cast in casts if cast.name == "convert_element_type"]
    fitting = (mask for mask in masks if mask.dtype == bool and mask.shape == var.shape)
    return next((mask for mask in fitting if fixed(mask) is None), None)


def _remasked(params: Any, places: list[int], *args: Any) -> list[Any]:
    """The same scan, which applies the masks once more where its body's plan can see them."""
    consts, carried = _jax.scan_counts(params)
    args, masks = args[: -len(places)], dict(zip(places, args[-len(places) :], strict=True))

    def step(carry: Any, rows: Any) -> Any:
        own = [*args[:consts], *carry, *rows[0]]
        for i, mask in (masks | rows[1]).items():
            own[i] = lax.select(mask, own[i], jnp.zeros_like(own[i]))
        outs = _jax.evaluate(params["jaxpr"], *own)
        return tuple(outs[:carried]), outs[carried:]

    rows = (args[consts + carried :], {i: mask for i, mask in masks.items() if i >= consts})
    carry, ys = scan_like(params, step, args[consts : consts + carried], rows)
    return [*carry, *ys]


def _batched(params: Any, *args: Any) -> Sequence[Any]:
    with _jax.inside_map(params["lane"]):
        lane = functools.partial(_jax.evaluate, muted(params["jaxpr"]))
    return vmap(lane, params["lane"], params["in_axes"], list(params["out_axes"]))(*args)


def _sorted_by_keys(params: Any, *args: Any) -> list[Any]:
    """A sort as one of its keys alone, and a gather that permutes the other operands."""
    count, axis = params["num_keys"], params["dimension"]
    places = lax.broadcasted_iota(np.int32, args[0].shape, axis)
    *keys, order = lax.sort((*args[:count], places), axis, num_keys=count)
    return [*keys, *(jnp.take_along_axis(x, order, axis) for x in args[count:])]


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "fma": lambda a, b, c: a * b + c,
    "fmuladd": lambda a, b, c: a * b + c,
    "one_minus_square": lambda x: 1 - lax.square(x),
    "sinpi": lambda x: lax.sin(np.pi * x),
    "cospi": lambda x: lax.cos(np.pi * x),
    "tanpi": lambda x: lax.tan(np.pi * x),
    "asinpi": lambda x: lax.asin(x) / np.pi,
    "acospi": lambda x: lax.acos(x) / np.pi,
    "atanpi": lambda x: lax.atan(x) / np.pi,
    "atan2pi": lambda a, b: lax.atan2(a, b) / np.pi,
    "exp2m1": lambda x: lax.expm1(float(np.log(2)) * x),
    "log2p1": lambda x: lax.log1p(x) / float(np.log(2)),
}
_SCATTERS = {"scatter-add": (lax.add, 0), "scatter-sub": (lax.sub, 0), "scatter-mul": (lax.mul, 1)}


def is_apply(eqn: Any) -> bool:
    """Whether it is `x.at[i].apply(f)`, which shares its primitive with `set`."""
    return eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is not None


def _split_scatter(eqn: Any, ins: list[Var]) -> Callable[..., Any] | None:
    """`x.at[i].add(v)` is `x + zeros.at[i].set(v)`, if no element is updated twice."""
    name, params = eqn.primitive.name, eqn.params
    if not (name in _SCATTERS or is_apply(eqn)) or (indices := constant(ins[1])) is None:
        return None
    numbers, mode = params["dimension_numbers"], params["mode"]
    with evaluating():
        zeros, ones = np.zeros(ins[0].shape, np.int32), np.ones(ins[2].shape, np.int32)
        updates = np.asarray(lax.scatter_add(zeros, indices, ones, numbers, mode=mode))
    if updates.max() > 1:
        return None

    def applied(x: Any, indices: Any, _: Any) -> Any:
        def f(x: Any) -> Any:
            return _jax.evaluate(params["update_jaxpr"], *params["update_consts"], x, x)[0]

        return jnp.where(updates > 0, jnp.vectorize(f)(x), x)

    def split(x: Any, indices: Any, updates: Any) -> Any:
        combine, neutral = _SCATTERS[name]
        spread = lax.scatter(jnp.full_like(x, neutral), indices, updates, numbers, mode=mode)
        return combine(x, spread)

    return applied if is_apply(eqn) else split
