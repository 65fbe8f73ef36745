"""Inverts an autoregressive span, `y[i] = t(x[i], c(x[:i]))`, in a loop.

The span is torn into a *transformer* `t`, which is planned as if its coefficients were known, and
a *conditioner* `c`, which is only ever evaluated. Each sweep then solves for one more *level* of
elements. If the levels hang on traced masks, they are found and checked when the program runs.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..execution import implicit
from ..execution.matrices import precise
from ..execution.run import Binding, Run, conform
from ..execution.schedule import Plan
from ..facts.constants import evaluating
from ..graph.graph import Op, Var
from ..graph.masks import ALL, NONE, Mask
from ..graph.rule import Obstacle, State, Step, rule_of
from ..planner.plan import plan
from ..rules.bodies import failure
from ..rules.elementwise import Elementwise
from .dependence import Zeros, count_levels, follow, numbered, only, owners
from .pointwise import Pairing
from .span import Span, graph_of, inputs_of, precise_type, shortest_spans

# With no more unknowns than this, one pass finds what each depends on.
_SMALL = 128


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    return _steps(stuck, state, lambda var: False)


def with_solved_masks(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    """Also takes masks that are computed from solved elements. Most of those are mere gates,
    which leave a cycle, so every other solver goes first."""
    # The cache keeps the answers as they are now, for when the program runs.
    return _steps(stuck, state, functools.cache(lambda var: state.known(var) is ALL))


def _steps(
    stuck: list[Op], state: State, known: Callable[[Var], bool]
) -> Iterator[Step | Obstacle]:
    for root, span in shortest_spans(stuck, state):
        if span.is_aligned or any(m.key for m in (span.rows, *span.unknown.values())):
            continue
        span = _with_calls(span, state)
        uses = [op for op in span.ops if span.x in op.ins]
        for starts in [uses, *([op] for op in uses if 1 < len(uses) <= 4)]:
            if (tear := _torn(span, starts)) and (levels := _Levels(tear, known)).are_possible():
                if levels.masks and span.is_residual and "contractive" in root.setting.assume:
                    break  # The masks may well be dropout.
                yield _step(tear, levels)
                break


class _Tear(NamedTuple):
    """The `conditioner` computes the `coefficients`, which the transformer reads first."""

    span: Span
    conditioner: list[Op]
    coefficients: list[Var]
    transformer: Span
    pairing: Pairing

    def operands(self, x: Any, values: Sequence[Any]) -> list[Any]:
        made = self.span.evaluate(x, values, ops=self.conditioner, as_written=True)
        known = dict(zip(self.span.reads, values, strict=True))
        return [made[v] if v in self.coefficients else known[v] for v in self.transformer.reads]


def _with_calls(span: Span, state: State) -> Span:
    """Also reads what the calls in a span take, so that their rules for derivatives can hold."""
    calls = [op.out.shortcut for op in span.ops if op.out.shortcut]
    whole = {var: ALL for call in calls for var in call.ins if state.known(var) is ALL}
    return dataclasses.replace(span, reads=span.reads | whole)


def _torn(span: Span, starts: list[Op]) -> _Tear | None:
    """The transformer is what leads from `starts` to `y` and keeps the elements apart."""
    x, y = span.x, span.y
    up, down = ({x: marks} for marks in numbered(x, span.columns))
    for op in span.ops:
        if op in starts or any(var in up and var is not x for var in op.ins):
            for marks in (up, down):
                follow([op], marks, span.unknown)
            for var in op.outs:
                if var in up and owners(up[var], down[var], x, var) is None:
                    del up[var], down[var]
    if y not in up:
        return None
    span = dataclasses.replace(span, rows=span.rows & Mask.where(up[y] > 0))
    if not (pairing := Pairing.from_marks(span, *(only(m[y], span.rows) for m in (up, down)))):
        return None

    inner, coefficients, wanted = list[Op](), dict[Var, None](), {y}
    for op in reversed(span.ops):
        # With `exp(s)` on its side of the tear, the transformer's log-slope is just `s`.
        simple = isinstance(rule_of(op), Elementwise) and not any(var in up for var in op.ins)
        if own := [var for var in op.outs if var in wanted]:
            if simple or all(var in up for var in own):
                inner.insert(0, op)
                wanted.update(var for var in op.ins if var in span.unknown)
            else:
                coefficients.update(dict.fromkeys(own))
    if not coefficients:
        return None
    conditioner, wanted = list[Op](), set(coefficients)
    for op in reversed(span.ops):
        if not wanted.isdisjoint(op.outs):
            conditioner.insert(0, op)
            wanted.update(op.ins)
    used = {var for op in inner for var in op.ins}
    reads = {var: ALL for var in (*coefficients, *span.reads) if var in used}
    unknown = {var: mask for var, mask in span.unknown.items() if var not in coefficients}
    transformer = dataclasses.replace(span, ops=inner, unknown=unknown, reads=reads)
    if dataclasses.replace(span, ops=[op for op in inner if op.outs[0] in up]).rounds:
        return None
    return _Tear(span, conditioner, list(coefficients), transformer, pairing)


class _Levels:
    """An element's level is the number of sweeps that it must wait for."""

    def __init__(self, tear: _Tear, known: Callable[[Var], bool]) -> None:
        self._tear, self._columns = tear, tear.span.columns.table[..., 0]
        self._zeros = functools.partial(Zeros, known=known)
        self._fixed: np.ndarray | None = None
        self.masks: list[Var] = []

    def _waiting(self, unsolved: Any, support: Any) -> Any:
        span, conditioner, coefficients, transformer, pairing = self._tear
        marks = follow(conditioner, {span.x: unsolved}, span.unknown, support)
        marks = {var: marks[var] for var in coefficients if var in marks}
        waits = follow(transformer.ops, marks, span.unknown, support).get(span.y, np.False_)
        if pairing.owned is not None:
            waits = (waits | np.zeros(span.y.shape, bool)).ravel()[pairing.owned]
        return waits & self._columns

    def _count(self, zeros: Zeros) -> np.ndarray | None:
        waiting = functools.partial(self._waiting, support=functools.cache(zeros))
        with evaluating():
            return count_levels(waiting, self._columns)

    def are_possible(self) -> bool:
        """Whether no element waits for itself, at least if traced masks are all on or all off."""
        zeros = self._zeros()
        self._fixed = self._count(zeros)
        self.masks = list(zeros.masks)
        if not self.masks or self._fixed is not None:
            return self._fixed is not None
        return self._count(self._zeros(dict.fromkeys(self.masks, np.False_))) is not None

    def find(self, run: Run) -> Any:
        if not self.masks:
            return self._fixed
        span = self._tear.span
        masks = {var: jnp.asarray(run.read(var)) for var in self.masks}
        support = functools.cache(self._zeros(masks))
        shape, size = span.x.shape, span.x.size

        def waiting(unsolved: Any) -> Any:
            return jnp.broadcast_to(self._waiting(unsolved.reshape(shape), support), shape).ravel()

        start = jnp.broadcast_to(self._columns, shape).ravel()
        if size <= _SMALL:
            table = jax.vmap(waiting)(jnp.eye(size, dtype=bool))
            waiting = lambda unsolved: (table & unsolved[:, None]).any(0)  # noqa: E731
        first = waiting(start)  # Without a table, this fills the cache outside the loop.

        def step(state: Any) -> Any:
            _, unsolved, levels = state
            return unsolved, waiting(unsolved), levels + unsolved

        start = _jax.vary(start, _jax.varying(first))
        state = (start, first, jnp.zeros_like(first, np.int32))
        _, stuck, levels = lax.while_loop(lambda s: (s[0] != s[1]).any(), step, state)
        run.require(~stuck, f"The masks before {span.last} do not make it autoregressive.")
        return levels.reshape(shape)


