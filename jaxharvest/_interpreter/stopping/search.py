"""Finds the last point of an equation that a handler or an effect needs, without running it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Primitive

from ... import _jax
from ..._jax import Aval, Jaxpr, Params
from ..._program import (
    Checkpoint,
    Expansion,
    PlainCall,
    Scan,
    ShardMap,
    Vmap,
    While,
    higher_order,
    inner_jaxprs,
)
from ..claims import Key, Need, RowRange, Survey
from ..extent import Size
from ..handler import Handler
from ..survey import survey_equations


class Stop(NamedTuple):
    """Where an equation with a body stops. In the place of a `Stop`, None means at its end.

    Attributes:
        equations: How many of the body's equations run, in the last step if it is a loop. None if
            all do.
        inside: Where the last of those stops.
        keys: Those whose needs decide how many steps a loop runs.
        steps: That number, or None if the running program computes it.
    """

    equations: int | None = None
    inside: "Stop | None" = None
    keys: tuple[Key, ...] = ()
    steps: int | None = None

    def for_any_steps(self) -> "Stop":
        """The same with no fixed numbers of steps, so that one compilation serves every index."""
        return self._replace(inside=self.inside and self.inside.for_any_steps(), steps=None)


class Position(NamedTuple):
    """What is needed of a key, and the layout axis and row that it has reached, if known."""

    need: Need
    axis: int = 0
    row: Size = None

    @property
    def rows(self) -> RowRange:
        return self.need[self.axis] if self.axis < len(self.need) else RowRange()

    def is_needed_within(self, rows: Size) -> bool:
        """Whether any of the next `rows` may be needed. There are none to choose from if None."""
        first, last = self.rows
        if not (self.need and _are_known(first, last, self.row)):
            return True
        return self.row <= last and not (_are_known(rows) and self.row + rows <= first)

    def after(self, rows: Size) -> "Position":
        return self._replace(row=self.row + rows if _are_known(self.row, rows) else None)


Positions = Mapping[Key, Position]


def needed_in(survey: Survey, positions: Positions) -> Positions:
    """The positions of the keys that the code with this survey may be needed for."""
    return {
        key: at
        for key, tally in survey.items()
        if (at := positions.get(key)) and at.is_needed_within(tally.extent.rows)
    }


def steps_needed(rows: RowRange, start: Any, params: Params) -> Any:
    """How many steps cover these rows, in a loop whose lowest row is `start`. It may be traced."""
    return start + params["length"] - rows.first if params.get("reverse") else rows.last - start + 1


def find_stop(
    handler: Handler, primitive: Primitive, params: Params, avals: Sequence[Aval], needed: Positions
) -> Stop | None:
    """Where an equation can stop, if it is `needed` for these keys."""
    match how := higher_order(primitive):
        case PlainCall() | Checkpoint() | Vmap() | ShardMap():
            return _in_body(handler, params[how.param], needed)
        case Expansion():
            return _in_body(handler, how.jaxpr(primitive, params, avals), needed)
        case Scan() | While():
            return _in_loop(handler, how, params, needed)
    return None


def _in_body(handler: Handler, jaxpr: Jaxpr, positions: Positions) -> Stop | None:
    eqns, surveys = _jax.parts(jaxpr)[0].eqns, survey_equations(jaxpr, handler)[1]
    count, positions = _count_to_last_effect(jaxpr, handler), dict(positions)
    last: Positions = {}
    for i, survey in enumerate(surveys):
        if (needed := needed_in(survey, positions)) and i + 1 >= count:
            count, last = i + 1, needed
        for key in survey.keys() & positions.keys():
            positions[key] = positions[key].after(survey[key].extent.rows)
    inside = None
    if last:
        eqn = eqns[count - 1]
        inside = find_stop(handler, eqn.primitive, eqn.params, [v.aval for v in eqn.invars], last)
    return Stop(count, inside) if inside or count < len(eqns) else None


def _in_loop(handler: Handler, how: Scan | While, params: Params, needed: Positions) -> Stop | None:
    length = params.get("length", RowRange().last)
    if not (needed and all(at.need for at in needed.values()) and _are_known(length) and length):
        return None
    if any(has_effects(body, handler) for body in _jax.jaxprs_in(params)):
        return None
    steps, in_last = None, needed
    if all(_are_known(*at.rows, at.row) for at in needed.values()):
        counts = {
            key: min(steps_needed(at.rows, at.row, params), length) for key, at in needed.items()
        }
        steps = max(counts.values())
        in_last = {key: at for key, at in needed.items() if counts[key] == steps}
    last_step = None
    if isinstance(how, Scan):
        starts = {key: Position(at.need, at.axis + 1, 0) for key, at in in_last.items()}
        last_step = _in_body(handler, params[how.param], starts)
    return (last_step or Stop())._replace(keys=tuple(needed), steps=steps)


def has_effects(jaxpr: Jaxpr, handler: Handler) -> bool:
    """Whether it has any but those of the handler's own claims."""
    return _count_to_last_effect(jaxpr, handler) > 0


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def _count_to_last_effect(jaxpr: Jaxpr, handler: Handler) -> int:
    def acts(eqn: Any, survey: Survey) -> bool:
        if survey and handler.claim(eqn.primitive, eqn.params, [v.aval for v in eqn.invars]):
            return False
        # A `jit` does not declare what it does to a `Ref` that it closes over.
        bodies = inner_jaxprs(eqn) if higher_order(eqn.primitive) else []
        if any(has_effects(body, handler) for body in bodies):
            return True
        return not (_jax.is_pure(eqn) or (survey and bodies))

    pairs = zip(_jax.parts(jaxpr)[0].eqns, survey_equations(jaxpr, handler)[1], strict=True)
    return max((count for count, pair in enumerate(pairs, 1) if acts(*pair)), default=0)


def _are_known(*numbers: Any) -> bool:
    return all(isinstance(number, int) for number in numbers)
