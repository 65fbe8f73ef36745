"""Keeps the executions in a scan that was cut stackable, for a harvest of either half.

The scan is now in pieces, whose rows a harvest concatenates. That needs two changes, which are
made only under a harvest:

- A reversed piece runs forwards over reversed rows, so that all rows are in the order they run.
- If the cut parts one step's executions of a site, that step's row is shorter than the others. The
  pieces then become Python loops, which add no append axis.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import Primitive

from .. import _jax
from .._interpreter import Claim, Handler, survey_jaxpr
from .._jax import Aval, Jaxpr, Params
from .._program import (
    RAGGED,
    SPLIT,
    Program,
    Scan,
    Substitution,
    as_call,
    bind,
    bodies_of,
    higher_order,
    insert,
    unrolled,
)
from .._runtime import Execution, Sown, sow_p

_MOST_UNROLLED = 128  # Each step is compiled.


class Parted:
    """The sites that a cut parts in a scan too long to unroll, which a harvest cannot stack."""

    def __init__(self) -> None:
        self._reasons: dict[Hashable, str] = {}

    def is_ragged(self, loop: Any, before: Jaxpr, after: Jaxpr) -> bool:
        """Whether a loop needs changes so that its sites stack, and can have them."""
        keys, length = _ragged_sites(loop, before, after), loop.params.get("length", 0)
        if length <= _MOST_UNROLLED:
            return bool(keys)
        reason = (
            f"`jh.cut` has left part of a step of the scan at {_jax.user_line(loop)}. Its rows can "
            f"be put on one axis only if the scan has at most {_MOST_UNROLLED} steps, and it has "
            f"{length}. Cut at the last execution in a step, as `step=(i, -1)` does. Or harvest "
            "the whole function with the plant `jh.at[step].set(value)`, or put this site on the "
            "`blocklist`."
        )
        self._reasons.update(dict.fromkeys(keys, reason))
        return False

    def noted(self, sown: Sown) -> Sown:
        """The sow, with what a harvest should say if it cannot stack it."""
        reason = self._reasons.get((sown.tag, sown.name))
        return sown.but(parted=reason) if reason else sown


def _ragged_sites(loop: Any, before: Jaxpr, after: Jaxpr) -> list[Hashable]:
    """The sites with other append axes in one of two parts of a step than in the whole."""
    step = bodies_of(loop)[-1].jaxpr
    whole, *parts = (survey_jaxpr(jaxpr, _Appends()) for jaxpr in (step, before, after))
    return [
        key
        for part in parts
        for key, tally in part.items()
        if key and tally.extent.repeated(1).inner != whole[key].extent.repeated(1).inner
    ]


@dataclasses.dataclass(frozen=True)
class _Appends(Handler):
    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive is not sow_p or (sown := params["sown"]).mode != "append":
            return None
        return Claim((sown.tag, sown.name), Execution(sown, tuple(avals)), may_hide=True)


def stackable(half: Jaxpr) -> Jaxpr:
    """The half, with those changes made to the pieces that are marked."""
    edits = []
    for path, i, eqn in Program(half).equations():
        if isinstance(higher_order(eqn.primitive), Scan) and eqn.effects:
            marks = {entry.name for entry in _jax.name_stack(eqn) if not _jax.is_scope(entry)}
            if RAGGED in marks:
                edits.append(Substitution(path, i, _unrolled))
            elif SPLIT in marks and eqn.params["reverse"]:
                edits.append(Substitution(path, i, _forwards))
    return insert(half, edits) if edits else half


def _unrolled(_: Any, eqn: Any) -> Any:
    return _replaced(eqn, functools.partial(unrolled, eqn.params))


def _forwards(_: Any, eqn: Any) -> Any:
    consts, carried = _jax.scan_counts(eqn.params)

    def flipped(arrays: Sequence[Any], start: int) -> list[Any]:
        return [*arrays[:start], *(lax.rev(x, [0]) for x in arrays[start:])]

    def loop(*args: Any) -> list[Any]:
        params = dict(eqn.params, reverse=False)
        return flipped(bind(eqn.primitive, params, flipped(args, consts + carried)), carried)

    return _replaced(eqn, loop)


def _replaced(eqn: Any, f: Any) -> Any:
    return as_call(eqn, _jax.trace(f, [var.aval for var in eqn.invars]))
