"""Inverts an autoregressive span, `y[i] = t(x[i], c(x[:i]))`, in a loop.

The span is split into a *transformer* `t`, which is planned as if its coefficients were known, and
a *conditioner* `c`, which is only evaluated. Each pass of the loop, a *sweep*, solves for one more
*level*: the elements that depend only on earlier levels. If traced masks decide what depends on
what, the levels are found and checked when the program runs. So are the weights of causal
attention, which are zero only because they underflow.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _jax
from ...execution import claims, implicit
from ...execution.run import Binding, Run, conform
from ...execution.schedule import Plan
from ...facts.zeros import Reach, Zeros
from ...graph.evaluation import computed
from ...graph.graph import Op, Var
from ...graph.masks import ALL, Mask
from ...graph.rule import Obstacle, State, Step, rule_of
from ...planner.dependence import Levels, follow, numbered, only, owners
from ...rules.bodies import failure, store_results
from ...rules.elementwise import Elementwise
from ..scalar.pointwise import Pairing
from ..span import (
    Override,
    Span,
    SpanSolver,
    graph_of,
    inputs_of,
    plan_backwards,
    precise_type,
    run_backwards,
    run_forwards,
    shortest_spans,
)

# How many of the operations that read `x` are tried as the start of the transformer.
_STARTS = 8


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    return _steps(stuck, state, lambda var: False, [Reach.KNOWN])


def with_solved_masks(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    """Also orders elements by masks that are computed from solved ones, or that act on scores.

    Most such masks only gate a value, and leave a cycle. So every other solver goes first.
    """
    # The cache keeps the answers as they are now, for when the program runs.
    return _steps(stuck, state, functools.cache(lambda var: state.known(var) is ALL), list(Reach))


def _steps(
    stuck: list[Op], state: State, known: Callable[[Var], bool], reaches: Sequence[Reach]
) -> Iterator[Step | Obstacle]:
    for root, span in shortest_spans(stuck, state):
        if span.is_aligned or any(m.key for m in (span.rows, *span.unknown.values())):
            continue
        span = _with_calls(span, state)
        assume = root.setting.assume
        mixes = "bijective" in assume or ("contractive" in assume and span.is_residual)
        for split in filter(None, (_split(span, starts) for starts in _starts(span))):
            if levels := Levels.of(split.waiting, span.columns.table[..., 0], known, reaches):
                if levels.zeros.masks and mixes:
                    break  # The masks may well be dropout.
                yield _step(split, levels)
                break


def _starts(span: Span) -> list[tuple[Op, ...]]:
    """The sets of operations that may lead from `x` into the transformer: all, one, or the last."""
    uses = tuple(op for op in span.ops if span.x in op.ins)
    last = uses[-_STARTS:]
    singles, tails = ((op,) for op in last[::-1]), (last[i:] for i in range(len(last)))
    return list(dict.fromkeys([uses, *singles, *tails]))


class _Split(NamedTuple):
    """A span in two parts. The `conditioner` computes the `coefficients` of the `transformer`."""

    span: Span
    conditioner: list[Op]
    coefficients: list[Var]
    transformer: Span
    pairing: Pairing

    def operands(self, x: Any, values: Sequence[Any], override: Override, rules: bool) -> list[Any]:
        made = self.span.evaluate(x, values, override, self.conditioner, as_written=rules)
        known = dict(zip(self.span.reads, values, strict=True))
        return [made[v] if v in self.coefficients else known[v] for v in self.transformer.reads]

    def waiting(self, marks: Any, zeros: Zeros) -> Any:
        """For each element of `x`, the largest mark of those that its coefficients depend on."""
        span = self.span
        made = follow(self.conditioner, {span.x: marks}, span.unknown, zeros)
        made = {var: made[var] for var in self.coefficients if var in made}
        waits = follow(self.transformer.ops, made, span.unknown, zeros).get(span.y, np.False_)
        if self.pairing.owned is not None:
            waits = (waits | np.zeros(span.y.shape, waits.dtype)).ravel()[self.pairing.owned]
        return only(waits, span.columns)


def _with_calls(span: Span, state: State) -> Span:
    """Also reads what the calls in a span take, so that their rules for derivatives can hold."""
    calls = [op.out.shortcut for op in span.ops if op.out.shortcut]
    whole = {var: ALL for call in calls for var in call.ins if state.known(var) is ALL}
    return dataclasses.replace(span, reads=span.reads | whole)


def _split(span: Span, starts: Sequence[Op]) -> _Split | None:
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


def _step(split: _Split, levels: Levels) -> Step | Obstacle:
    span, transformer = split.span, split.transformer
    inputs = inputs_of(transformer)
    for var, outer in zip(inputs[1:], transformer.reads, strict=True):
        lifted = outer in split.coefficients and span.x.dtype.itemsize <= 2
        var.aval = precise_type(var.aval) if lifted else var.aval
    graph = graph_of(lambda x, *values: [transformer(x, values)], inputs, span.last)
    found = plan_backwards(graph, span.rows)
    if found.surplus or not found.solved[0].same(span.columns):
        return failure(span.last, [found], "it is autoregressive, but a step cannot be inverted")
    return _Sweeps(split, levels, found).step()


class _Sweeps(SpanSolver):
    def __init__(self, split: _Split, levels: Levels, transformer: Plan) -> None:
        self.span, self._split, self._levels, self._plan = split.span, split, levels, transformer
        self._x, *self._operands = transformer.graph.inputs

    def step(self) -> Step:
        step, transformer, zeros = super().step(), self._split.transformer, self._levels.zeros
        step.reads = [*step.reads, *((var, ALL) for var in zeros.masks)]
        # Going forwards the conditioner runs once, as it is written. Its loops check themselves.
        loops = [op for op in zeros.claimed if op in zeros.bodies]
        own = functools.partial(dataclasses.replace, step)
        step.forwards = [
            *(own(ops=[op], reads=(), measure=functools.partial(self._loop, op)) for op in loops),
            own(ops=transformer.ops, reads=[*transformer.reads.items()], measure=self._forwards),
        ]
        return step

    def _order(self, run: Run, masks: Sequence[Any]) -> tuple[Any, Zeros]:
        levels, acyclic, zeros = self._levels.find(self.span.x.shape, masks)
        if masks:
            failure = f"The masks before {self.span.last} do not make it autoregressive."
            run.require(acyclic, failure)
        return levels, zeros

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        span = self.span
        levels, zeros = self._order(run, list(map(run.read, self._levels.zeros.masks)))
        given, depth, claimed = [y, *values], levels.max(), set(zeros.claimed)
        silent, verdicts = run.mode._replace(log_det=False, explains=False), list[Any]()

        def sweep(x: Any, given: Any, mode: Any, change: Any = None, rules: bool = True) -> Any:
            def override(op: Op, args: list[Any]) -> Sequence[Any] | None:
                changes = change and op in claimed
                return span.apply(change(op, zeros, span.needs), args) if changes else None

            operands = self._split.operands(x, given[1:], override, rules)
            operands = list(map(conform, operands, self._operands))
            return run_backwards(self._plan, mode, given[0], operands)

        def swept(x: Any, given: Sequence[Any], *how: Any) -> Any:
            return run.where(span.columns, conform(sweep(x, given, silent, *how)[0], self._x), 0)

        # An element keeps a safe value until its level, since a mask does not stop a NaN.
        def advance(level: Any, x: Any) -> Any:
            return jnp.where(levels == level, swept(x, still, claims.enforcing, not claimed), x)

        still, start = lax.stop_gradient(given), span.start(self._x.dtype)
        start = _jax.vary(conform(start, self._x), _jax.varying(given[0]))
        # Only claims depend on the last level. Without any, the final sweep can solve for it.
        x = lax.fori_loop(0, depth + bool(claimed), advance, start)
        x = implicit.fixed_point(
            lambda x, given: swept(x, given[1:]),
            lambda g, start, given: lax.fori_loop(0, given[0], lambda _, v: g(v), start),
            x,
            [jnp.asarray(depth), *given],
        )
        x, last = sweep(x, given, run.mode, functools.partial(claims.checking, verdicts=verdicts))
        claims.require(run, verdicts, span.last)
        run.absorb_run(last)
        return Binding(x)

    def _loop(self, op: Op, run: Run) -> None:
        _, zeros = self._order(run, _recalled(run, list(self._levels.zeros.masks)))
        verdicts: list[Any] = []
        outs = run.apply(claims.checking(op, zeros, self.span.needs, verdicts))
        store_results(run, op, list(map(Binding, outs)))
        claims.require(run, verdicts, self.span.last)

    def _forwards(self, run: Run) -> None:
        span, verdicts = self.span, list[Any]()
        run.evaluate(span.last)
        _, zeros = self._order(run, _recalled(run, list(self._levels.zeros.masks)))
        for op in zeros.claims:
            claims.checking(op, zeros, span.needs, verdicts).evaluate(_recalled(run, op.ins))
        claims.require(run, verdicts, span.last)
        values = [run.read(var) for var in (span.x, *self._split.transformer.reads)]
        x, *operands = map(conform, values, self._plan.graph.inputs)
        inner = run_forwards(self._plan, run.mode, x, operands)
        run.absorb_run(inner)


def _recalled(run: Run, variables: list[Var]) -> list[Any]:
    """The values of variables that a forward run has passed, even inside a call."""
    return computed(variables, lambda var: run.read(var) if var in run.pieces else None)
