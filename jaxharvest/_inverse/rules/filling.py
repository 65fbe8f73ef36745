"""Rewrites a loop that fills an array, as in `x = x.at[t].set(...)`, in terms of its result.

If each element is written at most once, at a step that is known at trace time, then before step `t`
the array is `where(written before t, final, initial)`. So given its final value, the array need not
be carried. If nothing else is carried, the steps are independent, and run as one `vmap`. And if a
network reads only elements that are final by then, it runs once, on the final array.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..execution.pieces import rearrangement
from ..execution.run import conform
from ..facts.constants import evaluating, fixed, unsharded
from ..graph.evaluation import computed, original
from ..graph.graph import Op, Var
from ..graph.links import ids
from ..graph.primitives import RETYPING
from ..lowering.normalise import body_of_scan

# How each kind of write combines an element with its update.
WRITES: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(["scatter", "dynamic_update_slice", "select_n"], lambda old, new: new),
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
}
# The most elements that all steps together may index, or hold in one array under `vmap`.
_MAX_INDEXED, _MAX_MAPPED = 2**26, 2**22
_NEVER = np.iinfo(np.int32).max


class _Write(NamedTuple):
    """`source` gives each element's place in the `update`s of all steps, or -1 if it has none."""

    op: Op
    update: Var
    source: np.ndarray


