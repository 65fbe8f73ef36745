"""The primitives behind `sow`, and how JAX's transformations treat them.

`sow_p` is one execution of a site. It has an effect, so JAX neither drops nor repeats it.

A harvest sees the program only after the transformations inside it. But a plant must also change
the site's tangent, its cotangent, and the copies that remat recomputes. So each of those passes
through an `echo_p`, which has no effect. Its *recipe* says what to compute from the plant: the
value, a JVP or a transpose. Its *ticket*, a result of the sow, says which execution it belongs to.
With no plant, both primitives are the identity.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Effect, Primitive, Var
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe
from jax.sharding import NamedSharding, PartitionSpec

from .. import _jax
from .._base import UnsupportedError
from .._interpreter import (
    Lane,
    chosen,
    defer,
    filled,
    is_inexact,
    may_defer,
    partial_jvp,
    partial_transpose,
    vmap,
)
from .._jax import Aval
from .site import TRANSPOSED, Flaw, Sown
from .tags import gate


class SowEffect(Effect):
    def __repr__(self) -> str:
        return "Sow"


sow_effect = SowEffect()
_jax.allow_everywhere(SowEffect)

# A ticket holds an execution's index on each leading axis, for each harvest around it.
TICKET_SIZE = 64


def index_aval(
    shape: tuple[int, ...], leaves: Sequence[Aval], varying: frozenset[Hashable]
) -> Aval:
    """An int32 type, on the mesh of these leaves if it is `varying` or a `vmap` may split it."""
    meshes = [leaf.sharding.mesh for leaf in leaves if varying and _jax.varying(leaf)]
    meshes += [leaf.sharding.mesh for leaf in leaves if leaf.sharding.mesh.explicit_axes]
    if not meshes:
        return jax.core.ShapedArray(shape, np.int32)
    return jax.core.ShapedArray(
        shape,
        np.int32,
        sharding=NamedSharding(meshes[0], PartitionSpec()),
        manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
    )


def ticket_aval(leaves: Sequence[Aval]) -> Aval:
    return index_aval((TICKET_SIZE,), leaves, _jax.varying_axes(leaves))


def blank_ticket(leaves: Sequence[Any]) -> Any:
    return ad.zeros_like_aval(ticket_aval([jax.typeof(leaf) for leaf in leaves]))


# sow_p: (*leaves, pred if the mode has one) -> (*leaves if editable, ticket if ticketed)

sow_p = Primitive("sow")


def unharvested(*args: Any, sown: Sown) -> list[Any]:
    """The results of a sow that nothing plants."""
    leaves = list(args[: sown.tree.num_leaves])
    if not sown.editable:
        return []
    return [*leaves, blank_ticket(leaves)] if sown.ticketed else leaves


def _run_sow(*args: Any, sown: Sown) -> list[Any]:
    if _jax.is_folding_constants():
        raise UnsupportedError(
            f"{sown} is under `jax.ensure_compile_time_eval`, where no harvest can see it. "
            "Sow the value after that block."
        )
    return unharvested(*args, sown=sown)


def _sow_abstract_eval(*avals: Aval, sown: Sown) -> tuple[list[Aval], set[Effect]]:
    leaves = list(avals[: sown.tree.num_leaves]) if sown.editable else []
    return [*leaves, ticket_aval(leaves)] if sown.ticketed else leaves, {sow_effect}


def _sow_jvp(xs: Sequence[Any], dots: Sequence[Any], sown: Sown) -> tuple[list[Any], list[Any]]:
    if not sown.editable:
        return sow_p.bind(*xs, sown=sown.but(differentiated=True)), []
    count = sown.tree.num_leaves
    *outs, ticket = sow_p.bind(*xs, sown=sown.but(ticketed=True, differentiated=True))
    zero = _zero_tangent(ticket)
    echo = dict(sown=sown, recipe=Value(), lost="")
    out_dots = _echo_tangents([ticket, *xs[:count]], [zero, *dots[:count]], outs, **echo)
    return ([*outs, ticket], [*out_dots, zero]) if sown.ticketed else (outs, out_dots)


_TRANSPOSED = Flaw(
    "nothing",
    "it is transposed by `jax.linear_transpose`, so its value is never computed. Leave it out with "
    "`blocklist`, or sow a value outside the transposed function.",
)


def _sow_transpose(cts: Sequence[Any], *xs: Any, sown: Sown) -> list[Any]:
    """A transposed value is never computed, so this marks the site for a harvest to refuse.

    A sow with no value refuses a reap, and an echo refuses a plant. The tangent of a custom JVP
    rule gets only the echo: it is no execution of the function, and reverse mode does without it.
    """
    if not (sown.in_rule or sown.flaw):
        marker = dict(tree=jax.tree.structure(None), editable=False, ticketed=False)
        sow_p.bind(sown=sown.but(flaw=_TRANSPOSED, **marker))
    cts = [*cts[: sown.tree.num_leaves], *[None] * len(xs)][: len(xs)]
    cts = [ct if ad.is_undefined_primal(x) else None for x, ct in zip(xs, cts, strict=True)]
    live = [ct is not None and type(ct) is not ad.Zero for ct in cts]
    if not any(live):
        return cts
    leaves = chosen(live, cts)
    sown = sown.but(tree=jax.tree.structure(leaves))
    marked = echo_p.bind(blank_ticket(leaves), *leaves, sown=sown, recipe=Value(), lost=TRANSPOSED)
    return filled(live, marked, cts)


def _sow_under_remat(saveable: Any, unknown: Sequence[bool], present: Any, eqn: Any) -> Any:
    """The sow runs once, forwards, and its echo is what gets recomputed."""
    sown, results = eqn.params["sown"], len(eqn.outvars)
    absent = [v for v, there in zip(eqn.invars, present, strict=True) if not there]
    absent = [v for v in absent if isinstance(v, Var)]
    if any(unknown):
        return None, eqn, [True] * results, [True] * results, absent
    if sown.saved or not sown.editable:
        return eqn, None, [False] * results, [False] * results, []
    count = sown.tree.num_leaves
    ins, outs = eqn.invars[:count], eqn.outvars[:count]
    ticket = eqn.outvars[-1] if sown.ticketed else Var(ticket_aval([v.aval for v in ins]))
    forward = _jax.new_eqn(eqn, sow_p, eqn.invars, [*outs, ticket], sown=sown.but(ticketed=True))
    echo = _jax.new_eqn(eqn, echo_p, [ticket, *ins], outs, sown=sown, recipe=Value(), lost="")
    return forward, echo, [False] * results, [i < count for i in range(results)], [ticket, *absent]


def batch_by_deferring(
    primitive: Primitive, run: Callable[..., Any], read: Callable[..., int]
) -> None:
    """Defers every `vmap` of a primitive that means `run` when there is no handler.

    A plant may mix the first `read(args, **params)` operands, so one that is batched makes all the
    results batched.
    """

    def rule(axis_data: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if may_defer():
            return defer(functools.partial(primitive.bind, **params), axis_data, args, dims)
        batched = any(dim is not None for dim in dims[: read(args, **params)])
        lane, axis = Lane(**_jax.vmap_axis(axis_data)), 0 if batched else None
        outs = vmap(functools.partial(run, **params), lane, tuple(dims), axis)(*args)
        sown = params["sown"] if primitive is sow_p else None
        if sown and (sown.tag, sown.name.name) in gate.value.by_lane:
            return _spread(axis_data, outs, [axis] * len(outs))
        return outs, [axis] * len(outs)

    batching.fancy_primitive_batchers[primitive] = rule


def _spread(axis_data: Any, args: Sequence[Any], dims: Sequence[Any]) -> Any:
    """Batches all of `args`, and has each `vmap` further out do the same."""
    outs = vmap(lambda *xs: xs, Lane(**_jax.vmap_axis(axis_data)), tuple(dims), 0)(*args)
    return _spread_p.bind(*outs), [0] * len(outs)


_spread_p = Primitive("spread")
_jax.define_by(_spread_p, lambda *xs: list(xs))
_spread_p.def_abstract_eval(lambda *avals: list(avals))
ad.primitive_jvps[_spread_p] = lambda xs, dots: (_spread_p.bind(*xs), list(dots))
batching.fancy_primitive_batchers[_spread_p] = _spread


_jax.define_by(sow_p, _run_sow)
sow_p.def_effectful_abstract_eval(_sow_abstract_eval)
ad.primitive_jvps[sow_p] = _sow_jvp
ad.primitive_transposes[sow_p] = _sow_transpose
pe.partial_eval_jaxpr_custom_rules[sow_p] = _sow_under_remat
batch_by_deferring(sow_p, unharvested, lambda args, sown: sown.tree.num_leaves)


# echo_p: (ticket, *leaves, *whatever else the recipe takes) -> what the recipe gives

echo_p = Primitive("sow_echo")

# (ticket, *leaves) -> leaves
Edit = Callable[..., Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Value:
    """The edited value."""

    def __call__(self, edit: Edit, *operands: Any) -> Sequence[Any]:
        return edit(*operands)


@dataclasses.dataclass(frozen=True)
class Tangent:
    """The tangents of a recipe's inexact results, given those of its `moving` operands."""

    of: Callable[..., Sequence[Any]]
    moving: tuple[bool, ...]

    def __call__(self, edit: Edit, *operands: Any) -> Sequence[Any]:
        xs, dots = operands[: len(self.moving)], operands[len(self.moving) :]
        all_dots = filled(self.moving, dots, [None] * len(xs))
        outs, out_dots = partial_jvp(functools.partial(self.of, edit), xs, all_dots)
        return chosen([is_inexact(out) for out in outs], out_dots)


