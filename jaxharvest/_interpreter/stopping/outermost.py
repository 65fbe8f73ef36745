"""Ways to handle the outermost equations of a program, which stop as early as they may."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive

from ... import _jax
from ..._jax import Aval, Jaxpr, Params
from ..._program import Call, Checkpoint, Jit, equations_in, higher_order
from ..channels import extents_of
from ..claims import Survey
from ..handler import Frame
from ..rules.calls import call_rule
from ..rules.visit import Visit
from ..trace import handle, walk
from .abridged import abridged_call
from .running import run_until
from .search import Position, Positions, Stop, find_stop, has_effects, needed_in

_Equation = tuple[Survey, Primitive, Params, Sequence[Aval]]


class Finished(BaseException):
    """Leaves a function whose results are unwanted, once the frame has all that it needs."""


def handle_abridged(
    frame: Frame,
    survey: Survey,
    primitive: Primitive,
    params: Params,
    avals: Sequence[Aval],
    args: list[Any],
) -> Sequence[Any]:
    """Like `handle`, in a program that is being traced. It stops if its results stay unused."""
    equation = survey, primitive, params, avals
    if frame.handler.claim(primitive, params, avals):
        return handle(frame, *equation, args)
    if not (needed := _needed(frame, survey)):
        cells = dict(frame.cells)
        outs = handle(frame, *equation, args)
        frame.cells = cells  # They have not changed, and this way they do not depend on it.
        return outs
    if _has_loops(survey) and (stop := find_stop(frame.handler, primitive, params, avals, needed)):
        return _abridge(frame, equation, args, stop, has_results=True)
    return handle(frame, *equation, args)


def handle_last(
    frame: Frame,
    survey: Survey,
    primitive: Primitive,
    params: Params,
    avals: Sequence[Aval],
    args: list[Any],
) -> NoReturn:
    """For a function that is one call, whose results are unwanted. It raises `Finished`."""
    equation, needed = (survey, primitive, params, avals), _needed(frame, survey)
    if not _has_loops(survey):  # Or each index would be compiled by itself.
        needed = {key: at._replace(row=None) for key, at in needed.items()}
    if not (stop := find_stop(frame.handler, primitive, params, avals, needed)):
        handle(frame, *equation, args)
    elif _jax.is_untransformed():
        run_until(stop.for_any_steps(), frame, *equation, args)
    else:
        _abridge(frame, equation, args, stop, has_results=False)
    raise Finished


def handle_last_if_free(
    frame: Frame, survey: Survey, primitive: Primitive, params: Params, *rest: Any
) -> Sequence[Any]:
    """Like `handle_last`, for a `jit` that `can_drop_results`. Any other runs whole."""
    if isinstance(higher_order(primitive), Jit) and can_drop_results(params):
        handle_last(frame, survey, primitive, params, *rest)
    return handle(frame, survey, primitive, params, *rest)


def can_drop_results(params: Params) -> bool:
    """Whether a `jit` whose results nobody reads can leave them out, and change nothing else.

    They may reuse a donated array, name the devices, or pass through a check that raises.
    """
    is_tied = any(params["donated_invars"]) or _jax.places_arrays(params)
    return not (is_tied or _calls_back(params["jaxpr"]))


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def _calls_back(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name == "pure_callback" for eqn in equations_in(jaxpr))


def _has_loops(survey: Survey) -> bool:
    return any(tally.extent.looped for tally in survey.values())


def _needed(frame: Frame, survey: Survey) -> Positions:
    positions = {
        key: Position(need, 0, frame.cursor(key).row if need else None)
        for key in survey
        if (need := frame.handler.need(frame.consts.get(key))) is not None
    }
    return needed_in(survey, positions)


def _abridge(
    frame: Frame, equation: _Equation, args: list[Any], stop: Stop, has_results: bool
) -> Sequence[Any]:
    survey, primitive, params, avals = equation
    is_plain = all(type(aval) is jax.core.ShapedArray for aval in avals)
    if not is_plain or any(has_effects(body, frame.handler) for body in _jax.jaxprs_in(params)):
        # Its effects must be in only one body. A call may still hold a loop that has none.
        is_call = isinstance(higher_order(primitive), Jit | Checkpoint)
        return handle(frame, *equation, args, _enter_call if is_call else None)
    operands, in_tree = jax.tree.flatten((args, frame.inputs(survey)))
    complete = {key for key in survey if frame.handler.need(frame.consts.get(key)) == ()}
    out_trees = []

    def run(how: Callable[..., Any], is_whole: bool, *operands: Any) -> list[Any]:
        args, inputs = jax.tree.unflatten(in_tree, operands)
        inner = Frame(frame.context, inputs)
        results, outputs = how(inner, *equation, args), inner.outputs(extents_of(survey))
        # A loop that stops has not counted all its rows.
        counted = OrderedDict((key, n) for key, n in outputs.rows.items() if key in complete)
        others = (results, outputs.rows) if is_whole and has_results else ([], {})
        leaves, tree = jax.tree.flatten((others, outputs._replace(rows=counted)))
        out_trees.append(tree)
        return leaves

    whole = functools.partial(run, handle, True)
    short = functools.partial(run, functools.partial(run_until, stop), False)
    outs = abridged_call(whole, short, operands)
    (results, rows), outputs = jax.tree.unflatten(out_trees[0], outs)
    frame.absorb(survey, outputs._replace(rows={**rows, **outputs.rows}))
    return results


_WALK_ABRIDGED = functools.partial(walk, how=handle_abridged)


def _enter_call(how: Call, visit: Visit, args: list[Any]) -> Sequence[Any]:
    interpreter = visit.interpreter._replace(walk=_WALK_ABRIDGED)
    return call_rule(how, visit._replace(interpreter=interpreter), args)
