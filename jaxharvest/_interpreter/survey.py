"""Finds the claims of a handler in a program, and how often each runs, without running anything.

A survey comes before a body is entered, so that every channel exists by then and each body is
traced once. Surveys of jaxprs are cached.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.core import Jaxpr as OpenJaxpr
from jax.sharding import AxisType

from .. import _jax, _program
from .._base import UnsupportedError
from .._jax import Aval, Jaxpr, Params
from .claims import VISIT, Key, Lane, Survey, Tally, Use
from .extent import NEVER, Extent, Size, once
from .handler import Handler


def survey_equation(
    handler: Handler, primitive: Primitive, params: Params, avals: Sequence[Aval]
) -> Survey:
    if claim := handler.claim(primitive, params, avals):
        use = Use(claim.info, claim.writes, claim.may_hide)
        return {claim.key: Tally(once(claim.kind), (use,))}
    match how := _program.higher_order(primitive):
        case None | _program.SealedCall():
            bodies = [survey_jaxpr(jaxpr, handler) for jaxpr in jaxprs_in(params.values())]
            return _hidden(primitive, in_sequence(bodies)) if bodies else {}
        case _program.Call():
            return survey_jaxpr(how.jaxpr(primitive, params, len(avals)), handler)
        case _program.CustomCall():
            if not handler.policy.enters_jax_functions and how.is_jax_function(params):
                return {}
            # Its derivative rule may hold claims that its body does not.
            fallback = VISIT if handler.policy.stateless else {}
            return survey_jaxpr(params[how.param], handler) or fallback
        case _program.LinearSolve():
            return _survey_solve(handler, primitive, params)
        case _program.Cond():
            return as_branches([survey_jaxpr(branch, handler) for branch in params["branches"]])
        case _program.Scan():
            step = survey_jaxpr(params[how.param], handler)
            return in_loop(step, params["length"], params["reverse"])
        case _program.While():
            return in_loop(survey_while_step(handler, params), None)
        case _program.Vmap():  # Even one without claims is entered, so that none stays deferred.
            return in_map(survey_jaxpr(params[how.param], handler), [params["lane"]]) or VISIT
        case _program.ShardMap():
            return in_map(survey_jaxpr(params[how.param], handler), device_lanes(params))
        case _program.Expansion():
            return survey_jaxpr(how.jaxpr(primitive, params, avals), handler)
    return _survey_hi(handler, primitive, params)


def survey_while_step(handler: Handler, params: Params) -> Survey:
    """One step of a `while` is its condition, then its body, which the last step skips."""
    test, body = (survey_jaxpr(params[name], handler) for name in ("cond_jaxpr", "body_jaxpr"))
    skippable = as_branches([{key: body[key] for key in body if key in test}, {}])
    return in_sequence([test, {**body, **skippable}])


def device_lanes(params: Params) -> tuple[Lane, ...]:
    """The mesh axes that a `shard_map` makes manual."""
    mesh = params["mesh"]
    return tuple(
        Lane(
            size=mesh.shape[name],
            name=name,
            sharded_on=name if kind == AxisType.Explicit else None,
            mesh=mesh,
            check_vma=params["check_vma"],
        )
        for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True)
        if name in params["newly_manual_axes"]
    )


def _survey_hi(handler: Handler, primitive: Primitive, params: Params) -> Survey:
    kind = _jax.hi_primitive_kind(params)
    if kind is None and not handler.policy.enters_jax_functions:
        return {}
    survey = survey_jaxpr(_jax.expand_hi_primitive(primitive, params), handler)
    if flag := _program.FLAGS.get(kind or ""):
        refuse_inside(survey, f"the implementation that the flag `{flag}` selects")
    return survey if any(tally.uses for tally in survey.values()) else {}


def _survey_solve(handler: Handler, primitive: Primitive, params: Params) -> Survey:
    """Only `solve` runs. Claims that may hide, such as echoes, count in the other jaxprs too."""
    solve = survey_jaxpr(params["jaxprs"].solve, handler)
    every = in_sequence(survey_jaxpr(jaxpr, handler) for jaxpr in jaxprs_in(params["jaxprs"]))
    if handler.policy.stateless:
        return {key: solve.get(key, Tally())._replace(uses=t.uses) for key, t in every.items()}
    may_hide = {key: t for key, t in every.items() if all(use.may_hide for use in t.uses)}
    running = {key: tally for key, tally in solve.items() if key not in may_hide}
    return {**running, **_hidden(primitive, may_hide)}


def _hidden(primitive: Primitive, hidden: Survey) -> Survey:
    """Claims in a primitive that no rule enters are refused, unless they may be left alone."""
    for key, (_, uses) in hidden.items():
        if not all(use.may_hide for use in uses):
            hint = _program.registering_hint(primitive.name)
            refuse_inside({key: hidden[key]}, f"`{primitive.name}`", hint)
    return {
        key: Tally(NEVER, tuple(use._replace(hidden_in=primitive.name) for use in uses))
        for key, (_, uses) in hidden.items()
        if uses
    }


def jaxprs_in(values: Iterable[Any]) -> Iterator[Jaxpr]:
    """The jaxprs among an equation's parameters, also in nested tuples."""
    for value in values:
        if isinstance(value, (OpenJaxpr, ClosedJaxpr)):
            yield value
        elif isinstance(value, (tuple, list)) and value:
            yield from jaxprs_in(value)


def refuse_inside(survey: Survey, construct: str, hint: str = "") -> None:
    """Raises if there is a claim in a construct that has no rule."""
    for tally in survey.values():
        for use in tally.uses:
            raise UnsupportedError(
                f"{use.info} is inside {construct}, which jaxharvest cannot enter. "
                f"Move it outside, to where the value goes in or comes out.{hint}"
            )


def first_claim(survey: Survey) -> Any:
    """The `info` of a claim, for an error to print."""
    return next(use.info for tally in survey.values() for use in tally.uses)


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
