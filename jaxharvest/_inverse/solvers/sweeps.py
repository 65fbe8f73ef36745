"""Inverts an autoregressive span, `y[i] = t(x[i], c(x[:i]))`, in a loop.

The span is split into a *transformer* `t`, which is planned as if its coefficients were known, and
a *conditioner* `c`, which is only evaluated. Each pass of the loop, a *sweep*, solves for one more
*level*: the elements that depend only on earlier levels. If traced masks decide what depends on
what, the levels are found and checked when the program runs.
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
from .span import (
    Span,
    SpanSolver,
    graph_of,
    inputs_of,
    precise_type,
    run_backwards,
    run_forwards,
    shortest_spans,
)

# With no more unknowns than this, one pass finds what each depends on.
_SMALL = 128


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    return _steps(stuck, state, lambda var: False)


def with_solved_masks(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    """Also orders elements by masks that are computed from solved ones.

    Most such masks only gate a value, and leave a cycle. So every other solver goes first.
    """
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
            if (split := _split(span, starts)) and (levels := _Levels(split, known)).are_possible():
                assume = root.setting.assume
                mixes = "bijective" in assume or ("contractive" in assume and span.is_residual)
                if levels.masks and mixes:
                    break  # The masks may well be dropout.
                yield _step(split, levels)
                break


class _Split(NamedTuple):
    """A span in two parts. The `conditioner` computes the `coefficients` of the `transformer`."""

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


def _split(span: Span, starts: list[Op]) -> _Split | None:
    """Splits a span. The transformer is what leads from `starts` to `y` and mixes no elements."""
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
        # If the transformer holds `exp(s)`, its log-slope is just `s`.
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
    return _Split(span, conditioner, list(coefficients), transformer, pairing)


class _Levels:
    """An element's level is the number of sweeps that it must wait for."""

    def __init__(self, split: _Split, known: Callable[[Var], bool]) -> None:
        self._split, self._columns = split, split.span.columns.table[..., 0]
        self._zeros = functools.partial(Zeros, known=known)
        self._fixed: np.ndarray | None = None
        self.masks: list[Var] = []

    def _waiting(self, unsolved: Any, support: Any) -> Any:
        span, conditioner, coefficients, transformer, pairing = self._split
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
        span = self._split.span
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


def _step(split: _Split, levels: _Levels) -> Step | Obstacle:
    span, transformer = split.span, split.transformer
    inputs = inputs_of(transformer)
    for var, outer in zip(inputs[1:], transformer.reads, strict=True):
        lifted = outer in split.coefficients and span.x.dtype.itemsize <= 2
        var.aval = precise_type(var.aval) if lifted else var.aval
    graph = graph_of(lambda x, *values: [transformer(x, values)], inputs, span.last)
    found = plan(graph, [NONE] + [ALL] * len(transformer.reads), [span.rows])
    if found.surplus or not found.solved[0].same(span.columns):
        return failure(span.last, [found], "it is autoregressive, but a step cannot be inverted")
    step = _Sweeps(split, levels, found).step()
    step.reads = [*step.reads, *((var, ALL) for var in levels.masks)]
    return step


class _Sweeps(SpanSolver):
    def __init__(self, split: _Split, levels: _Levels, transformer: Plan) -> None:
        self.span, self._split, self._levels, self._plan = split.span, split, levels, transformer
        self._x, *self._operands = transformer.graph.inputs

    def _coefficients(self, x: Any, values: Sequence[Any]) -> list[Any]:
        return list(map(conform, self._split.operands(x, values), self._operands))

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        span, levels = self.span, self._levels.find(run)
        given, depth = [y, *values], levels.max()
        silent = run.mode._replace(log_det=False, explains=False)

        def sweep(x: Any, given: Sequence[Any], mode: Any = silent) -> tuple[Any, Run]:
            return run_backwards(self._plan, mode, given[0], self._coefficients(x, given[1:]))

        def swept(x: Any, given: Sequence[Any]) -> Any:
            return run.where(span.columns, conform(sweep(x, given)[0], self._x), 0)

        # An element keeps a safe value until its level, since a mask does not stop a NaN.
        still, start = lax.stop_gradient(given), span.start(self._x.dtype)
        start = _jax.vary(conform(start, self._x), _jax.varying(given[0]))
        x = lax.fori_loop(0, depth, lambda i, x: jnp.where(levels == i, swept(x, still), x), start)
        # Nothing depends on the last level, which the final sweep solves for.
        x = implicit.fixed_point(
            lambda x, given: swept(x, given[1:]),
            lambda g, start, given: lax.fori_loop(0, given[0], lambda _, v: g(v), start),
            x,
            [jnp.asarray(depth), *given],
        )
        x, last = sweep(x, given, run.mode)
        run.absorb(last.ledger(), last.is_guarded)
        return Binding(x)

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        self._levels.find(run)  # For its guard.
        x = conform(x, self._x)
        inner = run_forwards(self._plan, run.mode, x, self._coefficients(x, values))
        run.absorb(inner.ledger(), inner.is_guarded)
