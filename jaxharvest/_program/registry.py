"""Says how each higher-order primitive runs the jaxprs that it holds, which are its *bodies*.

This is the only list of such primitives. An entry is an instance of one of the classes below, and
each pass has one rule for each class, so a primitive that is registered here works in all of them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxprs_in_params
from jax.extend.core import Jaxpr as OpenJaxpr
from jax.extend.core.primitives import closed_call_p

from .. import _jax
from .._base import UsageError
from .._jax import Aval, Jaxpr, Params


class Body(NamedTuple):
    """A jaxpr that an equation runs.

    Attributes:
        operands: For each of its inputs, the index of the equation's operand that feeds it.
        kind: A `"call"` gives the equation's results. So does a `"custom"` one, but the equation
            has a derivative of its own. A `"map"` runs on each lane or device, a `"branch"` only if
            it is chosen, and a loop repeats its `"step"`, which a `while` does after each `"test"`.
        carry: The inputs that a loop carries. A step returns them first. Any inputs after them
            are rows of their operands.
    """

    jaxpr: Jaxpr
    operands: Sequence[int]
    kind: Literal["call", "custom", "map", "branch", "step", "test"] = "call"
    carry: range = range(0)

    @property
    def repeats(self) -> bool:
        return self.kind in ("step", "test")


class HigherOrder:
    """A way to run bodies."""

    def bodies(self, eqn: Any) -> list[Body]:
        """The bodies that a pass may edit, in the order that they first run."""
        return []

    def with_bodies(self, eqn: Any, jaxprs: Sequence[Jaxpr]) -> Any:
        """The equation, with jaxprs of the same types in the place of its bodies."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class _OneBody(HigherOrder):
    """Its body is the parameter `param`, and has an input for each operand."""

    param: str

    def with_bodies(self, eqn: Any, jaxprs: Sequence[Jaxpr]) -> Any:
        return eqn.replace(params={**eqn.params, self.param: jaxprs[0]})

    def jaxpr(self, primitive: Primitive, params: Params, operands: int) -> Jaxpr:
        """The body, which is checked since another library may have registered the primitive."""
        body = params.get(self.param)
        if not isinstance(body, ClosedJaxpr | OpenJaxpr):
            fault = f"it has no jaxpr of that name among its parameters {list(params)}"
        elif (inputs := len(_jax.parts(body)[0].invars)) != operands:
            fault = f"it has {operands} operands, and its body takes {inputs}. Use an `Expansion`"
        else:
            return body
        raise UsageError(f"`{primitive.name}` is registered as {self}, but {fault}.")

    def _body(self, eqn: Any, *kind: Any) -> Body:
        operands = len(eqn.invars)
        return Body(self.jaxpr(eqn.primitive, eqn.params, operands), range(operands), *kind)


# Calls


class Call(_OneBody):
    """Runs the jaxpr in the parameter `param` once, on all its operands, and returns its results.

    Passes bind the primitive again with other bodies, of other types. If it has parameters with an
    entry for each operand or result, override the two methods below.
    """

    def bodies(self, eqn: Any) -> list[Body]:
        return [self._body(eqn)]

    def widened(self, params: Params, jaxpr: Jaxpr) -> tuple[list[Any], Params]:
        """How to call a closed jaxpr that has further inputs and results after the body's own.

        Returns the constants to pass before all operands, and the parameters.
        """
        jaxpr, consts = _jax.hoist_consts(jaxpr)
        is_closed = isinstance(params[self.param], ClosedJaxpr)
        return consts, {**params, self.param: _jax.close(jaxpr) if is_closed else jaxpr}

    def emptied(self, params: Params) -> Params:
        """The parameters for a body with no inputs or results, which can be widened to any."""
        return params


class PlainCall(Call):
    """A call that only groups equations, so that a pass may inline it and lose nothing."""


class Jit(PlainCall):
    """`jit`. A pass that runs the program keeps it, since it decides what is compiled together."""

    def widened(self, params: Params, jaxpr: Jaxpr) -> tuple[list[Any], Params]:
        return [], _jax.jit_params(params, jaxpr)

    def emptied(self, params: Params) -> Params:
        listed = ("in_shardings", "in_layouts", "donated_invars", "out_shardings", "out_layouts")
        return {**params, **dict.fromkeys(listed, ())}


