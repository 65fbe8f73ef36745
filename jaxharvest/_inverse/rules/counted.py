"""The rule for a `while` whose test depends only on what is known, as that of a `fori_loop` does.

The part of the carry that needs no solving is *free*. Running it ahead gives the number of steps,
and the inverse of the body then runs that often.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._program import bodies_of
from ..execution.run import Binding, Run, RunLedger
from ..execution.schedule import Plan
from ..facts.constants import fixed
from ..graph.graph import Op, Var
from ..graph.masks import ALL, NONE, Mask, all_same
from ..graph.rule import OR_CUSTOM, InverseRule, Known, Obstacle, State, Step, register
from ..lowering.effects import muted
from ..lowering.normalise import inputs_like, normalise
from ..planner.plan import plan, surely_computable
from .bodies import (
    bindings,
    body_step,
    failure,
    is_settled,
    running_ahead,
    store,
    store_results,
    sure_masks,
)

_FILL = (
    "To fill `n` elements, where `n` is traced, loop over all of them and write "
    "`x.at[t].set(jnp.where(t < n, new, x[t]))`" + OR_CUSTOM
)


class _WhileLoop:
    def __init__(self, op: Op) -> None:
        self.op, (test, step) = op, bodies_of(op.origin.eqn)
        count = len(op.outs)
        self.first, self._test = op.ins[-count:], test.jaxpr
        self._tested, self.consts = ([op.ins[i] for i in b.operands[:-count]] for b in (test, step))

        def graph(jaxpr: Any, consts: list[Var]) -> Any:
            inputs = inputs_like(jaxpr, [*consts, *op.outs])
            for var in inputs[-count:]:
                var.live, var.outer, var.is_copy = True, None, False
            return normalise(jaxpr, inputs, op.setting, op)

        self.test, self.body = graph(test.jaxpr, self._tested), graph(step.jaxpr, self.consts)
        self._carry = self.body.inputs[-count:]

    def free(self, known: Known) -> list[Mask] | None:
        """The elements of the carry that every step can compute. None if the test needs others."""
        consts, free = sure_masks(self.consts, known), sure_masks(self.first, known)
        while True:
            fewer = list(map(Mask.__and__, free, surely_computable(self.body, [*consts, *free])))
            if all_same(fewer, free):
                break
            free = fewer
        (verdict,) = surely_computable(self.test, [*sure_masks(self._tested, known), *free])
        return free if verdict is ALL else None

    def _goes_on(self, run: Run, carry: Sequence[Binding | None]) -> Any:
        pairs = zip(carry, self.op.outs, strict=True)
        values = [run.read(var) if x is None else x.value for x, var in pairs]
        return _jax.evaluate(muted(self._test), *map(run.read, self._tested), *values)[0]

    def _repeat(self, run: Run, goes_on: Any, step: Any, carry: Any) -> Any:
        """Repeats `step(carry) -> (run of the body, carry)`, and keeps its ledgers."""
        guarded, op = [], self.op

        def with_ledger(state: Any) -> Any:
            inner, carry = step(state[0])
            guarded.append(inner.is_guarded)
            total, own = state[1], inner.typed_ledger(op)
            return carry, RunLedger(total.log_det + own.log_det, total.ok & own.ok)

        start = carry, Run(run.mode).typed_ledger(op)
        carry, ledger = lax.while_loop(lambda state: goes_on(state[0]), with_ledger, start)
        run.absorb(ledger, guarded[0])
        return carry

    def measure(self, found: Plan, run: Run) -> None:
        consts = bindings(run, self.consts)

        def step(carry: Any) -> Any:
            inner = found.measure(run.mode, [*consts, *carry])
            return inner, bindings(inner, self.body.outputs)

        goes_on = functools.partial(self._goes_on, run)
        store_results(run, self.op, self._repeat(run, goes_on, step, bindings(run, self.first)))

    def backwards(self, state: State, free: list[Mask]) -> Step | Plan:
        given = [*sure_masks(self.consts, state.known), *free]
        credit = list(map(Mask.__sub__, sure_masks(self.op.outs, state.credit), free))
        found, fixed_count = plan(self.body, given, credit), len(self.consts)
        solved = found.solved[fixed_count:]
        if not is_settled(found) or any(found.solved[:fixed_count]) or not all_same(solved, credit):
            return found
        new = list(map(Mask.__sub__, solved, sure_masks(self.first, state.known)))

        def solve(run: Run) -> None:
            consts = bindings(run, self.consts, given[:fixed_count])
            count, free_at = self._run_ahead(run, given, consts)

            def step(carry: Any) -> Any:
                inner = found.solve(run.mode, [*consts, *free_at(carry[0] - 1)], carry[1])
                return inner, (carry[0] - 1, bindings(inner, self._carry, solved))

            last = count, bindings(run, self.op.outs, credit)
            store(run, self.first, new, self._repeat(run, lambda c: c[0] > 0, step, last)[1])

        tested = sure_masks(self._tested, state.known)
        masks = [*tested, *given], [*[NONE] * (len(tested) + fixed_count), *new], credit
        step = body_step(self.op, [found], masks, solve, functools.partial(self.measure, found))
        step.wastes |= not all_same(new, solved)
        return step

    def _run_ahead(self, run: Run, given: list[Mask], consts: Any) -> tuple[Any, Any]:
        """The number of steps, and a function from a step to the free carries before it."""
        free = given[len(consts) :]
        first, ahead = (
            bindings(run, self.first, free),
            running_ahead(self.body, given, free, run.mode),
        )

        def advance(carry: Any) -> Any:
            return ahead([*consts, *carry])

        count, _ = lax.while_loop(
            lambda state: self._goes_on(run, state[1]),
            lambda state: (state[0] + 1, advance(state[1])),
            (np.int32(0), first),
        )
        strides = [self._stride(i) if mask else 0 for i, mask in enumerate(free)]

        def free_at(step: Any) -> Any:
            if any(stride is None for stride in strides):
                # Undoing a float would round otherwise, and might flip a comparison.
                return lax.fori_loop(0, step, lambda _, carry: advance(carry), first)
            return [
                x._replace(value=x.value + step.astype(x.value.dtype) * stride)
                if x and stride
                else x
                for x, stride in zip(first, strides, strict=True)
            ]

        return count, free_at

    def _stride(self, i: int) -> Any:
        """What each step adds to a carry, if that is nothing or a constant integer."""
        before, copy = self._carry[i], self.body.outputs[i].producer
        after = copy.ins[0] if copy else None
        if after is before:
            return 0
        op = after and after.producer
        if not (op and op.name == "add" and jnp.issubdtype(before.dtype, jnp.integer)):
            return None
        others = [fixed(var) for var in op.ins if var is not before]
        is_constant = len(others) == 1 and others[0] is not None and np.size(others[0]) == 1
        return np.asarray(others[0], before.dtype).reshape(()) if is_constant else None


class _WhileRule(InverseRule):
    def forward(self, op: Op, known: Known) -> list[Mask]:
        free = op.cached(_WhileLoop).free(known) if op.outs and any(map(known, op.ins)) else None
        return free or [NONE] * len(op.outs)

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        loop = op.cached(_WhileLoop)
        if (free := loop.free(state.known)) is None:
            reason = "its number of steps depends on the value that is being solved for"
            yield Obstacle(op, False, reason, "Count the steps with what is known" + OR_CUSTOM)
        elif loop.test.outputs[0].shape:
            reason = "a `vmap` inside the function gives each lane its own number of steps"
            yield Obstacle(op, False, reason, "Put the `vmap` around the inverse" + OR_CUSTOM)
        elif isinstance(found := loop.backwards(state, free), Step):
            yield found
        else:
            obstacle = failure(op, [found], "its last carry does not determine its first")
            writes = obstacle.op.name.startswith(("scatter", "dynamic_update_slice"))
            yield obstacle._replace(remedy=_FILL) if writes and not obstacle.lossy else obstacle


register(_WhileRule(), "while")
