"""Has each sow and print of an inverted function run once, although operations may run many times.

A site that the inverse passes in one step, and whose name no other has, runs right there and takes
plants. Any other runs at the end, in program order, so that its reaps are laid out as the
function's own are. By then a plant could change nothing, so it is refused.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Primitive

from ... import _jax
from ..._interpreter import Claim, Frame, Handler, handled, survey_equation, transform
from ..._jax import Aval, Jaxpr, Params
from ..._runtime import INVERTED, UNHARVESTED, Value, blank_ticket, echo_p, sow_p
from ..graph.graph import Graph, Op

_PRINTS = ("debug_callback", "debug_print", "check")


@dataclasses.dataclass(frozen=True)
class _Effects(Handler):
    """Drops every effect unless `runs`. If it `marks`, plants are refused, or go to `merges`."""

    runs: bool
    marks: bool
    merges: Callable[[Any, Any], Any] | None = None
    lost: str = INVERTED  # Which refusal a plant gets.

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive is sow_p:
            sown = params["sown"]
            return Claim((sown.tag, sown.name, sown.mode), sown, may_hide=True)
        if primitive.name in _PRINTS and not self.runs:
            return Claim(primitive.name, f"`{primitive.name}`", may_hide=True)
        return None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        if primitive is not sow_p:
            return []
        sown = params["sown"]
        outs = (primitive.bind if self.runs else UNHARVESTED[primitive])(*args, **params)
        if not sown.editable or not self.marks:
            return outs
        leaves, ticket = outs[: sown.tree.num_leaves], outs[sown.tree.num_leaves :]
        lost = "" if self.merges else self.lost
        marked = echo_p.bind(blank_ticket(leaves), *leaves, sown=sown, recipe=Value(), lost=lost)
        return [*(map(self.merges, leaves, marked) if self.merges else marked), *ticket]


_MUTE = _Effects(runs=False, marks=False)


def muted(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr without its sows and prints."""
    return transform(_jax.close(jaxpr), _MUTE)


def quietly(f: Callable[..., Any], *args: Any) -> Any:
    """Calls `f` without its sows and prints, which run at another time. Plants are refused."""
    return handled(_Effects(runs=False, marks=True), f, *args)


def merging(merge: Callable[[Any, Any], Any], f: Callable[..., Any], *args: Any) -> Any:
    """As `quietly`, but a site gives `merge(value, edited)`, edited as its first execution is."""
    return handled(_Effects(runs=False, marks=True, merges=merge), f, *args)


def belatedly(f: Callable[..., Any], *args: Any, lost: str = INVERTED) -> Any:
    """Calls `f` with its sows and prints, but refuses plants, which the plan would not see."""
    return handled(_Effects(runs=True, marks=True, lost=lost), f, *args)


def effect_names(eqn: Any) -> list[Any]:
    """The sites and prints in an equation."""
    if not eqn.effects:
        return []
    survey = survey_equation(_MUTE, eqn.primitive, eqn.params, [v.aval for v in eqn.invars])
    return [key for key in survey if key is not None]


def site_names(eqn: Any) -> list[str]:
    return [name[1].path for name in effect_names(eqn) if name not in _PRINTS]


def must_wait(graph: Graph) -> set[Op]:
    """The operations whose effects must run in program order: those that share a site's name,
    and loops that keep only their last write, or that have no rows to write in reverse.
    """
    names = {op: set(effect_names(op.origin.eqn)) - set(_PRINTS) for op in graph.effects}
    counts = collections.Counter(name for own in names.values() for name in own)
    return {
        op
        for op, own in names.items()
        for name in own
        if counts[name] > 1 or op.name == "while" or (op.name == "scan" and name[2] != "append")
    }
