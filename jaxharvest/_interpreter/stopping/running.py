"""Runs an equation as far as its `Stop`. That fills the frame's channels, and gives no results."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive

from ... import _jax
from ..._jax import Aval, Jaxpr, Params
from ..._program import Environment, Scan, ScanSteps, While, source_of
from ..channels import Outputs, as_index, take_row
from ..claims import Survey
from ..derivatives import partial_jvp
from ..handler import Frame
from ..rules.loops import ThreadedScan, while_rule
from ..rules.table import rule_for
from ..rules.visit import Visit
from ..survey import survey_equations
from ..trace import handle, run_equations
from .search import Position, Stop, steps_needed


def run_until(
    stop: Stop,
    frame: Frame,
    survey: Survey,
    primitive: Primitive,
    params: Params,
    avals: Sequence[Aval],
    args: list[Any],
) -> None:
    handle(frame, survey, primitive, params, avals, args, functools.partial(_rule, stop))


@dataclasses.dataclass(frozen=True)
class _WalkUntil:
    """Takes the place of `walk`, so that the usual rules enter a body that stops."""

    equations: int
    inside: Stop | None

    def __call__(self, frame: Frame, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        env, eqns = Environment.of(jaxpr, args), _jax.parts(jaxpr)[0].eqns
        _, surveys = survey_equations(jaxpr, frame.handler)
        whole = self.equations - (self.inside is not None)
        run_equations(frame, env, eqns[:whole], surveys[:whole], handle)
        if self.inside is not None:
            eqn = eqns[whole]
            operands = [v.aval for v in eqn.invars], env.read(eqn.invars)
            with source_of(eqn), eqn.ctx.manager:
                run_until(self.inside, frame, surveys[whole], eqn.primitive, eqn.params, *operands)
        return []


def _rule(stop: Stop, how: Any, visit: Visit, args: list[Any]) -> Sequence[Any]:
    if isinstance(how, While):
        return while_rule(how, visit, args, _steps(stop, visit))
    walk = None if stop.equations is None else _WalkUntil(stop.equations, stop.inside)
    if isinstance(how, Scan):
        return _scan_until(stop, walk, visit, args)
    rule = rule_for(how)
    assert rule is not None
    assert walk is not None
    interpreter, params = (
        visit.interpreter._replace(walk=walk),
        _without_results(visit.params, args),
    )
    return rule(how, visit._replace(interpreter=interpreter, params=params), args)


def _without_results(params: Params, args: Sequence[Any]) -> Params:
    """The parameters of a call or a map whose body returns nothing that could reuse an operand."""
    listed = params.keys() & {"out_shardings", "out_layouts", "out_axes", "out_specs"}
    params = {**params, **dict.fromkeys(listed, ())}
    if donated := params.get("donated_invars"):
        params["donated_invars"] = (False,) * len(donated)
        # An operand that only the rest reads may be what says on which devices to run.
        concrete = [
            x for x in args if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        ]
        if len({frozenset(x.devices()) for x in concrete if x.committed}) == 1:
            params["keep_unused"] = True
    return params


def _steps(stop: Stop, visit: Visit) -> Any:
    """How many steps a loop has to run, or None for all."""
    # Devices that took different numbers of steps would wait for each other's collectives.
    if stop.steps is not None or jax.sharding.get_abstract_mesh().manual_axes:
        return stop.steps
    frame, counts = visit.frame, []
    for key in stop.keys:
        need, (steps, row) = frame.handler.need(frame.consts[key]), frame.cursor(key)
        assert need is not None
        counts.append(steps_needed(Position(need, len(steps)).rows, row, visit.params))
    return _most_of_any_lane(functools.reduce(jnp.maximum, map(as_index, counts)))


@jax.custom_batching.custom_vmap
def _most_of_any_lane(count: Any) -> Any:
    """Lanes take their steps together. Otherwise each would gather its own row of the weights."""
    return count


_most_of_any_lane.def_vmap(lambda _, __, counts: (_most_of_any_lane(counts.max(initial=0)), False))


def _scan_until(stop: Stop, walk: _WalkUntil | None, visit: Visit, args: list[Any]) -> list[Any]:
    scan, length = ThreadedScan(visit, args), visit.params["length"]
    steps = _steps(stop, visit)
    traced = jnp.clip(steps, 1, length) if isinstance(steps, jax.Array) else None
    state, tree = jax.tree.flatten(scan.state)
    last = walk and scan.body(walk).jaxpr
    first = _FirstSteps(scan.params, last, stop.steps or length, len(state))
    cells = jax.tree.unflatten(tree, _run_in_place(first, traced, scan.operands)).cells
    visit.frame.absorb(visit.survey, Outputs(cells, {}, {}))
    return []


class _FirstSteps(NamedTuple):
    """The start of a scan.

    Attributes:
        last: The body of the last step, if that stops early. It returns what is kept.
        most: How many steps are sure to be enough.
        kept: How many arrays are wanted, from the end of the carry.
    """

    params: Params
    last: Jaxpr | None
    most: int
    kept: int

    def finish(self, scan: ScanSteps, carry: Any, done: Any) -> list[Any]:
        if self.last is None:
            return list(carry[len(carry) - self.kept :])
        return _jax.evaluate(self.last, *scan.inputs(carry, done))


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _run_in_place(first: _FirstSteps, steps: Any, operands: list[Any]) -> list[Any]:
    """Reads each row from the whole `xs`, since XLA would copy a slice of them."""
    scan = ScanSteps(first.params, operands, take_row)
    carry, whole = scan.init, (first.most if steps is None else steps) - int(first.last is not None)
    if steps is not None:
        carry = scan.loop(carry, np.int32(0), whole)
    elif whole:
        carry = scan.loop(carry, np.int32(0), np.int32(whole), first.params["unroll"] or True)
    return first.finish(scan, carry, whole)


@functools.partial(_run_in_place.defjvp, symbolic_zeros=True)
def _run_in_place_jvp(first: _FirstSteps, primals: Any, tangents: Any) -> Any:
    dots = [None if type(dot) is SymbolicZero else dot for dot in tangents[1]]
    return partial_jvp(functools.partial(_run_sliced, first), primals[1], dots)


def _run_sliced(first: _FirstSteps, *operands: Any) -> list[Any]:
    """Scans over a slice, since the transpose of reading a row is as large as the whole array."""
    scan = ScanSteps(first.params, operands, take_row)
    carry = scan.init
    if whole := first.most - (first.last is not None):
        start = first.params["length"] - whole if first.params["reverse"] else 0
        sliced = [lax.slice_in_dim(x, start, start + whole) for x in scan.xs]
        outs = lax.scan_p.bind(*scan.consts, *carry, *sliced, **dict(first.params, length=whole))
        carry, _ = scan.parted(outs)
    return first.finish(scan, carry, whole)