@dataclasses.dataclass(frozen=True)
class Cotangent:
    """The transpose of a recipe, in the operands that have a type in `linear`."""

    of: Callable[..., Sequence[Any]]
    linear: tuple[Aval | None, ...]

    def __call__(self, edit: Edit, *operands: Any) -> Sequence[Any]:
        fixed = [aval is None for aval in self.linear]
        xs, cts = filled(fixed, operands, self.linear), operands[sum(fixed) :]
        return partial_transpose(functools.partial(self.of, edit), xs, [not f for f in fixed], cts)


def is_first_pullback(recipe: Any) -> bool:
    """Whether it runs a plant's backward rules for the first time. Higher orders repeat them."""
    return type(recipe) is Cotangent and type(recipe.of) is Tangent and recipe.of.of == Value()


def _run_echo(*args: Any, sown: Sown, recipe: Any, lost: str) -> list[Any]:
    return list(recipe(lambda ticket, *leaves: leaves, *args))


def _echo_abstract_eval(*avals: Aval, **params: Any) -> list[Aval]:
    return _jax.trace(functools.partial(_run_echo, **params), avals).out_avals


def _zero_tangent(x: Any) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _echo_tangents(
    xs: Sequence[Any], dots: Sequence[Any], outs: Sequence[Any], recipe: Any, **params: Any
) -> list[Any]:
    moving = tuple(type(d) is not ad.Zero and is_inexact(x) for x, d in zip(xs, dots, strict=True))
    zeros = [_zero_tangent(out) for out in outs]
    if not any(moving):
        return zeros
    out_dots = echo_p.bind(*xs, *chosen(moving, dots), recipe=Tangent(recipe, moving), **params)
    return filled([is_inexact(out) for out in outs], out_dots, zeros)


