"""Turns users' functions into pytrees, so that they can enter bodies that JAX caches.

A function is a poor cache key. It goes stale when what it closes over changes, and a fresh lambda
would compile on each call. So we trace it on each call: what it closes over becomes data, and its
equations become the key.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.extend.linear_util import WrappedFun

from .. import _jax
from .._program import CustomCall, has_custom_rule, higher_order
from .claims import Lane
from .late import Length
from .rewriting import trace_trees
from .survey import jaxprs_in
from .trace import is_concrete

# An index of an axis of this length may differ at each call. One of a shorter axis, such as that of
# a layer, says what can be skipped, and takes few values.
_LONG = 256


@dataclasses.dataclass(frozen=True)
class _KeyedJaxpr:
    jaxpr: Any = dataclasses.field(compare=False)
    out_tree: Any
    fingerprint: Hashable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Staged:
    """A traced function, to be called with arguments of the types it was traced for."""

    consts: list[Any]
    program: _KeyedJaxpr = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        outs = _jax.evaluate(self.program.jaxpr, *self.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.program.out_tree, outs)

    def computes_as(self, other: "Staged") -> bool:
        """Whether two traces of one function agree, apart from their callbacks and custom rules."""

        def same(a: Any, b: Any) -> bool:
            traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
            return a is b or (not traced and np.asarray(a).tobytes() == np.asarray(b).tobytes())

        mine, theirs = (fingerprint_of(s.program.jaxpr, False, False) for s in (self, other))
        return mine == theirs and all(map(same, self.consts, other.consts))

    @property
    def has_rules(self) -> bool:
        """Whether a rule of the user's bears on its derivative."""
        return fingerprint_of(self.program.jaxpr, True) != fingerprint_of(self.program.jaxpr, False)

    @property
    def holds_objects(self) -> bool:
        """Whether its equations keep arrays or functions of the user's alive, besides `consts`."""
        return _holds_objects(self.program.jaxpr)

    @property
    def avals(self) -> list[Any]:
        """The types of the leaves that it returns."""
        return [v.aval for v in self.program.jaxpr.outvars]


def _holds_objects(jaxpr: Any) -> bool:
    def holds(eqn: Any) -> bool:
        if isinstance(how := higher_order(eqn.primitive), CustomCall):
            return not how.is_jax_function(eqn.params)
        return eqn.primitive.name.endswith("callback") or any(
            map(_holds_objects, jaxprs_in(eqn.params.values()))
        )

    jaxpr, consts = _jax.parts(jaxpr)
    return bool(len(consts)) or any(map(holds, jaxpr.eqns))


def computes_alike(a: Any, b: Any) -> bool:
    """Whether two closed jaxprs have the same equations, and constants of the same value."""

    def staged(closed: Any) -> Staged:
        jaxpr, consts = _jax.hoist_consts(closed)
        return Staged(consts, _KeyedJaxpr(jaxpr, None, None))

    return staged(a).computes_as(staged(b))


def staged_in(tree: Any) -> list[Staged]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, Staged))
    return [node for node in nodes if isinstance(node, Staged)]


def differentiable(tree: Any) -> Any:
    """Adds custom rules to the cache keys of the functions in a tree, for a derivative of ours."""

    def with_rules(node: Any) -> Any:
        if not isinstance(node, Staged):
            return node
        fingerprint = fingerprint_of(node.program.jaxpr, True)
        return Staged(node.consts, dataclasses.replace(node.program, fingerprint=fingerprint))

    return jax.tree.map(with_rules, tree, is_leaf=lambda node: isinstance(node, Staged))


def stage(f: Callable[..., Any], lanes: Sequence[Lane], *avals: Any) -> Staged:
    """Traces `f` on pytrees of types, as if inside these lanes."""
    leaves, tree = jax.tree.flatten(avals)
    with contextlib.ExitStack() as stack:
        for lane in lanes:
            stack.enter_context(_jax.inside_map(lane))
        meshes = [aval.sharding.mesh for aval in leaves if not aval.sharding.mesh.empty]
        if meshes and not jax.sharding.get_abstract_mesh().empty:  # It may be in `auto_axes`.
            stack.enter_context(jax.sharding.use_abstract_mesh(meshes[-1]))
        stack.enter_context(_jax.past_hooks(True))
        closed, out_tree = trace_trees(f, tree, leaves)
        jaxpr, consts = _jax.hoist_consts(closed)
    concrete = is_concrete()
    if concrete:  # So that an un-jitted sweep over a Python number compiles once.
        jaxpr, literals = _hoist_literals(jaxpr)
        consts = [*literals, *consts]
    return Staged(consts, _KeyedJaxpr(jaxpr, out_tree, fingerprint_of(jaxpr, not concrete)))


