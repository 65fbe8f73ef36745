"""Traces a call with all its sites, and lets each run keep those that its harvests want.

The call is traced as a function of nothing. So any argument reaches `f` as it is, and the arrays
that `f` uses, whether it takes them or closes over them, become the constants of the jaxpr.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from .. import _jax
from .._base import NEEDS_VALUES, UnsupportedError, caller, check_not_lazy, is_jax_array, partition
from .._frameworks import Loan, reachable
from .._interpreter import Claim, Frame, Handler, transform
from .._jax import Aval, Jaxpr, Params
from .._runtime import (
    EVERY_TAG,
    UNHARVESTED,
    Gate,
    Level,
    gate,
    install_hooks,
    planting,
    thawing,
)
from .layout import stackable
from .locating import Request


@dataclasses.dataclass(frozen=True)
class Results:
    """All that a function returns but its arrays. It is part of the structure of `resume`."""

    key: Hashable
    rebuild: Callable[[Sequence[Any]], Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, out: Any, opaque: Callable[[Any], bool]) -> tuple[list[Any], "Results"]:
        arrays, rebuild = partition(out, is_jax_array, opaque)
        numbers = {id(x): i for i, x in enumerate(arrays)}
        leaves, tree = jax.tree.flatten(out, opaque)
        keys = (numbers[id(x)] if id(x) in numbers else _key(x) for x in leaves)
        return arrays, cls((tree, *keys), rebuild)


def _key(leaf: Any) -> Any:
    is_value = isinstance(leaf, str | bytes | int | float | complex)
    return (type(leaf), repr(leaf)) if is_value else _Same(leaf)


@dataclasses.dataclass(frozen=True)
class _Same:
    """Compares any object by its identity."""

    held: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and self.held is other.held

    def __hash__(self) -> int:
        return id(self.held)


def trace_call(
    f: Any, request: Request, args: Any, kwargs: Any
) -> tuple[Jaxpr, list[Any], Results]:
    """Returns a jaxpr with no constants, its operands, and how to make results from its outputs."""
    install_hooks()
    loan, found = Loan(f, args, kwargs), []

    def call() -> list[Any]:
        out, updates = loan.call(lambda: f(*args, **kwargs))
        check_not_lazy(out, (args, kwargs), "cut")
        if updates:
            raise _refusal(
                "it updates a model or writes an array into a container, which `resume` could not "
                "repeat. Return the new state instead, or turn the update off, as an evaluation "
                "mode does"
            )
        arrays, results = Results.of(out, loan.holds)
        found.append(results)
        return arrays

    tag, may_plant, outer = request.tag, request.table.may_match, gate.value
    if request.exclusive:
        inner = Gate(thawed=outer.thawed, state=outer.state).opened(tag, outer.level(tag))
    else:
        inner = outer.opened(EVERY_TAG, Level.EDIT)
    inner = inner.opened(tag, Level.EDIT).union(thawing(tag, may_plant))
    try:
        with gate(inner), planting(tag, may_plant):
            traced = _jax.trace(call, [])
    except NEEDS_VALUES as error:
        raise _refusal(
            "it needs the value of an array, and `cut` traces it as `jit` does. Use `jax.lax.cond` "
            "and the like, or cut only the part that can be traced"
        ) from error
    hidden = reachable(found[0].rebuild([0] * len(traced.out_avals)))
    if any(isinstance(x, jax.core.Tracer) and not _jax.is_alive(x) for x in hidden):
        raise _refusal(
            "it returns arrays inside an object that is no pytree. Return them in a tuple or a "
            "dict, or register the class with `jax.tree_util`"
        )
    jaxpr, consts = _jax.hoist_consts(traced)
    return _jax.close(jaxpr), list(map(held, consts)), found[0]


def held(x: Any) -> Any:
    """A JAX array is held by reference. A NumPy array is copied, since it may be written to."""
    return x if isinstance(x, jax.Array | jax.Ref) else jnp.array(x)


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"The function cannot be cut: {reason}. (Called at {caller()}.)")


def as_harvested(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with the sows that it would have if it were traced now."""
    opened = gate.value
    jaxpr = stackable(jaxpr) if opened.read else jaxpr
    return transform(jaxpr, _Gated(Gate(opened.read, opened.edit, opened.probe)))


@dataclasses.dataclass(frozen=True)
class _Gated(Handler):
    """Removes the sites whose tags are closed, and prepares those whose gradients are wanted."""

    gate: Gate

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive not in UNHARVESTED:
            return None
        sown = params["sown"]
        # It is too late if a derivative has been taken, or if the sow's results were ignored.
        may_probe = sown.editable and not (sown.differentiated or sown.frozen)
        level = self.gate.level(sown.tag)
        is_changed = not level or (level == Level.PROBE and may_probe)
        return Claim(None, sown, may_hide=True) if is_changed else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        if not self.gate.level(claim.info.tag):
            return UNHARVESTED[primitive](*args, **params)
        return primitive.bind(*args, **dict(params, sown=claim.info.but(saved=True)))