def _step(tear: _Tear, levels: _Levels) -> Step | Obstacle:
    span, transformer = tear.span, tear.transformer
    inputs = inputs_of(transformer)
    for var, outer in zip(inputs[1:], transformer.reads, strict=True):
        lifted = outer in tear.coefficients and span.x.dtype.itemsize <= 2
        var.aval = precise_type(var.aval) if lifted else var.aval
    graph = graph_of(lambda x, *values: [transformer(x, values)], inputs, span.last)
    found = plan(graph, [NONE] + [ALL] * len(transformer.reads), [span.rows])
    if found.surplus or not found.solved[0].same(span.columns):
        return failure(span.last, [found], "it is autoregressive, but a step cannot be inverted")
    sweeps = _Sweeps(tear, levels, found)
    step = span.step(sweeps.solve, sweeps.measure, mixes=True)
    step.reads = [*step.reads, *((var, ALL) for var in levels.masks)]
    return step


class _Sweeps:
    def __init__(self, tear: _Tear, levels: _Levels, transformer: Plan) -> None:
        self._tear, self._levels, self._plan = tear, levels, transformer
        self._x, *self._operands = transformer.graph.inputs

    def _bindings(self, x: Any, values: Sequence[Any]) -> list[Binding]:
        operands = self._tear.operands(x, values)
        return [Binding(conform(a, var)) for a, var in zip(operands, self._operands, strict=True)]

    def solve(self, run: Run) -> None:
        span, levels = self._tear.span, self._levels.find(run)
        given, depth = [precise(run.read(span.y)), *span.values(run)], levels.max()
        silent = run.mode._replace(log_det=False, explains=False)

        def sweep(x: Any, given: Sequence[Any], mode: Any = silent) -> Run:
            return self._plan.solve(
                mode, [None, *self._bindings(x, given[1:])], [Binding(given[0])]
            )

        def swept(x: Any, given: Sequence[Any]) -> Any:
            return run.where(span.columns, conform(sweep(x, given).read(self._x), self._x), 0)

        def repeat(g: Any, start: Any, depth: Any) -> Any:
            return lax.fori_loop(0, depth, lambda _, v: g(v), start)

        # An element keeps a harmless value until its turn, since a mask does not stop a NaN.
        still, start = lax.stop_gradient(given), span.start(self._x.dtype)
        start = _jax.vary(conform(start, self._x), _jax.varying(given[0]))
        x = lax.fori_loop(0, depth, lambda i, x: jnp.where(levels == i, swept(x, still), x), start)
        # Nothing depends on the last level, which the final sweep solves for.
        x = implicit.fixed_point(
            lambda x, given: swept(x, given[1:]),
            lambda g, start, given: repeat(g, start, given[0]),
            x,
            [jnp.asarray(depth), *given],
        )
        last = sweep(x, given, run.mode)
        run.absorb(last.ledger(), last.is_guarded)
        run.write(span.x, Binding(last.read(self._x)), span.columns)

    def measure(self, run: Run) -> None:
        span = self._tear.span
        run.evaluate(span.last)
        self._levels.find(run)
        x = conform(run.read(span.x), self._x)
        inner = self._plan.measure(run.mode, [Binding(x), *self._bindings(x, span.values(run))])
        run.absorb(inner.ledger(), inner.is_guarded)
