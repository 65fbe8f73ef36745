"""Turns a jaxpr into a graph: calls inlined, repeats merged, broadcasts explicit, no dead code."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive, jaxprs_in_params

from ... import _jax
from ..._base import NonInvertibleError
from ..._effects import first_change
from ..._interpreter import REPLICATING, is_concrete
from ..._jax import Aval, Jaxpr, Params
from ..._program import bind, bodies_of
from ..facts.constants import evaluating, hide
from ..graph.graph import Graph, GraphSetting, Op, OpOrigin, Var
from ..graph.rule import RULES
from .complexes import hartley, hartley_p
from .effects import effect_names, muted
from .recognise import Reference, recognise
from .rewrites import Inlined, inlined, is_apply


def normalise(
    jaxpr: Jaxpr,
    inputs: list[Var],
    setting: GraphSetting,
    within: Op | None = None,
    borrowed: bool = False,
) -> Graph:
    """The graph of a jaxpr, which may be a body of `within`. If `borrowed`, errors name that."""
    blamed = within.origin.blamed_for(jaxpr, borrowed) if within else None
    eager_body = within is not None and within.name in ("scan", "while", "cond") and is_concrete()
    builder = _Builder(setting, _references, eager_body)
    with _jax.on_devices(setting.devices, setting.checks_vma):
        return builder.finish(inputs, builder.walk(jaxpr, inputs, OpOrigin(blamed=blamed)))


def inputs_like(jaxpr: Jaxpr, outers: Sequence[Var]) -> list[Var]:
    """A body's inputs, as copies of these variables."""
    avals = [v.aval for v in _jax.parts(jaxpr)[0].invars]
    return [
        Var(aval, outer.live, outer=outer, is_copy=True, spread=outer.spread)
        for aval, outer in zip(avals, outers, strict=True)
    ]


def body_of_scan(op: Op) -> Graph:
    """A scan's body without its effects, in which all that changes from step to step is live."""
    return op.cached(_body_of_scan)


def _body_of_scan(op: Op) -> Graph:
    (loop,) = bodies_of(op.origin.eqn)
    jaxpr = muted(loop.jaxpr) if op.effects else loop.jaxpr
    inputs = inputs_like(jaxpr, op.ins)
    for i, var in list(enumerate(inputs))[loop.carry.start :]:
        var.live, var.is_copy = True, False
        var.outer = None if i in loop.carry else var.outer
    return normalise(jaxpr, inputs, op.setting, op)


@functools.cache
def _references(f: Callable[..., Any], arity: int, dtype: Any) -> Reference:
    """What a function of JAX's looks like as a graph, in the version that is running."""
    inputs = [Var(jax.core.ShapedArray((2,), dtype), live=True) for _ in range(arity)]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr = _jax.trace(lambda *xs: [f(*xs)], [v.aval for v in inputs])
        return Reference(inputs, _Builder(GraphSetting(), None).walk(jaxpr, inputs, OpOrigin())[0])


def _bind(primitive: Primitive, /, *args: Any, **params: Any) -> Sequence[Any]:
    return bind(primitive, params, args)


def _as_data(literal: Any) -> Any:
    """A literal as an array, so that without `jit` a new value does not compile a loop again."""
    if not jnp.issubdtype(literal.aval.dtype, jnp.floating):
        return literal.val
    with evaluating():
        array = jnp.asarray(literal.val)
    return array if jax.typeof(array) == literal.aval else literal.val


