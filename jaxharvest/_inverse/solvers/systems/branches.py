"""Inverts a span that branches on a few scalar comparisons, as `cond(w @ x > 0, f, g, x)` does.

Each outcome of the comparisons gets a plan, and so a candidate for the preimage. A candidate counts
if the span does take its branch there, and exactly one must count.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution.rounding import explains
from ...execution.run import Binding, Mode, Run, conform, outside_range, several_preimages
from ...execution.schedule import Plan
from ...facts.precision import epsilon
from ...facts.propagation import has_products
from ...graph.graph import Op
from ...graph.rule import Obstacle, State, Step
from ...rules.bodies import failure
from ..span import (
    Span,
    SpanSolver,
    graph_of,
    inputs_of,
    plan_backwards,
    run_backwards,
    run_forwards,
    shortest_spans,
)

MAX_COMPARISONS = 3


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    for root, span in shortest_spans(stuck, state):
        if span.is_aligned or span.rows.key or span.columns.key:
            continue
        tests = [op for op in span.ops if op.name in ("lt", "le", "gt", "ge")]
        if not 0 < len(tests) <= MAX_COMPARISONS or any(op.out.size > 1 for op in tests):
            continue
        outcomes = itertools.product((False, True), repeat=len(tests))
        plans = [_planned(span, dict(zip(tests, own, strict=True))) for own in outcomes]
        if any(p.surplus or not p.solved[0].same(span.columns) for p in plans):
            yield failure(root, plans, "one of its branches cannot be inverted")._replace(op=root)
        else:
            yield _Branches(span, tests, plans).step()


def _planned(span: Span, outcomes: dict[Op, bool]) -> Plan:
    def decided(op: Op, args: list[Any]) -> Sequence[Any] | None:
        return [np.full(op.out.shape, outcomes[op])] if op in outcomes else None

    graph = graph_of(lambda x, *values: [span(x, values, decided)], inputs_of(span), span.last)
    return plan_backwards(graph, span.rows)


class _Branches(SpanSolver):
    def __init__(self, span: Span, tests: list[Op], plans: list[Plan]) -> None:
        self.span, self._tests, self._plans = span, tests, plans
        self._is_coarse = has_products(span.equations)

    def _evaluate(self, x: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        """The function's value, and the index of the branch that it takes."""
        made = self.span.evaluate(x, values)
        bits = [jnp.asarray(made[op.out], np.int32).reshape(()) for op in self._tests]
        return made[self.span.y], functools.reduce(lambda a, b: 2 * a + b, bits)

    def _backwards(self, mode: Mode, plan: Plan, y: Any, values: Sequence[Any]) -> Any:
        x, run = run_backwards(plan, mode, y, values)
        return conform(x, plan.graph.inputs[0]), run.typed_ledger(self.span.last)

    def _forwards(self, mode: Mode, plan: Plan, x: Any, values: Sequence[Any]) -> Any:
        run = run_forwards(plan, mode, x, values)
        return run.read(plan.graph.outputs[0]), run.typed_ledger(self.span.last)

    def _locate(self, run: Run, y: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        """The branch that has a preimage, and whether one has. It requires that no other does."""
        span, (y, values) = self.span, lax.stop_gradient((y, values))
        quiet = run.mode._replace(log_det=False, mends=False, explains=False, tracks=False)
        eps, xs, ranks, alone = epsilon(y.dtype), [], [], jnp.array(True)
        miss = lambda x: span(x, values) - y  # noqa: E731
        for i, own in enumerate(self._plans):
            x, (_, ok) = self._backwards(quiet, own, y, values)
            x = run.where(span.columns, x, 0)
            again, taken = self._evaluate(x, values)
            # Where branches meet, rounding may carry a preimage across.
            size = jnp.abs(run.where(span.rows, y, 0)).max()
            fits = run.where(span.rows, jnp.abs(again - y) <= 16 * eps * size, True).all()
            if self._is_coarse:
                explained = explains(functools.partial(miss, x), size)
                fits |= run.where(span.rows, explained, True).all()
            xs.append(x)
            ranks.append((ok & jnp.isfinite(x).all()) * (2 * (taken == i) + fits))
            # A coefficient may make a branch singular, which then offers no preimage at all.
            start = conform(span.start(y.dtype), own.graph.inputs[0])
            level, (_, ok) = self._forwards(quiet, own, start, values)
            alone &= ok | ~jnp.isfinite(level).all()
        best = jnp.argmax(jnp.stack(ranks))
        chosen = jnp.stack(xs)[best]
        close = (2 * span.roundoff()) ** (2 / 3) if self._is_coarse else eps ** (2 / 3)
        for x, rank in zip(xs, ranks, strict=True):
            alone &= (rank == 0) | (jnp.abs(x - chosen).max() <= close * jnp.abs(x).max())
        run.require(alone, several_preimages(span.last))
        return best, jnp.stack(ranks).max() > 0

    def _switch(self, run: Run, way: Any, index: Any, *args: Any) -> Any:
        branches = [functools.partial(way, run.mode, own) for own in self._plans]
        result, ledger = lax.switch(index, branches, *args)
        run.absorb(ledger, guarded=True)
        return result

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        index, found = self._locate(run, y, values)
        run.require(found, outside_range(self.span.last))
        return Binding(self._switch(run, self._backwards, index, y, values))

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        y, index = self._evaluate(x, values)
        self._locate(run, y, values)
        self._switch(run, self._forwards, index, x, values)