class AbridgedCall(PlainCall):
    """A call with a second, shorter body for some of its results. An edit drops that one."""

    def with_bodies(self, eqn: Any, jaxprs: Sequence[Jaxpr]) -> Any:
        return as_call(eqn, jaxprs[0])


class Checkpoint(Call):
    """A call that changes only what a derivative stores, and what it computes again."""


class Remat(Checkpoint):
    """`jax.checkpoint`, whose `prevent_cse` may have an entry for each operand."""

    def widened(self, params: Params, jaxpr: Jaxpr) -> tuple[list[Any], Params]:
        consts, params = super().widened(params, jaxpr)
        if isinstance(flags := params["prevent_cse"], tuple):
            further = len(jaxpr.in_avals) - len(flags)
            params["prevent_cse"] = (False,) * len(consts) + flags + (False,) * further
        return consts, params

    def emptied(self, params: Params) -> Params:
        flags = params["prevent_cse"]
        return dict(params, prevent_cse=any(flags)) if isinstance(flags, tuple) else params


class CustomCall(_OneBody):
    """Calls a function with a custom JVP or VJP. JAX's own, such as `relu`, count as primitives."""

    def bodies(self, eqn: Any) -> list[Body]:
        return [] if self.is_jax_function(eqn.params) else [self._body(eqn, "custom")]

    def is_jax_function(self, params: Params) -> bool:
        return _jax.is_jax_function(params[self.param], _jax.lazy_rule(params))


class LinearSolve(HigherOrder):
    """`custom_linear_solve`. Of its four jaxprs, `solve` runs, and the others serve its derivative.

    Its operands are the constants of each of those, and then the right-hand side.
    """

    def bodies(self, eqn: Any) -> list[Body]:
        return [self.body(eqn.params)]

    def body(self, params: Params) -> Body:
        counts, solve = params["const_lengths"], params["jaxprs"].solve
        first, sides = counts.matvec + counts.vecmat, len(solve.in_avals) - counts.solve
        operands = (*range(first, first + counts.solve), *range(sum(counts), sum(counts) + sides))
        return Body(solve, operands, "custom")

    def with_bodies(self, eqn: Any, jaxprs: Sequence[Jaxpr]) -> Any:
        edited = eqn.params["jaxprs"]._replace(solve=jaxprs[0])
        return eqn.replace(params=dict(eqn.params, jaxprs=edited))

    @staticmethod
    def mapped(params: Params, f: Callable[[Jaxpr], Jaxpr]) -> Params:
        """The parameters with `f` applied to all their jaxprs. The transposes may be None."""
        jaxprs = params["jaxprs"]
        return dict(params, jaxprs=jaxprs._make(j if j is None else f(j) for j in jaxprs))


class SealedCall(_OneBody):
    """Computes what its body does, but JAX or the compiler may run other code in its place.

    So a pass may read the body, and none edits it.
    """


# Maps


class Vmap(_OneBody):
    """A `vmap` that has been deferred: its body is the program of one lane."""

    def bodies(self, eqn: Any) -> list[Body]:
        return [self._body(eqn, "map")]


class ShardMap(_OneBody):
    """`shard_map`: its body is the program of one device."""

    def bodies(self, eqn: Any) -> list[Body]:
        return [self._body(eqn, "map")]


# Control flow


class Cond(HigherOrder):
    """`cond`: its first operand chooses the branch that runs on the others."""

    def bodies(self, eqn: Any) -> list[Body]:
        operands = range(1, len(eqn.invars))
        return [Body(branch, operands, "branch") for branch in eqn.params["branches"]]

    def with_bodies(self, eqn: Any, jaxprs: Sequence[Jaxpr]) -> Any:
        return eqn.replace(params=dict(eqn.params, branches=tuple(jaxprs)))


class Scan(_OneBody):
    """`scan`. A step has the index of its rows, so a reversed scan starts with the highest."""

    def bodies(self, eqn: Any) -> list[Body]:
        consts, carry = _jax.scan_counts(eqn.params)
        return [self._body(eqn, "step", range(consts, consts + carry))]