def _hoist_literals(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Makes inputs of the numbers in a metric, a plant or a `reduce`, such as a token's index."""
    literals: dict[Var, Any] = {}

    def hoist(atom: Any) -> Any:
        if type(atom) is not Literal:
            return atom
        literals[var := Var(atom.aval)] = atom.val
        return var

    def hoisted_from(eqn: Any) -> Any:
        if eqn.primitive is jax.lax.slice_p and (axes := _picked_axes(eqn)):
            int32 = jax.core.ShapedArray((), np.int32)
            starts = [Literal(np.int32(start), int32) for start in eqn.params["start_indices"]]
            operands = [hoist(x) if axis in axes else x for axis, x in enumerate(starts)]
            return _jax.new_eqn(
                eqn,
                jax.lax.dynamic_slice_p,
                [hoist(eqn.invars[0]), *operands],
                eqn.outvars,
                slice_sizes=eqn.outvars[0].aval.shape,
            )
        # The 0 in JAX's test for a negative index stays, so that known indices stay known.
        last = eqn.invars[-1] if eqn.primitive is jax.lax.lt_p else None
        if (
            type(last) is Literal
            and np.asarray(last.val).dtype.kind == "i"
            and not np.any(last.val)
        ):
            return eqn.replace(invars=[hoist(eqn.invars[0]), last])
        return eqn.replace(invars=[hoist(atom) for atom in eqn.invars])

    eqns = list(map(hoisted_from, jaxpr.eqns))
    info = jaxpr.debug_info.with_unknown_names()
    hoisted = jaxpr.replace(invars=[*literals, *jaxpr.invars], eqns=eqns, debug_info=info)
    return hoisted, list(literals.values())


def _picked_axes(eqn: Any) -> list[int]:
    """The long axes of which a `slice` takes one element, as `logits[:, token]` does."""
    whole, part = eqn.invars[0].aval, eqn.outvars[0].aval
    if any(whole.sharding.spec) or any(n != 1 for n in eqn.params["strides"] or ()):
        return []
    return [axis for axis, n in enumerate(whole.shape) if n >= _LONG and part.shape[axis] == 1]


def _identity(const: Any) -> Hashable:
    """A cache key for a constant, which the jaxpr keeps alive. NumPy arrays may change in place."""
    if isinstance(const, jax.Array | jax.Ref):
        return id(const)
    return id(const), hashlib.sha256(np.asarray(const).tobytes()).digest()


def fingerprint_of(
    jaxpr: Any,
    with_rules: bool,
    with_callbacks: bool = True,
    key: Callable[[Any], Hashable] = lambda value: value,
) -> Hashable:
    """Equal only for jaxprs that compute the same, and have the same derivative if `with_rules`.

    The parameters of equations are compared by their `key`.
    """
    jaxpr, consts = _jax.parts(jaxpr)
    numbers: dict[Any, int] = {}

    def atom(a: Any) -> Hashable:
        if type(a) is Literal:
            return a.aval, np.asarray(a.val).tobytes()
        return a.aval, numbers.setdefault(a, len(numbers))

    def param(value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return fingerprint_of(value, with_rules, with_callbacks, key)
        if isinstance(value, Length) and value.is_final:
            return value.size
        if isinstance(value, WrappedFun):  # A custom rule, which may not be hashable.
            return id(value)
        return tuple(map(param, value)) if type(value) is tuple else key(value)

    def equation(eqn: Any) -> Hashable:
        params = eqn.params
        if has_custom_rule(eqn.primitive):
            # A rule is an opaque closure, new for each trace.
            body, rule = params["call_jaxpr"], _jax.lazy_rule(params)
            if not with_rules or _jax.is_jax_function(body, rule):
                params = {"body": body, "source": rule.debug_info.func_src_info}
        if not with_rules and eqn.primitive.name == "remat2":  # Only a derivative asks its policy.
            params = dict(params, policy=None)
        if not with_callbacks and eqn.primitive.name.endswith(("callback", "debug_print")):
            params = {}
        params = tuple((name, param(value)) for name, value in params.items())
        return eqn.primitive, params, eqn.ctx, *map(atom, eqn.invars), None, *map(atom, eqn.outvars)

    return (
        tuple(map(_identity, consts)),
        tuple(map(atom, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(equation, jaxpr.eqns)),
        tuple(map(atom, jaxpr.outvars)),
    )
