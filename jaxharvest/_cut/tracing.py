"""Traces a call with all its sites, and lets each run keep those that its harvests want.

The call is traced as a function of nothing. So any argument reaches `f` as it is, and the arrays
that `f` uses, whether it takes them or closes over them, become the constants of the jaxpr.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, valid_jaxtype

from .. import _jax
from .._base import NEEDS_VALUES, UnsupportedError, caller, check_not_lazy
from .._frameworks import Loan, reachable
from .._host import shadowing
from .._interpreter import Claim, Frame, Handler, transform
from .._jax import Aval, Jaxpr, Params
from .._runtime import (
    EVERY_TAG,
    UNHARVESTED,
    Gate,
    GateLevel,
    Sown,
    gate,
    install_hooks,
    planting,
    thawing,
)
from .layout import Parted, stackable
from .locating import CutRequest
from .results import Results
from .updates import origins


def trace_call(
    f: Any, request: CutRequest, args: Any, kwargs: Any
) -> tuple[Jaxpr, list[Any], Results]:
    """Returns a jaxpr with no constants, its operands, and how to make results from its outputs."""
    install_hooks()
    loan, found = Loan(f, args, kwargs), list[Any]()

    def call() -> list[Any]:
        out, updates = loan.call(lambda: f(*args, **kwargs), closures=True)
        check_not_lazy(out, (args, kwargs), "cut")
        arrays, results = Results.of(out, loan.holds)
        inside = reachable(results.build([0] * len(arrays)), functions=True)
        hidden = [x for x in inside if isinstance(x, jax.core.Tracer) and _jax.is_alive(x)]
        found.extend([results, len(arrays), hidden])
        return [*arrays, *_written(loan.replaced(), updates)]

    tag, may_plant, outer = request.tag, request.table.may_match, gate.value
    if request.exclusive:
        inner = Gate(thawed=outer.thawed, state=outer.state, by_lane=outer.by_lane)
        inner = inner.opened(tag, outer.level(tag))
    else:
        inner = outer.opened(EVERY_TAG, GateLevel.EDIT)
    inner = inner.opened_ahead(tag).union(thawing(tag, may_plant))
    try:
        with gate(inner), planting(tag, may_plant), shadowing(), _jax.snapshots():
            traced = _jax.trace(call, [])
    except NEEDS_VALUES as error:
        raise _refusal(
            "it needs the value of an array, and `cut` traces it as `jit` does. Use `jax.lax.cond` "
            "and the like, or cut only the part that can be traced"
        ) from error
    results, count, hidden = found
    if not all(map(_jax.is_alive, hidden)):
        raise _refusal(
            "it returns arrays inside a closure, or an object that is no pytree. Return them in a "
            "tuple, a dict or a `jax.tree_util.Partial`, or register the class with `jax.tree_util`"
        )
    if extra := len(traced.out_avals) - count:
        written = origins(traced)[count:]
        if written[::2] != written[1::2]:
            raise _refusal(_UPDATES)
        traced = _jax.prune(traced, [True] * count + [False] * extra)
    jaxpr, consts = _jax.hoist_consts(traced)
    return _jax.close(jaxpr), list(map(held, consts)), results


_UPDATES = (
    "it updates a model or writes an array into a container or a closure, which `resume` could not "
    "repeat. Return the new state instead, or turn the update off, as an evaluation mode does"
)


def _written(olds: list[Any], news: list[Any]) -> list[Any]:
    """Each array that was written over, followed by the one that took its place."""
    old_tree: Any
    (olds, old_tree), (news, new_tree) = map(jax.tree.flatten, (olds, news))
    pairs = [pair for pair in zip(olds, news, strict=False) if pair[0] is not pair[1]]
    arrays = [x for pair in pairs for x in pair]
    if old_tree != new_tree or not all(map(valid_jaxtype, arrays)):
        raise _refusal(_UPDATES)
    return arrays


def held(x: Any) -> Any:
    """A JAX array is held by reference. A NumPy array is copied, since it may be written to."""
    return x if isinstance(x, jax.Array | jax.Ref) else jnp.array(x)


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"The function cannot be cut: {reason}. (Called at {caller()}.)")


def as_harvested(jaxpr: Jaxpr, parted: Parted) -> Jaxpr:
    """The jaxpr with the sows that it would have if it were traced now."""
    opened = gate.value
    jaxpr = stackable(jaxpr) if opened.read else jaxpr
    return transform(jaxpr, _Gated(Gate(opened.read, opened.edit, opened.probe), parted))


@dataclasses.dataclass(frozen=True)
class _Gated(Handler):
    """Removes the sites whose tags are closed, and prepares those whose gradients are wanted."""

    gate: Gate
    parted: Parted

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive not in UNHARVESTED:
            return None
        sown = params["sown"]
        is_changed = not self.gate.level(sown.tag) or self._prepared(sown) != sown
        return Claim(None, sown, may_hide=True) if is_changed else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        if not self.gate.level(claim.info.tag):
            return UNHARVESTED[primitive](*args, **params)
        return primitive.bind(*args, **dict(params, sown=self._prepared(claim.info)))

    def _prepared(self, sown: Sown) -> Sown:
        # It is too late if a derivative has been taken, or if the sow's results were ignored.
        may_probe = sown.editable and not (sown.differentiated or sown.frozen)
        if self.gate.level(sown.tag) == GateLevel.PROBE and may_probe:
            sown = sown.but(saved=True)
        return self.parted.noted(sown)