class _Builder:
    """Builds one graph. With `references`, it also recognises functions such as `logit`."""

    def __init__(self, setting: GraphSetting, references: Any, eager_body: bool = False) -> None:
        self._setting, self._references, self._eager_body = setting, references, eager_body
        self._ops: list[Op] = []  # With the shortcuts, each after its body.
        self._effects: list[Op] = []
        self._seen: dict[Hashable, Any] = {}

    def walk(self, jaxpr: Jaxpr, args: Sequence[Var], around: OpOrigin) -> list[Var]:
        jaxpr, consts = _jax.parts(jaxpr)
        env = {v: self._closed(v.aval, c) for v, c in zip(jaxpr.constvars, consts, strict=True)}
        env.update(zip(jaxpr.invars, args, strict=True))

        def read(atoms: Sequence[Any]) -> list[Var]:
            return [self._literal(a) if type(a) is Literal else env[a] for a in atoms]

        for eqn in jaxpr.eqns:
            origin = OpOrigin(eqn, around.blamed or eqn, around.scopes, around.remat)
            env.update(zip(eqn.outvars, self._equation(origin, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _closed(self, aval: Aval, value: Any) -> Var:
        var = self._seen.setdefault((id(value), aval), Var(aval, value=value))
        if id(value) in self._setting.hidden:
            hide(var)
        return var

    def _literal(self, literal: Any) -> Var:
        if np.ndim(literal.val):
            return self._closed(literal.aval, literal.val)
        key = (np.asarray(literal.val).tobytes(), literal.aval)
        if key not in self._seen:
            value = _as_data(literal) if self._eager_body else literal.val
            self._seen[key] = Var(literal.aval, value=value)
        return self._seen[key]

    def _equation(self, origin: OpOrigin, ins: list[Var]) -> list[Var]:
        eqn = origin.eqn
        name, avals = eqn.primitive.name, [v.aval for v in eqn.outvars]
        if body := inlined(eqn, ins, self._setting):
            return self._inline(body, origin, ins)
        _refuse_effects(origin)
        name = "scatter-apply" if is_apply(eqn) else name
        changes_type = eqn.params.get("out_dtype") is not None
        if name == "mul" and ins[0] is ins[1] and ins[0].live and not changes_type:
            return self._add("square", lambda x: [lax.mul(x, x)], ins[:1], avals, {}, origin)
        if eqn.primitive is hartley_p:
            return self._add(
                name, lambda x, **kw: [hartley(x, **kw)], ins, avals, eqn.params, origin
            )
        if name in RULES and RULES[name].broadcasts:
            ins = [self._broadcast(var, avals[0], origin) for var in ins]
        outs = self._add(
            name, functools.partial(_bind, eqn.primitive), ins, avals, eqn.params, origin
        )
        if self._references and len(outs) == 1 and (found := recognise(outs[0], self._references)):
            name, f, operands = found
            return self._add(name, lambda *xs: [f(*xs)], operands, avals, {}, origin)
        return outs

    def _broadcast(self, var: Var, like: Aval, origin: OpOrigin) -> Var:
        if not var.live or var.shape == like.shape:
            return var
        params = dict(shape=like.shape, broadcast_dimensions=tuple(range(len(var.shape))))
        aval = like.update(dtype=var.dtype, weak_type=var.aval.weak_type)
        apply = lambda x, **params: [lax.broadcast_in_dim(x, **params)]  # noqa: E731
        return self._add("broadcast_in_dim", apply, [var], [aval], params, origin)[0]

    def _inline(self, body: Inlined, origin: OpOrigin, ins: list[Var]) -> list[Var]:
        eqn, start, effects = origin.eqn, len(self._ops), len(self._effects)
        inner = OpOrigin(
            blamed=origin.blamed_for(body.jaxpr, body.borrowed),
            scopes=origin.scopes + eqn.source_info.name_stack,
            remat=origin.remat or (origin if eqn.primitive.name == "remat2" else None),
        )
        jaxpr = muted(body.jaxpr) if body.mutes else body.jaxpr
        outs = self.walk(jaxpr, body.operands or ins, inner)
        if not body.keeps_call:
            return outs
        outs = [self._copy(out, origin) for out in outs]
        apply = functools.partial(_bind, eqn.primitive)
        call = Op("call", apply, ins, outs, eqn.params, origin, self._setting)
        call.covers, call.effects = self._ops[start:], self._effects[effects:]
        if body.mutes and effect_names(eqn):
            call.effects = [call]
            self._effects.append(call)
        for out in outs:
            out.shortcut = call
        self._ops.append(call)
        return outs

    def _copy(self, var: Var, origin: OpOrigin) -> Var:
        out = Var(var.aval, var.live, spread=var.spread)
        out.producer = Op("identity", lambda x: [x], [var], [out], {}, origin, self._setting)
        self._ops.append(out.producer)
        return out

    def _add(
        self, name: str, apply: Any, ins: list[Var], avals: list[Aval], params: Params, at: OpOrigin
    ) -> list[Var]:
        op = Op(name, apply, ins, [], params, at, self._setting)
        own = name == at.eqn.primitive.name
        if own and (effect_names(at.eqn) or _jax.unrepeatable_effects(at.eqn)):
            op.effects = [op]
            self._effects.append(op)
        elif (twin := self._twin(op, avals)) is not op:
            return twin.outs
        live = any(var.live for var in ins)
        op.outs = [Var(aval, producer=op, spread=_spread(op, aval)) for aval in avals]
        for out in op.outs:
            out.live = live and out.size > 0
        self._ops.append(op)
        return op.outs

    def _twin(self, op: Op, avals: list[Aval]) -> Op:
        """An earlier operation that computes the same, or else this one."""
        try:
            return self._seen.setdefault((op.name, *op.ins, *avals, *op.params.items()), op)
        except TypeError:  # Its parameters are not hashable.
            return op

    def finish(self, inputs: list[Var], results: list[Var]) -> Graph:
        outputs = [self._copy(var, OpOrigin()) for var in results]
        used, kept = set(outputs), []
        for op in reversed(self._ops):
            if op in op.effects or not used.isdisjoint(op.outs):
                used.update(op.ins)
                kept.append(op)
        for index, op in enumerate(reversed(kept)):
            op.index = index
        ops = [op for op in reversed(kept) if op.name != "call"]
        for op in ops:
            for var in dict.fromkeys(op.ins):
                var.consumers.append(op)
        return Graph(inputs, ops, outputs, self._effects)


def _refuse_effects(origin: OpOrigin) -> None:
    """The inverse runs operations out of order, and some twice, so they must be pure."""
    eqn = origin.eqn
    if change := first_change([eqn], ("assign", "create", "key", "shared key")):
        raise NonInvertibleError(
            f"Cannot invert a function that changes its state: {change} is set or drawn in it. An "
            "inverse runs out of order, so it may only read variables. Make that call outside."
        )
    names = _jax.unrepeatable_effects(eqn)
    if names and (eqn.outvars or eqn.primitive.name != "io_callback"):
        raise NonInvertibleError(
            f"Cannot invert a function with side effects: `{eqn.primitive.name}` at "
            f"{origin.line} has {', '.join(names)}. Move it out of the "
            "function, and pass what it yields as a keyword argument."
        )


def _spread(op: Op, aval: Aval) -> frozenset[Hashable]:
    """The manual mesh axes along which devices may hold different results."""
    devices = op.setting.devices
    if not devices or op.setting.checks_vma:
        return _jax.varying(aval) & frozenset(devices)
    spread = frozenset().union(*(var.spread for var in op.ins))
    if any(True for _ in jaxprs_in_params(op.params)):
        return spread | _jax.named_axes(op.origin.eqn) & frozenset(devices)
    names = op.params.get("axis_name", op.params.get("axes", ()))
    names = frozenset(jax.tree.leaves(names)) & frozenset(devices)
    whole = op.name in REPLICATING and not op.params.get("axis_index_groups")
    return spread - names if whole else spread | names
