"""The rules for `scan` and `while`.

Consts become constants of the loop, cells join its carry, and a `scan` takes feeds as further `xs`
and gives logs as further `ys`.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._jax import Jaxpr
from ..channels import Cursor, Extents, Feed, Inputs, Outputs, as_index, extents_of
from ..claims import Key, Survey
from ..handler import Context, Frame
from ..rewriting import RewrittenBody, in_avals, rewrite
from ..survey import survey_jaxpr, survey_while_step
from .visit import ChannelCall, Interpreter, Visit, Walk


class _Carried(NamedTuple):
    """What a loop carries besides its own carry. It counts steps only if a cursor needs them."""

    step: Any
    cells: Mapping[Key, Any]

    def next(self, frame: Frame, by: int = 1) -> "_Carried":
        step = None if self.step is None else lax.add(self.step, np.int32(by))
        return _Carried(step, OrderedDict(frame.cells))


def _enter(frame: Frame, survey: Survey, first_step: Any) -> tuple[Inputs, _Carried]:
    """Splits the channels into what every step shares and what is carried."""
    inputs = frame.inputs(survey)
    feeds = OrderedDict((key, _shared_rows(feed)) for key, feed in inputs.feeds.items())
    step = as_index(first_step) if inputs.cursors else None
    return inputs._replace(feeds=feeds, cells={}), _Carried(step, inputs.cells)


def _shared_rows(feed: Feed) -> Feed:
    """The arrays that serve every step, with None for those that are scanned over."""
    if not feed.depth:
        return feed
    return Feed([a.squeeze(0) if a.shape[0] == 1 else None for a in feed.arrays], feed.depth - 1)


class _LoopContext(NamedTuple):
    """What the bodies of a loop are traced for. `extents` are those of one step."""

    interpreter: Interpreter
    context: Context
    extents: Extents

    def frame(self, shared: Inputs, state: _Carried) -> Frame:
        """The frame of one step."""
        cursors = {
            key: Cursor((*at.steps, lax.add(at.row, state.step)), None if extent.single else 0)
            for key, extent in self.extents
            if (at := shared.cursors.get(key)) is not None
        }
        return Frame(self.context, shared._replace(cells=state.cells, cursors=cursors))


class ThreadedScan:
    """A scan with the channels among its operands.

    Attributes:
        state: What it carries after its own carry, at the start.
        step: Its body, and `params` the parameters that hold it.
    """

    def __init__(self, visit: Visit, args: list[Any]) -> None:
        self._visit, frame, params = visit, visit.frame, visit.params
        length = params["length"]
        shared, self.state = _enter(frame, visit.survey, length - 1 if params["reverse"] else 0)
        fed = [
            _rows(array, frame.cursor(key).row, length)
            for key, feed in shared.feeds.items()
            for array, common in zip(frame.feeds[key].arrays, feed.arrays, strict=True)
            if common is None
        ]
        counts = _jax.scan_counts(params)
        consts, carry, xs = _split(args, *counts)
        const_avals, carry_avals, x_avals = _split(in_avals(params["jaxpr"]), *counts)
        fed_avals = [jax.extend.core.mapped_aval(length, 0, jax.typeof(array)) for array in fed]
        self._inputs = (const_avals, shared), (carry_avals, self.state), (x_avals, fed_avals)
        self.step = self.body(visit.interpreter.walk)
        consts, carry = jax.tree.leaves((consts, shared)), jax.tree.leaves((carry, self.state))
        self.params = _jax.scan_params(params, self.step.jaxpr, len(consts), len(carry))
        self.operands = [*consts, *carry, *xs, *fed]

    def body(self, walk: Walk) -> RewrittenBody:
        """A step that runs the original body with `walk`."""
        interpreter, frame, _, _, params = self._visit
        extents = extents_of(survey_jaxpr(params["jaxpr"], frame.handler))
        loop = _LoopContext(interpreter._replace(walk=walk), frame.context, extents)
        return rewrite(_scan_body, params["jaxpr"], (loop, params["reverse"]), *self._inputs)


def scan_rule(_: Any, visit: Visit, args: list[Any]) -> Sequence[Any]:
    scan = ThreadedScan(visit, args)
    outs = visit.primitive.bind(*scan.operands, **scan.params)
    (carry, state), (ys, logs) = scan.step.unflatten(outs)
    visit.frame.absorb(visit.survey, Outputs(state.cells, logs, {}))
    return [*carry, *ys]


def _scan_body(
    jaxpr: Jaxpr, static: tuple[_LoopContext, bool], fixed: Any, carried: Any, scanned: Any
) -> Any:
    loop, reverse = static
    (consts, shared), (carry, state), (xs, fed) = fixed, carried, scanned
    rows = iter(fed)
    feeds = {
        key: Feed([next(rows) if a is None else a for a in feed.arrays], feed.depth)
        for key, feed in shared.feeds.items()
    }
    frame = loop.frame(shared._replace(feeds=feeds), state)
    carry, ys = _split(loop.interpreter.walk(frame, jaxpr, [*consts, *carry, *xs]), len(carry))
    logs = OrderedDict((key, frame.log(key, extent.single)) for key, extent in loop.extents)
    return (carry, state.next(frame, -1 if reverse else 1)), (ys, logs)


def _rows(array: Any, start: Any, length: Any) -> Any:
    if array.shape[0] == length:
        return array
    return lax.dynamic_slice_in_dim(array, as_index(start), length)


def while_rule(_: Any, visit: Visit, args: list[Any], most: Any = None) -> Sequence[Any]:
    """With `most`, the loop ends after that many steps at the latest."""
    interpreter, frame, survey, primitive, params = visit
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    test_consts, body_consts, carry = _split(args, params["cond_nconsts"], params["body_nconsts"])
    test_avals, carry_avals = _split(in_avals(test), len(test_consts))
    body_avals = in_avals(body)[: len(body_consts)]
    shared, state = _enter(frame, survey, 0)
    extents = extents_of(survey_while_step(frame.handler, params))
    loop = _LoopContext(interpreter, frame.context, extents)

    # A condition cannot write to the carry, so its cells would be lost. It stays in place, where
    # other handlers expect it, and a silent copy updates them before each step and after the last.
    tested = survey_jaxpr(test, frame.handler)
    replays = any(key in shared.cursors or key in state.cells for key in tested)
    replays |= _masks_lanes(test, state)
    replay_consts, replay_avals = (test_consts, test_avals) if replays else ([], [])
    test_shared = shared if tested else None, None if most is None else as_index(most)

    carried = (carry_avals, state)
    new_test = rewrite(_while_test, test, loop, (test_avals, test_shared), carried)
    fixed = (body_avals, replay_avals, shared)
    new_body = rewrite(_while_body, body, (loop, test if replays else None), fixed, carried)
    operands = [(test_consts, test_shared), (body_consts, replay_consts, shared), (carry, state)]
    test_operands, body_operands, init = map(jax.tree.leaves, operands)
    outs = primitive.bind(
        *test_operands,
        *body_operands,
        *init,
        cond_jaxpr=new_test.jaxpr,
        cond_nconsts=len(test_operands),
        body_jaxpr=new_body.jaxpr,
        body_nconsts=len(body_operands),
    )
    carry, state = new_body.unflatten(outs)
    last = loop.frame(shared, state)
    if replays:
        _replay_test(loop, last, test, [*test_consts, *carry])
    rows = {key: state.step + np.int32(key in tested) for key in shared.cursors}
    frame.absorb(survey, Outputs(OrderedDict(last.cells), {}, OrderedDict(rows)))
    return carry


def _while_test(jaxpr: Jaxpr, loop: _LoopContext, fixed: Any, carried: Any) -> Any:
    (consts, (shared, most)), (carry, state) = fixed, carried
    frame = loop.frame(shared, state) if shared else Frame(loop.context)
    (goes_on,) = loop.interpreter.walk(frame, jaxpr, [*consts, *carry])
    goes_on = goes_on.any() if _masks_lanes(jaxpr, state) else goes_on
    return [goes_on if most is None else goes_on & (state.step < most)]


def _masks_lanes(test: Jaxpr, state: _Carried) -> bool:
    """JAX masks the carry by a batched condition's lanes. Cells lack those axes, so we do it."""
    return bool(test.out_avals[0].ndim and state.cells)