def _echo_jvp(xs: Sequence[Any], dots: Sequence[Any], **params: Any) -> tuple[Any, list[Any]]:
    sown = (
        params["sown"].but(differentiated=True) if params["recipe"] == Value() else params["sown"]
    )
    outs = echo_p.bind(*xs, **dict(params, sown=sown))
    return outs, _echo_tangents(xs, dots, outs, **params)


def _echo_transpose(cts: Sequence[Any], *xs: Any, recipe: Any, **params: Any) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in xs]
    if recipe == Value():  # Of a sown tangent.
        return [None, *_sow_transpose(cts, *xs[1:], sown=params["sown"])]
    if all(type(ct) is ad.Zero for ct in cts):
        return [None] * len(xs)
    recipe = Cotangent(
        recipe, tuple(x.aval if m else None for x, m in zip(xs, linear, strict=True))
    )
    operands = [*chosen([not m for m in linear], xs), *map(ad.instantiate_zeros, cts)]
    return filled(linear, echo_p.bind(*operands, recipe=recipe, **params), [None] * len(xs))


_jax.define_by(echo_p, _run_echo)
echo_p.def_abstract_eval(_echo_abstract_eval)
ad.primitive_jvps[echo_p] = _echo_jvp
ad.primitive_transposes[echo_p] = _echo_transpose
batch_by_deferring(echo_p, _run_echo, lambda args, **_: len(args))

# What each primitive computes when nothing is planted.
UNHARVESTED: dict[Primitive, Callable[..., list[Any]]] = {sow_p: unharvested, echo_p: _run_echo}

# The primitives that `nest` renames, and their parameter with a `name`, an `absolute` and a `but`.
SCOPED: dict[Primitive, str] = {sow_p: "sown", echo_p: "sown"}
