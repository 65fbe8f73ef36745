"""Finds out what a handler will meet in a program, without tracing anything."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.core import Jaxpr as OpenJaxpr

from .. import _jax
from .._base import UnsupportedError
from .._jax import Aval, Jaxpr, Params
from .claims import Key, Lane, Survey, Tally, Use
from .extent import NEVER, Extent, Size, once
from .handler import Frame, Handler


class Rule(NamedTuple):
    """How the interpreter gets through a primitive that holds jaxprs, for every handler."""

    survey: Callable[[Handler, Primitive, Params], Survey]
    run: Callable[[Frame, Survey, Primitive, Params, list[Any]], Sequence[Any]]


# By name, since JAX moves and renames the objects more often.
RULES: dict[str, Rule] = {}


def survey_equation(
    handler: Handler, primitive: Primitive, params: Params, avals: Sequence[Aval]
) -> Survey:
    if claim := handler.claim(primitive, params, avals):
        return {
            claim.key: Tally(once(claim.kind), (Use(claim.info, claim.writes, claim.may_hide),))
        }
    if rule := RULES.get(primitive.name):
        return rule.survey(handler, primitive, params)
    bodies = [survey_jaxpr(jaxpr, handler) for jaxpr in jaxprs_in(params.values())]
    return _hidden(primitive, in_sequence(bodies)) if bodies else {}


def _hidden(primitive: Primitive, hidden: Survey) -> Survey:
    for key, (_, uses) in hidden.items():
        if not all(use.may_hide for use in uses):
            refuse_inside({key: hidden[key]}, f"`{primitive.name}`")
    return {
        key: Tally(NEVER, tuple(use._replace(hidden_in=primitive.name) for use in uses))
        for key, (_, uses) in hidden.items()
        if uses
    }


def jaxprs_in(values: Iterable[Any]) -> Iterator[Jaxpr]:
    """Effects do not show every claim: some primitives hide those of their bodies."""
    for value in values:
        if isinstance(value, (OpenJaxpr, ClosedJaxpr)):
            yield value
        elif isinstance(value, (tuple, list)) and value:
            yield from jaxprs_in(value)


def refuse_inside(survey: Survey, construct: str) -> None:
    """Raises if there is a claim in a construct that has no rule."""
    for tally in survey.values():
        for use in tally.uses:
            raise UnsupportedError(
                f"{use.info} is inside {construct}, which jaxharvest cannot enter. "
                "Sow the value before it goes in, or after it comes out."
            )


def survey_jaxpr(jaxpr: Jaxpr, handler: Handler) -> Survey:
    return survey_equations(jaxpr, handler)[0]


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def survey_equations(jaxpr: Jaxpr, handler: Handler) -> tuple[Survey, list[Survey]]:
    """Returns the survey of a jaxpr, and of each of its equations."""
    surveys = [
        survey_equation(handler, eqn.primitive, eqn.params, [v.aval for v in eqn.invars])
        for eqn in _jax.parts(jaxpr)[0].eqns
    ]
    return in_sequence(surveys), surveys


def in_sequence(surveys: Iterable[Survey]) -> Survey:
    extents: dict[Key, Extent] = {}
    uses: dict[Key, dict[Use, None]] = {}
    for survey in surveys:
        for key, tally in survey.items():
            extents[key] = extents.get(key, NEVER).then(tally.extent)
            uses.setdefault(key, {}).update(dict.fromkeys(tally.uses))
    return {key: Tally(extent, tuple(uses[key])) for key, extent in extents.items()}


def as_branches(surveys: Sequence[Survey]) -> Survey:
    def either(key: Key) -> Extent:
        first, *others = (survey.get(key, Tally()).extent for survey in surveys)
        for extent in others:
            first = first.either(extent)
        return first

    return {key: Tally(either(key), tally.uses) for key, tally in in_sequence(surveys).items()}


def in_loop(body: Survey, length: Size, reverse: bool = False) -> Survey:
    def inside(use: Use, extent: Extent) -> Use:
        depth = use.depth if extent.single else use.depth + 1
        return use._replace(depth=depth, unbounded=use.unbounded or length is None)

    return {
        key: Tally(extent.repeated(length, reverse), tuple(inside(use, extent) for use in uses))
        for key, (extent, uses) in body.items()
    }


def in_map(body: Survey, lanes: Sequence[Lane]) -> Survey:
    for lane in reversed(lanes):
        body = {
            key: Tally(
                extent.mapped(lane.size), tuple(u._replace(lanes=(lane, *u.lanes)) for u in uses)
            )
            for key, (extent, uses) in body.items()
        }
    return body