class Fill(NamedTuple):
    """A carry that is only written to.

    Attributes:
        versions: The variables that hold it, each with the number of a step's writes before it.
        when: How many writes the loop makes before it writes each element.
    """

    versions: dict[Var, int]
    writes: list[_Write]
    when: np.ndarray

    @property
    def written(self) -> np.ndarray:
        return self.when < _NEVER

    @property
    def steps(self) -> np.ndarray:
        """The number of steps after which each element has its final value."""
        return np.where(self.written, self.when // len(self.writes) + 1, 0).astype(np.int32)


class LoopIndices:
    """What is known at trace time about the indices of a `scan`.

    Attributes:
        times: For each row, the number of steps before its own.
        counted: The rows of values that the counters and the constant xs take.
        is_scheduled: Whether a variable follows from those, and from constants.
        fills: By their place among the carries.
    """

    def __init__(self, op: Op) -> None:
        self.op, self.body = op, body_of_scan(op)
        self.consts, self.carried = _jax.scan_counts(op.params)
        self.times = np.arange(op.params["length"])[:: -1 if op.params["reverse"] else 1]
        self.carry = self.body.inputs[self.consts :][: self.carried]
        self.counted: dict[Var, Any] = {}
        for i, (var, outer) in list(enumerate(zip(self.body.inputs, op.ins, strict=True))):
            if i >= self.consts and (value := _in_numpy(outer)) is not None:
                if var not in self.carry:
                    self.counted[var] = value
                elif stride := _stride(var, self.body.outputs[i - self.consts]):
                    self.counted[var] = (value + stride * self.times).astype(var.dtype)
        self.is_scheduled = self.derived(self.counted, lambda var: fixed(var) is not None)
        found = {i: self._fill(i) for i in range(self.carried) if len(self.times)}
        self.fills = {i: fill for i, fill in found.items() if fill}

    def derived(self, sources: Any, is_given: Callable[[Var], bool]) -> Callable[[Var], bool]:
        """Tells whether a variable follows from these sources, and from what is given."""
        found = set(sources)
        for op in self.body.ops:
            if op.ins and all(var in found or is_given(var) for var in op.ins):
                found.update(op.outs)
        return lambda var: var in found or is_given(var)

    def _rows(self, indices: Sequence[Var], f: Callable[..., Any]) -> np.ndarray:
        """`f` of these scheduled variables, at every step."""

        def bare(op: Op) -> Op:
            passes = op.name in RETYPING or op.name == "identity"
            return dataclasses.replace(
                op, apply=lambda *args, **_: args if passes else unsharded(op, args)
            )

        def step(_: Any, rows: Sequence[Any]) -> Any:
            given = dict(zip(self.counted, rows, strict=True))
            return f(*computed(indices, lambda v: given.get(v, _in_numpy(v)), (), bare, False))

        with evaluating():
            return np.asarray(jax.vmap(step)(self.times, list(self.counted.values())))

    def places(self, op: Op) -> np.ndarray | None:
        """For an indexed read: at each step, the flat index of each element that it takes."""
        if op.name not in ("dynamic_slice", "gather") or not op.out.size:
            return None
        if not all(map(self.is_scheduled, op.ins[1:])) or not self._fits(op.out):
            return None
        if LoopIndices not in op.memo:
            numbers, fill = ids(op.ins[0].shape), {"fill_value": -1} if op.name == "gather" else {}
            op.memo[LoopIndices] = self._rows(
                op.ins[1:], lambda *indices: unsharded(op, [numbers, *indices], **fill)[0]
            )
        return op.memo[LoopIndices] if op.memo[LoopIndices].min() >= 0 else None

    def _fits(self, var: Var) -> bool:
        return len(self.times) * var.size <= _MAX_INDEXED

    def _fill(self, i: int) -> Fill | None:
        var = self.carry[i]
        if not (chain := self._chain(self.body.outputs[i], var)) or not var.size:
            return None
        when, writes = np.full(var.size + 1, _NEVER), list[_Write]()
        for k, (op, update) in enumerate(chain):
            targets = self._targets(op, update).reshape(len(self.times), -1)
            if np.bincount(targets[targets >= 0], minlength=1).max() > 1:
                return None
            source = np.full(var.size + 1, -1, np.int32)  # What is dropped lands at the end.
            source[targets] = ids(targets.shape)
            if (when[source >= 0] < _NEVER).any():
                return None
            when[targets], when[-1] = (self.times * len(chain) + k)[:, None], _NEVER
            writes.append(_Write(op, update, source[:-1].reshape(var.shape)))
        counts = {var: 0} | {op.out: k + 1 for k, (op, _) in enumerate(chain)}
        made = (out for op in self.body.ops for out in op.outs)
        versions = {v: counts[original(v)] for v in (var, *made) if original(v) in counts}
        return Fill(versions, writes, when[:-1].reshape(var.shape))

    def _chain(self, last: Var, first: Var) -> list[tuple[Op, Var]] | None:
        """The writes that lead from one variable to another, each with its update."""
        last = original(last)
        if last is first or (op := last.producer) is None or op.name not in WRITES:
            return [] if last is first else None
        if op.name == "select_n":
            indices, pairs = op.ins[:1], [op.ins[1:], op.ins[:0:-1]] if len(op.ins) == 3 else []
        elif op.name == "dynamic_update_slice":
            indices, pairs = op.ins[2:], [op.ins[:2]]
        else:
            indices, pairs = op.ins[1:2], [op.ins[::2]]
        for old, update in pairs if all(map(self.is_scheduled, indices)) else ():
            if self._fits(update) and (before := self._chain(old, first)) is not None:
                return [*before, (op, update)]
        return None

    def _targets(self, op: Op, update: Var) -> np.ndarray:
        """At each step, the flat index that each element of the update goes to, or -1."""
        numbers = ids(op.out.shape)
        if op.name == "select_n":
            side = op.ins.index(update) - 1
            return self._rows(op.ins[:1], lambda which: jnp.where(which == side, numbers, -1))
        if op.name == "dynamic_update_slice":
            return self._rows(
                op.ins[2:],
                lambda *at: lax.dynamic_slice(
                    numbers, at, update.shape, allow_negative_indices=False
                ),
            )
        axes = op.params["dimension_numbers"]
        windows = (update.shape[axis] for axis in axes.update_window_dims)
        single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
        sizes = [1 if axis in single else next(windows) for axis in range(numbers.ndim)]
        mode = "clip" if op.params["mode"] == lax.GatherScatterMode.CLIP else "fill"
        gather = functools.partial(lax.gather, mode=mode, fill_value=-1)
        same = lax.GatherDimensionNumbers(*axes)
        return self._rows(op.ins[1:2], lambda at: gather(numbers, at, same, sizes))


def _in_numpy(var: Var) -> np.ndarray | None:
    """A constant, on no device's mesh."""
    return None if (value := fixed(var)) is None else np.broadcast_to(value, var.shape)


def _stride(before: Var, after: Var) -> int | None:
    """What each step adds to a carry, if it is a counter."""
    op = original(after).producer
    if before.shape or not jnp.issubdtype(before.dtype, jnp.integer) or op is None:
        return None
    for own, other in {"add": [op.ins, op.ins[::-1]], "sub": [op.ins]}.get(op.name, ()):
        if original(own) is before and (stride := fixed(other)) is not None:
            return int(stride) if op.name == "add" else -int(stride)
    return None


class Filled:
    """A loop as a function of its operands and of the final values of some of its fills.

    Attributes:
        late: For each of those fills, the elements that its final value is given for.
        is_shared: Whether a variable follows from the loop's constants and those fills alone.
        shortcuts: The reads of what is computed from whole fills, each with its flat indices at
            every step. An index of -1 is not read.
    """

    def __init__(self, loop: LoopIndices, late: dict[int, np.ndarray]) -> None:
        self.loop, self.late = loop, late
        self.fills = {i: loop.fills[i] for i in late}
        self.versions = {var: i for i, fill in self.fills.items() for var in fill.versions}
        consts = loop.body.inputs[: loop.consts]
        self._is_invariant = loop.derived(consts, lambda var: not var.live)
        self.is_shared = loop.derived(self.versions, self._is_invariant)
        self._writes = [write for fill in self.fills.values() for write in fill.writes]
        indexed = (op for op in loop.body.ops if op.ins and op.ins[0].live)
        reads = {op: loop.places(op) for op in indexed if self.is_shared(op.ins[0])}
        # A read with constant indices is the same at every step, unless it reads a fill.
        self._reads = {
            op: places
            for op, places in reads.items()
            if places is not None and (op.ins[0] in self.versions or not self.is_shared(op.out))
        }
        self.shortcuts = [(op.ins[0], places) for op, places in self._reads.items()]
        for _, update, source in self._writes:
            if self.is_shared(update):
                places = np.full(len(loop.times) * update.size, -1)
                places[source[source >= 0]] = source[source >= 0] % update.size
                self.shortcuts.append((update, places.reshape(len(loop.times), -1)))
        self.shortcuts = [pair for pair in self.shortcuts if self._is_network(pair[0])]

    def _is_network(self, var: Var) -> bool:
        return self.is_shared(var) and not (self._is_invariant(var) or var in self.versions)

    def given(self, operands: Sequence[Any], finals: Sequence[Any]) -> dict[Var, Any]:
        """The body's constants, and the fills as they are in the end."""
        loop = self.loop
        ends = {
            i: _where(late, final, operands[loop.consts + i])
            for (i, late), final in zip(self.late.items(), finals, strict=True)
        }
        consts = dict(zip(loop.body.inputs[: loop.consts], operands, strict=False))
        return consts | {var: conform(ends[i], var) for var, i in self.versions.items()}

    def __call__(self, operands: Sequence[Any], finals: Sequence[Any], once: bool) -> list[Any]:
        """The loop's results. With `once`, the `shortcuts` read what the final values give."""
        loop, body, given = self.loop, self.loop.body, self.given(operands, finals)
        first = operands[loop.consts :][: loop.carried]

        def is_outside(var: Var) -> bool:
            return self._is_invariant(var) or (once and self._is_network(var))

        reads = [op for op in self._reads if is_outside(op.ins[0]) or op.ins[0] in self.versions]
        outside = [op.ins[0] for op in reads] + [w.update for w in self._writes if is_outside(w[1])]
        opened = [*reads, *(write.op for write in self._writes)]
        whole = dict(zip(outside, computed(outside, given.get, opened), strict=True))

        def before(var: Var, time: Any, pick: Callable[[Any], Any] = lambda x: x) -> Any:
            """Some elements of a fill, as a step sees them."""
            fill = self.fills[i := self.versions[var]]
            ready = pick(fill.when) < time * len(fill.writes) + fill.versions[var]
            return _where(ready | ~pick(fill.written), pick(given[var]), pick(first[i]))

        rows = dict(
            zip(body.inputs[::-1], operands[loop.consts + loop.carried :][::-1], strict=False)
        )
        rows |= {var: values for var, values in loop.counted.items() if var in loop.carry}
        for op in reads:
            var, places = op.ins[0], self._reads[op]
            times = loop.times.reshape(-1, *[1] * len(op.out.shape))
            pick = functools.partial(_picked, places)
            rows[op.out] = before(var, times, pick) if var in self.versions else pick(whole[var])

        states = [i for i, var in enumerate(loop.carry) if i not in self.fills and var not in rows]
        updates = [write.update for write in self._writes if not is_outside(write.update)]
        wanted = [*(body.outputs[i] for i in states), *body.outputs[loop.carried :], *updates]
        needed = set[Var]()

        def step(carry: Any, xs: Any) -> Any:
            own = dict(
                zip([*(loop.carry[i] for i in states), *rows], [*carry, *xs[1]], strict=True)
            )

            def value(var: Var) -> Any:
                needed.add(var)
                found = before(var, xs[0]) if var in self.versions else own.get(var, given.get(var))
                return None if found is None else conform(found, var)

            outs = computed(wanted, value, opened)
            return outs[: len(states)], outs[len(states) :]

        xs = loop.times.astype(np.int32), list(rows.values())
        carry = [first[i] for i in states]
        if not states:
            mapped = jax.vmap(functools.partial(step, []))
            jax.eval_shape(mapped, xs)
        sizes = [var.size for var in needed if not self._is_invariant(var)]
        if states or max(sizes, default=0) * len(loop.times) > _MAX_MAPPED:
            carry, ys = lax.scan(step, carry, xs, reverse=loop.op.params["reverse"])
        else:
            carry, ys = mapped(xs)

        count = len(ys) - len(updates)
        results, stacks = (
            dict(zip(states, carry, strict=True)),
            dict(zip(updates, ys[count:], strict=True)),
        )
        for i, fill in self.fills.items():
            results[i] = first[i]
            for op, update, source in fill.writes:
                stack = stacks[update] if update in stacks else whole[update]
                new = _picked(np.where(source < 0, -1, source % jnp.size(stack)), stack)
                results[i] = _where(source >= 0, WRITES[op.name](first[i], new), results[i])
        # A counter's result is known, so nothing is solved from it.
        return [*(results.get(i, first[i]) for i in range(loop.carried)), *ys[:count]]


def _picked(places: np.ndarray, x: Any) -> Any:
    """`x.ravel()[places]`, where an index of -1 is free."""
    if isinstance(x, np.ndarray):
        return x.ravel()[places]
    return rearrangement(jnp.shape(x), places)(jnp.asarray(x))


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(condition, np.ndarray | np.bool_) and (condition.all() or not condition.any()):
        return yes if condition.all() else no
    return jnp.where(condition, yes, no)
