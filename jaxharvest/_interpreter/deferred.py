"""`deferred_vmap`, a primitive for a `vmap` whose body has not been batched yet.

Batching rewrites a program: a `cond` becomes selects, and nothing says which axes were mapped. But
a handler needs the program as one lane sees it. So the batching rule of an equation with claims
wraps it in `deferred_vmap`, and the interpreter later runs the real `vmap` around the handler. Each
other transformation of this primitive transforms the body and wraps it again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend.core import Primitive, Var, mapped_aval, unmapped_aval
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from .. import _jax
from .._jax import Aval, Jaxpr
from .claims import Lane
from .derivatives import chosen, filled, partial_transpose
from .meshes import explicit_mesh, on_mesh, reshard, spec_of

Axes = tuple[int | None, ...]

deferred_vmap_p = Primitive("deferred_vmap")

# Set while a body is batched for real, with no handler left to see it.
_batching_now = jax.make_user_context(False)


def may_defer() -> bool:
    return not _batching_now.value


def vmap(f: Callable[..., Any], lane: Lane, in_axes: Any, out_axes: Any) -> Callable[..., Any]:
    mapped = jax.vmap(f, in_axes, out_axes, lane.name, lane.size, lane.spmd_name)
    return lambda *args: mapped(*_split_alike(lane, args, in_axes))


def _split_alike(lane: Lane, args: Sequence[Any], axes: Sequence[Any]) -> Sequence[Any]:
    """JAX's rules may leave an operand's lane axis whole where an explicit mesh axis splits it."""
    if not lane.sharded_on:
        return args

    def split(axis: int | None, x: Any) -> Any:
        if axis is None or (spec := spec_of(x))[axis]:
            return x
        return reshard(x, (*spec[:axis], lane.sharded_on, *spec[axis + 1 :]))

    leaves = jax.tree.leaves(args)
    with on_mesh(explicit_mesh(map(jax.typeof, leaves), [lane], leaves)):
        return jax.tree.map(split, tuple(axes), tuple(args), is_leaf=lambda axis: axis is None)


def defer(
    f: Callable[..., Sequence[Any]], axis_data: Any, args: Sequence[Any], dims: Sequence[int | None]
) -> tuple[Sequence[Any], Axes]:
    """A batching rule for the flat function `f`, which wraps it and does not batch it."""
    lane = Lane(**_jax.vmap_axis(axis_data))
    if jax.sharding.get_abstract_mesh().empty and all(dim is None for dim in dims):
        lane = lane._replace(sharded_on=None)  # Nothing here knows the mesh.
    jaxpr = trace_lane(f, lane, args, dims)
    _, out_axes = batch_now(jaxpr, lane, dims)
    return _bind(jaxpr, lane, args, dims, out_axes), out_axes


def batch(
    f: Callable[..., Sequence[Any]], axis_data: Any, args: Sequence[Any], dims: Sequence[int | None]
) -> tuple[Sequence[Any], Axes]:
    """The batching rule that JAX would give the flat function `f`."""
    lane = Lane(**_jax.vmap_axis(axis_data))
    batched, out_axes = batch_now(trace_lane(f, lane, args, dims), lane, dims)
    return _jax.evaluate(batched, *_split_alike(lane, args, dims)), out_axes


def trace_lane(
    f: Callable[..., Sequence[Any]], lane: Lane, args: Sequence[Any], axes: Sequence[int | None]
) -> Jaxpr:
    avals = [_lane_aval(lane, jax.typeof(x), axis) for x, axis in zip(args, axes, strict=True)]
    with _jax.inside_map(lane):
        return _jax.trace(f, avals)


def batch_now(jaxpr: Jaxpr, lane: Lane, in_axes: Sequence[int | None]) -> tuple[Jaxpr, Axes]:
    """What JAX would make of a body, and the axes of its results."""
    with _batching_now(True):
        batched, out_axes = _jax.batch_jaxpr(jaxpr, lane, in_axes)
    return batched, tuple(out_axes)


def _bind(jaxpr: Jaxpr, lane: Lane, args: Sequence[Any], in_axes: Any, out_axes: Any) -> list[Any]:
    if jaxpr.consts:  # JAX's splitting and pruning take none.
        jaxpr, consts = _jax.hoist_consts(jaxpr)
        jaxpr, args, in_axes = (
            _jax.close(jaxpr),
            [*consts, *args],
            [None] * len(consts) + [*in_axes],
        )
    params = dict(jaxpr=jaxpr, lane=lane, in_axes=tuple(in_axes), out_axes=tuple(out_axes))
    outs = deferred_vmap_p.bind(*args, **params)
    # An input that comes straight out stays the same value, or a scan would stack it as a residual.
    inputs = dict(zip(zip(jaxpr.jaxpr.invars, in_axes, strict=True), args, strict=True))
    return [
        inputs.get((var, axis), out) if isinstance(var, Var) else out
        for var, axis, out in zip(jaxpr.jaxpr.outvars, out_axes, outs, strict=True)
    ]


def _lane_aval(lane: Lane, aval: Aval, axis: int | None) -> Aval:
    return aval if axis is None else mapped_aval(lane.size, axis, aval)


def _whole_aval(lane: Lane, aval: Aval, axis: int | None) -> Aval:
    return unmapped_aval(lane.size, axis, aval, lane.sharded_on)


def _run(*args: Any, jaxpr: Jaxpr, lane: Lane, in_axes: Axes, out_axes: Axes) -> Sequence[Any]:
    with _batching_now(True):
        return vmap(functools.partial(_jax.evaluate, jaxpr), lane, in_axes, list(out_axes))(*args)


def _abstract_eval(*_: Aval, jaxpr: Jaxpr, lane: Lane, in_axes: Axes, out_axes: Axes) -> Any:
    avals = [_whole_aval(lane, a, axis) for a, axis in zip(jaxpr.out_avals, out_axes, strict=True)]
    return avals, _jax.effects_of(jaxpr, lane.name)


def _batch(axis_data: Any, args: Sequence[Any], dims: Axes, **params: Any) -> Any:
    if may_defer():
        return defer(functools.partial(deferred_vmap_p.bind, **params), axis_data, args, dims)
    return batch(functools.partial(_run, **params), axis_data, args, dims)


def _jvp(
    xs: Sequence[Any], dots: Sequence[Any], jaxpr: Jaxpr, lane: Lane, in_axes: Axes, out_axes: Axes
) -> tuple[list[Any], list[Any]]:
    moving = [type(dot) is not ad.Zero for dot in dots]
    with _jax.inside_map(lane):
        jaxpr, moved = _jax.jvp_jaxpr(jaxpr, moving, False)
    outs = _bind(
        jaxpr,
        lane,
        [*xs, *chosen(moving, dots)],
        [*in_axes, *chosen(moving, in_axes)],
        [*out_axes, *chosen(moved, out_axes)],
    )
    outs, out_dots = outs[: len(out_axes)], outs[len(out_axes) :]
    zeros = [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    return outs, filled(moved, out_dots, zeros)


def _known_axes(
    known: Jaxpr, lane: Lane, in_axes: Axes, out_axes: Axes, unknown: Any, unknown_out: Any
) -> tuple[list[Any], list[Any], Axes]:
    """The axes of the inputs, results and residuals of the known half of a body."""
    ins, outs = chosen(_not(unknown), in_axes), chosen(_not(unknown_out), out_axes)
    return ins, outs, batch_now(known, lane, ins)[1][len(outs) :]


def _not(mask: Sequence[bool]) -> list[bool]:
    return [not m for m in mask]


def _partial_eval(
    trace: Any, *tracers: Any, jaxpr: Jaxpr, lane: Lane, in_axes: Axes, out_axes: Axes
) -> list[Any]:
    unknown = [not tracer.is_known() for tracer in tracers]
    values = [tracer.pval.get_known() for tracer in chosen(_not(unknown), tracers)]
    if not any(unknown):
        return _bind(jaxpr, lane, values, in_axes, out_axes)
    with _jax.inside_map(lane):
        known, staged, unknown_out, _ = _jax.split_by_unknowns(jaxpr, unknown, False)
    ins, outs, residual_axes = _known_axes(known, lane, in_axes, out_axes, unknown, unknown_out)
    results = _bind(known, lane, values, ins, [*outs, *residual_axes])
    params = dict(
        jaxpr=staged,
        lane=lane,
        in_axes=(*residual_axes, *chosen(unknown, in_axes)),
        out_axes=tuple(chosen(unknown_out, out_axes)),
    )
    operands = [*results[len(outs) :], *chosen(unknown, tracers)]
    later = trace.default_process_primitive(deferred_vmap_p, operands, params)
    now = filled(_not(unknown_out), results[: len(outs)], [None] * len(out_axes))
    return filled(unknown_out, later, now)


def _split_for_remat(saveable: Any, unknown: Sequence[bool], present: Any, eqn: Any) -> Any:
    jaxpr, lane, in_axes, out_axes = (
        eqn.params[k] for k in ("jaxpr", "lane", "in_axes", "out_axes")
    )
    with _jax.inside_map(lane):
        known, staged, unknown_out, present_out, count = _jax.split_for_remat(
            jaxpr.jaxpr, unknown, True, False, False, saveable
        )
    known, staged = _jax.close(known), _jax.close(staged)
    ins, outs, residual_axes = _known_axes(known, lane, in_axes, out_axes, unknown, unknown_out)
    residuals = [
        Var(_whole_aval(lane, aval, axis))
        for aval, axis in zip(staged.in_avals[:count], residual_axes, strict=True)
    ]
    now = _equation(
        eqn,
        known,
        zip(chosen(_not(unknown), eqn.invars), ins, strict=True),
        zip(
            [*chosen(_not(unknown_out), eqn.outvars), *residuals],
            [*outs, *residual_axes],
            strict=True,
        ),
    )
    later = _equation(
        eqn,
        staged,
        zip([*residuals, *eqn.invars], [*residual_axes, *in_axes], strict=True),
        chosen(present_out, list(zip(eqn.outvars, out_axes, strict=True))),
    )
    absent = [v for v in chosen(_not(present), eqn.invars) if isinstance(v, Var)]
    return now, later, unknown_out, present_out, [*absent, *residuals]


def _equation(like: Any, jaxpr: Jaxpr, ins: Any, outs: Any) -> Any:
    """An equation on the same lanes, from pairs of a variable and its axis."""
    ins, outs = list(ins), list(outs)
    return _jax.new_eqn(
        like,
        deferred_vmap_p,
        [var for var, _ in ins],
        [var for var, _ in outs],
        jaxpr=jaxpr,
        lane=like.params["lane"],
        in_axes=tuple(axis for _, axis in ins),
        out_axes=tuple(axis for _, axis in outs),
    )


def _dce(used_out: list[bool], *rest: Any) -> Any:
    eqn = rest[-1]  # JAX 0.10 passes nothing else.
    if not any(used_out) and not eqn.effects:
        return [False] * len(eqn.invars), None
    params = eqn.params
    with _jax.inside_map(params["lane"]):
        jaxpr, used = pe.dce_jaxpr(params["jaxpr"].jaxpr, used_out)
    ins = chosen(used, list(zip(eqn.invars, params["in_axes"], strict=True)))
    outs = chosen(used_out, list(zip(eqn.outvars, params["out_axes"], strict=True)))
    return used, _equation(eqn, _jax.close(jaxpr), ins, outs)


def _transpose(
    cts: Sequence[Any], *xs: Any, jaxpr: Jaxpr, lane: Lane, in_axes: Axes, out_axes: Axes
) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in xs]
    fixed, fixed_axes = chosen(_not(linear), xs), chosen(_not(linear), in_axes)
    live = [type(ct) is not ad.Zero for ct in cts]
    cts, ct_axes = chosen(live, cts), chosen(live, out_axes)
    batched = any(axis is not None for axis in (*in_axes, *ct_axes))
    if batched:  # Lanes are summed below, so only one may get the cotangent of a shared result.
        cts = [
            _on_first_lane(ct, lane) if a is None else ct
            for ct, a in zip(cts, ct_axes, strict=True)
        ]
        ct_axes = [axis or 0 for axis in ct_axes]

    def transposed(*operands: Any) -> list[Any]:
        ins = filled(_not(linear), operands[: len(fixed)], jaxpr.in_avals)
        wanted = functools.partial(_jax.evaluate, _jax.prune(jaxpr, live))
        return partial_transpose(wanted, ins, linear, operands[len(fixed) :])

    args, axes, linear_axes = [*fixed, *cts], [*fixed_axes, *ct_axes], chosen(linear, in_axes)
    grad_axes = [axis or 0 for axis in linear_axes] if batched else linear_axes
    grads = _bind(trace_lane(transposed, lane, args, axes), lane, args, axes, grad_axes)
    if batched:
        grads = [g.sum(0) if a is None else g for g, a in zip(grads, linear_axes, strict=True)]
    return filled(linear, grads, [None] * len(xs))


def _on_first_lane(x: Any, lane: Lane) -> Any:
    return jnp.zeros((lane.size, *x.shape), x.dtype).at[:1].set(x)


def _checkify(
    enabled: Any, *args: Any, jaxpr: Jaxpr, lane: Lane, in_axes: Axes, out_axes: Axes
) -> Any:
    checked = checkify.checkify(functools.partial(_jax.evaluate, jaxpr), enabled)
    errors, outs = vmap(checked, lane, in_axes, (0, list(out_axes)))(*args)
    return outs, checkify.check_error, errors


_jax.define_by(deferred_vmap_p, _run)
_jax.define_checkify(deferred_vmap_p, _checkify)
deferred_vmap_p.to_lojax = _run  # type: ignore[method-assign]
deferred_vmap_p.def_effectful_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[deferred_vmap_p] = _batch
ad.primitive_jvps[deferred_vmap_p] = _jvp
ad.primitive_transposes[deferred_vmap_p] = _transpose
pe.custom_partial_eval_rules[deferred_vmap_p] = _partial_eval
pe.partial_eval_jaxpr_custom_rules[deferred_vmap_p] = _split_for_remat
pe.dce_rules[deferred_vmap_p] = _dce