def _while_body(jaxpr: Jaxpr, static: tuple[_LoopContext, Jaxpr], fixed: Any, carried: Any) -> Any:
    (loop, test), (consts, test_consts, shared), (carry, state) = static, fixed, carried
    frame = loop.frame(shared, state)
    frame.cursors = {key: _batched_alike(cursor) for key, cursor in frame.cursors.items()}
    tested = [] if test is None else _replay_test(loop, frame, test, [*test_consts, *carry])
    outs = loop.interpreter.walk(frame, jaxpr, [*consts, *carry])
    if test is not None and _masks_lanes(test, state):
        outs = [where_lanes(tested[0], new, old) for new, old in zip(outs, carry, strict=True)]
    return outs, state.next(frame)


def _batched_alike(cursor: Cursor) -> Cursor:
    """Makes a `vmap` batch either all of a cursor's steps or none.

    JAX batches the body of a `while` first with its counter unbatched, and then with it batched. If
    the counters stayed apart, the innermost of n loops would be batched in 2^n ways.
    """
    if len(cursor.steps) < 3 or any(map(np.ndim, cursor.steps)):
        return cursor
    return cursor._replace(steps=tuple(jnp.stack(cursor.steps)))


def where_lanes(pred: Any, new: Any, old: Any) -> Any:
    """Selects by a predicate that has only the first axes, and keeps the type of `old`."""
    out = lax.select(lax.broadcast_in_dim(pred, old.shape, range(pred.ndim)), new, old)
    return _jax.convert(out, out.dtype, True) if jax.typeof(old).weak_type else out


def _replay_test(loop: _LoopContext, frame: Frame, test: Jaxpr, args: list[Any]) -> list[Any]:
    visit = Visit(loop.interpreter, frame, survey_jaxpr(test, frame.handler), lax.while_p, {})
    call = ChannelCall(visit)
    body = call.body(test)
    again = visit.replayed(body.jaxpr, "the condition of a `while_loop`")
    return call.finish(body, _jax.evaluate(again, *args, *call.operands))


def _split(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Splits off a list of each count, and then the rest."""
    groups, start = [], 0
    for count in counts:
        groups.append(list(items[start : start + count]))
        start += count
    return [*groups, list(items[start:])]