class While(HigherOrder):
    """`while`. Its operands are the constants of its test, those of its step, and its carry."""

    def bodies(self, eqn: Any) -> list[Body]:
        params, operands = eqn.params, range(len(eqn.invars))
        tests, consts = params["cond_nconsts"], params["body_nconsts"]
        tested, stepped = (*operands[:tests], *operands[tests + consts :]), operands[tests:]
        return [
            Body(params["cond_jaxpr"], tested, "test", range(tests, len(tested))),
            Body(params["body_jaxpr"], stepped, "step", range(consts, len(stepped))),
        ]

    def with_bodies(self, eqn: Any, jaxprs: Sequence[Jaxpr]) -> Any:
        return eqn.replace(params=dict(eqn.params, cond_jaxpr=jaxprs[0], body_jaxpr=jaxprs[1]))


# Primitives that stand for other equations


@dataclasses.dataclass(frozen=True)
class Expansion(HigherOrder):
    """Computes `f(*operands, **params)`, where `f` is JAX code that returns a list of the results.

    This describes any new loop or branch in terms of JAX's own. A pass that needs to get inside
    puts the trace of `f` in the equation's place, so the two must have the same derivative too.
    """

    f: Callable[..., Sequence[Any]]

    def jaxpr(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Jaxpr:
        return _expanded(self.f, primitive, tuple(params.items()), tuple(avals))

    def bodies(self, eqn: Any) -> list[Body]:
        jaxpr = self.jaxpr(eqn.primitive, eqn.params, [v.aval for v in eqn.invars])
        return [Body(jaxpr, range(len(eqn.invars)))]

    def with_bodies(self, eqn: Any, jaxprs: Sequence[Jaxpr]) -> Any:
        return as_call(eqn, jaxprs[0])


@_jax.weak_cache(trace_context_in_key=False)
def _expanded(
    f: Callable[..., Sequence[Any]], primitive: Primitive, params: Any, avals: tuple[Aval, ...]
) -> Jaxpr:
    def expand(*args: Any) -> Sequence[Any]:
        if not isinstance(results := f(*args, **dict(params)), list | tuple):
            raise UsageError(
                f"The `Expansion` {f!r:.60} must return a list of results, but got {results!r:.60}."
            )
        return results

    # A pass may look into a `shard_map` from outside. The operands' types say which axes it binds.
    meshes = [aval.sharding.mesh for aval in avals if isinstance(aval, jax.core.ShapedArray)]
    mesh = next((mesh for mesh in meshes if mesh.manual_axes), jax.sharding.get_abstract_mesh())
    sizes = {name: mesh.shape[name] for name in mesh.manual_axes}
    with (
        jax.sharding.use_abstract_mesh(mesh),
        _jax.on_devices(sizes, any(map(_jax.varying, avals))),
        _jax.keeping_scopes(True),
        _jax.scopes_only(False),
    ):
        jaxpr = _jax.trace(expand, avals)
        try:
            declared, _ = primitive.abstract_eval(*avals, **dict(params))
        except NotImplementedError:  # It can still run outside a trace.
            return jaxpr
    if (want := _types(declared)) != (got := _types(jaxpr.out_avals)):
        raise UsageError(
            f"`{primitive.name}` has the results ({want}), but its `Expansion` returns ({got})."
        )
    return jaxpr


def _types(avals: Sequence[Aval]) -> str:
    """Shapes and dtypes, without the weak types and shardings that a primitive may leave out."""
    return ", ".join(
        f"{aval.dtype}{list(aval.shape)}" if isinstance(aval, jax.core.ShapedArray) else str(aval)
        for aval in avals
    )


# The high-level primitives that no pass enters, and the flag that turns each on.
FLAGS = {"RematTraced": "jax_remat3", "Scan3": "jax_scan3"}


class HiCall(HigherOrder):
    """One of JAX's high-level primitives, which has an expansion and a derivative of its own."""

    def bodies(self, eqn: Any) -> list[Body]:
        is_entered = _jax.hi_primitive_kind(eqn.params) not in (None, *FLAGS)
        is_flat = all(type(v.aval) is jax.core.ShapedArray for v in (*eqn.invars, *eqn.outvars))
        if not (is_entered and is_flat):
            return []
        return [Body(_jax.expansion(eqn.params["_prim"]), range(len(eqn.invars)), "custom")]

    def with_bodies(self, eqn: Any, jaxprs: Sequence[Jaxpr]) -> Any:
        return as_call(eqn, jaxprs[0])


def as_call(eqn: Any, jaxpr: Jaxpr) -> Any:
    """An equation that calls a closed jaxpr on the same operands, for the same results."""
    return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": jaxpr})


# By name, since JAX moves and renames the objects more often.
_REGISTRY: dict[str, HigherOrder] = {
    "jit": Jit("jaxpr"),
    "call": PlainCall("call_jaxpr"),
    "closed_call": PlainCall("call_jaxpr"),
    "eval_jaxpr": PlainCall("call_jaxpr"),
    "remat_opt": PlainCall("fwd_jaxpr"),  # The forward rule of a `custom_vjp` with `optimize_remat`
    "abridged_call": AbridgedCall("jaxpr"),
    "remat2": Remat("jaxpr"),
    "reversible": Checkpoint("jaxpr"),
    "reversible_tangents": SealedCall("jaxpr"),
    "custom_jvp_call": CustomCall("call_jaxpr"),
    "custom_vjp_call": CustomCall("call_jaxpr"),
    "custom_linear_solve": LinearSolve(),
    "custom_vmap_call": SealedCall("call"),
    "composite": SealedCall("jaxpr"),
    "deferred_vmap": Vmap("jaxpr"),
    "shard_map": ShardMap("jaxpr"),
    "cond": Cond(),
    "scan": Scan("jaxpr"),
    "while": While(),
    "call_hi_primitive": HiCall(),
}


def register(primitive: Primitive, how: Call | SealedCall | Expansion) -> None:
    """Says how a new higher-order primitive runs its bodies. See docs/extending.md."""
    if not isinstance(how, Call | SealedCall | Expansion):
        raise UsageError(
            f"`{primitive.name}` must be registered as a `Call(param)`, a `SealedCall(param)` or "
            f"an `Expansion(f)`, but got {how!r:.60}."
        )
    if not primitive.multiple_results:
        raise UsageError(
            f"`{primitive.name}` needs `multiple_results = True`, since a pass may add results."
        )
    if (known := _REGISTRY.setdefault(primitive.name, how)) != how:
        raise UsageError(
            f"A primitive named `{primitive.name}` is already registered, as {known!r:.60}. Give "
            "yours another name."
        )
    jax.clear_caches()  # Ours are among them, and may say that its equations have no bodies.


def registering_hint(name: str) -> str:
    """A sentence to end the refusal to enter a primitive, unless that is registered as sealed."""
    hint = " If the primitive is your own, register it: see docs/extending.md."
    return "" if name in _REGISTRY else hint


def higher_order(primitive: Primitive) -> HigherOrder | None:
    """How a primitive runs its bodies, if it is registered."""
    return _REGISTRY.get(primitive.name)


def bodies_of(eqn: Any) -> list[Body]:
    """The bodies of an equation that a pass may edit, in the order that they first run."""
    how = _REGISTRY.get(eqn.primitive.name)
    return how.bodies(eqn) if how else []


def called_jaxpr(eqn: Any) -> Jaxpr | None:
    """The jaxpr whose results, on the same operands, are those of the equation, if it has one."""
    how = _REGISTRY.get(eqn.primitive.name)
    if isinstance(how, Call | CustomCall | SealedCall):
        if eqn.primitive.name == "composite" and "call_jaxpr" in eqn.params:
            return eqn.params["call_jaxpr"]  # The newest JAX has renamed its body.
        return how.jaxpr(eqn.primitive, eqn.params, len(eqn.invars))
    return how.bodies(eqn)[0].jaxpr if isinstance(how, Expansion) else None


def inner_jaxprs(eqn: Any) -> list[Jaxpr]:
    """Every jaxpr that an equation holds or expands to, even if it is not registered."""
    how = _REGISTRY.get(eqn.primitive.name)
    return (
        [how.bodies(eqn)[0].jaxpr]
        if isinstance(how, Expansion)
        else [*jaxprs_in_params(eqn.params)]
    )


def has_custom_rule(primitive: Primitive) -> bool:
    """Whether it calls a function with a custom JVP or VJP."""
    return isinstance(_REGISTRY.get(primitive.name), CustomCall)
