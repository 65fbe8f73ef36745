"""Splits a jaxpr into the executions of its scopes, and marks those that JAX has rewritten.

Each time that a scope is entered, a new object goes on the name stack. So consecutive equations
that share that object are one execution, even if the next execution has the same name.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from .. import _jax
from .._frameworks import LayerCall
from .._host import role_of
from .._jax import Jaxpr
from .._runtime import REHEARSAL, Flaw
from .flaws import BATCHED, CHECKED, DIFFERENTIATED, ENTANGLED, REPLAYED, UNDONE


@dataclasses.dataclass
class ScopeRun:
    """The equations from `start` up to `end`, which share the name stack's `entry`.

    Attributes:
        scope: The scope's name, or None if the entry is that of a transformation.
        skipped: Whether it holds no sites: it is a backward pass, or a framework's trial run.
        flaw: The flaw of all the sites inside it.
        own_flaw: The flaw of the scope's own inputs and outputs.
        layer: The call of a layer that the scope was opened for, if a framework has said so.
        notes: For each role, the index of the equation that notes that value of the layer.
    """

    start: int
    end: int
    entry: Any
    scope: str | None
    skipped: bool = False
    flaw: Flaw | None = None
    own_flaw: Flaw | None = None
    layer: LayerCall | None = None
    notes: dict[str, int] = dataclasses.field(default_factory=dict)


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def runs_of(jaxpr: Jaxpr) -> dict[int, list[ScopeRun]]:
    """The runs that start at each equation, outermost first."""
    eqns = _jax.parts(jaxpr)[0].eqns
    starts: dict[int, list[ScopeRun]] = {}
    forward = collections.defaultdict[int, list[ScopeRun]](list)  # Under a derivative, by entry.
    derivatives: list[tuple[ScopeRun, int]] = []
    transposed: set[int] = set()
    running: list[ScopeRun] = []
    previous = None
    for i, stack in enumerate([*map(_jax.name_stack, eqns), ()]):
        if stack is previous:
            _file_note(eqns, i, running)
            continue
        shared, previous = 0, stack
        for entry, run in zip(stack, running, strict=False):
            if entry is not run.entry:
                break
            shared += 1
        for run in running[shared:]:
            run.end = i
        del running[shared:]
        for entry in stack[shared:]:
            transform = None if _jax.is_scope(entry) else entry.name
            skipped = transform in ("transpose", REHEARSAL) or bool(running and running[-1].skipped)
            run = ScopeRun(i, i, entry, None if transform else entry.name, skipped)
            if isinstance(entry, LayerCall) and running:
                running[-1].layer = entry
            elif transform == "jvp" and skipped:
                transposed.add(id(entry))
            elif transform == "jvp":
                run.flaw = DIFFERENTIATED
                derivatives.append((run, id(entry)))
            elif transform in ("checkify", "undone"):
                run.flaw = CHECKED if transform == "checkify" else UNDONE
            elif transform == "vmap":
                run.flaw = None if running and running[-1].entry.name == "hooked" else BATCHED
            elif derivatives and not skipped and any(r.flaw is DIFFERENTIATED for r in running):
                forward[id(entry)].append(run)
            running.append(run)
            starts.setdefault(i, []).append(run)
        _file_note(eqns, i, running)

    for run, entry in derivatives:
        if entry not in transposed:  # In forward mode, tangents are computed in the same scopes.
            run.flaw = ENTANGLED
    for runs in forward.values():
        for run in runs if len(runs) > 1 else ():  # `linearize` enters it again for tangents.
            run.flaw = ENTANGLED
    for runs in starts.values():
        for run in runs:
            if run.scope and not run.skipped and _is_replayed(eqns[run.start : run.end]):
                run.own_flaw = REPLAYED
    return starts


def _file_note(eqns: Sequence[Any], i: int, running: Sequence[ScopeRun]) -> None:
    """If this equation is a note, tells the layer directly around it."""
    if len(running) > 1 and running[-2].layer and (role := role_of(eqns[i])):
        running[-2].notes[role] = i


def _is_replayed(eqns: Sequence[Any]) -> bool:
    """Whether one jaxpr was evaluated several times in a row, which repeats its scope objects."""
    first, count = eqns[0], len(eqns)
    if "," in _jax.name_stack(first)[-1].name:  # An einsum may repeat a product by itself.
        return False
    return any(
        all(map(_are_copies, eqns, eqns[period:]))
        for period in range(1, count // 2 + 1)
        if count % period == 0 and _are_copies(first, eqns[period])
    )


def _are_copies(a: Any, b: Any) -> bool:
    one, other = a.source_info, b.source_info
    return (
        one.traceback is other.traceback
        and one.name_stack is not other.name_stack  # Code that runs for the first time shares one.
        and a.primitive is b.primitive
        and [v.aval for v in a.invars] == [v.aval for v in b.invars]
        and (bool(list(_jax.jaxprs_in(a.params))) or a.params == b.params)
    )
