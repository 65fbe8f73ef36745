"""Splits a jaxpr into the executions of its scopes, and says which of them can be trusted.

Each entry into a scope puts a new object on the name stack. So a run of equations that share one
is an execution, also where the next has the same name.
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

_INSIDE = "Put `tap` inside the derivative, as in `jax.grad(jh.tap(f))`."

DIFFERENTIATED = Flaw(
    "read",
    "it is under a derivative inside the tapped function, which was taken before the site was "
    f"made. So it can be reaped, but has no plant or gradient. {_INSIDE}",
)
ENTANGLED = Flaw(
    "nothing",
    "it is under a derivative inside the tapped function, where its value cannot be told from "
    f"its tangents or residuals. {_INSIDE} Or leave the site out.",
)
CHECKED = Flaw(
    "nothing",
    "it is under `checkify` inside the tapped function, where its value cannot be told from the "
    "state of the checks. Put `tap` inside, as in `checkify(jh.tap(f))`, or leave the site out.",
)
UNDONE = Flaw(
    "nothing",
    "it is in a function that is inverted inside the tapped one, where its value cannot be told "
    "from its log-determinant or its inverse. Put `tap` inside, as in "
    "`jh.call_and_ldj(jh.tap(f))`, or leave the site out.",
)
BATCHED = Flaw(
    "nothing",
    "it is under a `vmap` that JAX had applied before `tap` saw it, so it is unclear which axis "
    "holds the lanes. Put `tap` inside, as in `jax.vmap(jh.tap(f))`, or leave the site out.",
)
REPLAYED = Flaw(
    "nothing",
    "it holds one jaxpr that is evaluated several times in a row, so it is unclear whether these "
    "are one execution or several. Wrap that jaxpr's function in `jax.jit`, or leave the site out.",
)


@dataclasses.dataclass
class Run:
    """The equations from `start` up to `end`, which share an entry of the name stack.

    Attributes:
        entry: That entry.
        scope: The scope's name, or None for a transformation.
        skipped: Whether it holds no sites: it is a backward pass, or a framework's rehearsal.
        flaw: That of all the sites in it.
        own_flaw: That of the scope's own inputs and outputs.
        layer: The call that the scope was opened for, if a framework has said.
        notes: The index of each note of that call, by its role.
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
def runs_of(jaxpr: Jaxpr) -> dict[int, list[Run]]:
    """The runs that start at each equation, outermost first."""
    eqns = _jax.parts(jaxpr)[0].eqns
    starts: dict[int, list[Run]] = {}
    forward: dict[int, list[Run]] = collections.defaultdict(list)  # Under a derivative, by entry.
    derivatives: list[tuple[Run, int]] = []
    transposed: set[int] = set()
    running: list[Run] = []
    previous = None
    for i, stack in enumerate([*map(_jax.name_stack, eqns), ()]):
        if stack is previous:
            _file_note(eqns, i, running)
            continue
        shared, previous = 0, stack
        while shared < min(len(stack), len(running)) and stack[shared] is running[shared].entry:
            shared += 1
        for run in running[shared:]:
            run.end = i
        del running[shared:]
        for entry in stack[shared:]:
            transform = None if _jax.is_scope(entry) else entry.name
            skipped = transform in ("transpose", REHEARSAL) or any(r.skipped for r in running)
            run = Run(i, i, entry, None if transform else entry.name, skipped)
            if isinstance(entry, LayerCall) and running:
                running[-1].layer = entry
            elif transform == "jvp" and skipped:
                transposed.add(id(entry))
            elif transform == "jvp":
                run.flaw = DIFFERENTIATED
                derivatives.append((run, id(entry)))
            elif transform == "checkify":
                run.flaw = CHECKED
            elif transform == "undone":
                run.flaw = UNDONE
            elif transform == "vmap":
                run.flaw = None if running and running[-1].entry.name == "hooked" else BATCHED
            elif not skipped and any(r.flaw is DIFFERENTIATED for r in running):
                forward[id(entry)].append(run)
            running.append(run)
            starts.setdefault(i, []).append(run)
        _file_note(eqns, i, running)

    for run, entry in derivatives:
        if entry not in transposed:  # In forward mode, tangents are computed in the same scopes.
            run.flaw = ENTANGLED
    for runs in forward.values():
        for run in runs if len(runs) > 1 else ():  # So they are where `linearize` is applied.
            run.flaw = ENTANGLED
    for runs in starts.values():
        for run in runs:
            if run.scope and not run.skipped and _is_replayed(eqns[run.start : run.end]):
                run.own_flaw = REPLAYED
    return starts


def _file_note(eqns: Sequence[Any], i: int, running: Sequence[Run]) -> None:
    if len(running) > 1 and running[-2].layer and (role := role_of(eqns[i])):
        running[-2].notes[role] = i


def _is_replayed(eqns: Sequence[Any]) -> bool:
    """Whether they repeat the same equations of another jaxpr, and so kept their scope objects."""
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
