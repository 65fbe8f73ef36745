"""Runs some of the steps of a `scan`.

Steps are numbered in the order that they run, so in a reversed scan the first reads the last *row*
of `xs`. Rows are read from the whole arrays: XLA would copy a slice, and `xs` may be weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import mapped_aval

from .. import _jax
from .._jax import Aval, Jaxpr, Params
from .evaluation import bind


def scan_operands(params: Params, operands: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Divides what there is for each operand into the constants, the carry and the `xs`."""
    fixed, carried = _jax.scan_counts(params)
    return operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]


def rows_in_order(params: Params) -> range:
    """The row of each step."""
    return range(params["length"])[:: -1 if params["reverse"] else 1]


def read_row(x: Any, row: Any) -> Any:
    """As `lax.dynamic_index_in_dim`, which would put a `jit` in a program that has been inlined."""
    if type(row) is int:
        return lax.index_in_dim(x, row, keepdims=False)
    return lax.squeeze(lax.dynamic_slice_in_dim(x, row, 1, allow_negative_indices=False), [0])


def bind_scan(params: Params, body: Jaxpr, consts: Any, carry: Any, xs: Any) -> Sequence[Any]:
    """Runs a scan with these parameters, but another closed body and other operands."""
    body, closed_over = _jax.closure_convert(body)
    params = _jax.scan_params(params, body, len(closed_over) + len(consts), len(carry))
    return bind(lax.scan_p, params, [*closed_over, *consts, *carry, *xs])


def scan_like(params: Params, step: Any, carry: Any, xs: Any, backwards: bool = False) -> Any:
    """`lax.scan` of another step, with the length, direction and unrolling of these parameters."""
    length = None if jax.tree.leaves(xs) else params["length"]
    return lax.scan(step, carry, xs, length, params["reverse"] != backwards, params["unroll"])


def scan_rows(
    params: Params, rows: range, step: Callable[..., Any], avals: list[Aval], carry: Any, xs: Any
) -> Sequence[Any]:
    """Scans `step(carry, row of each x)` over consecutive rows. The carry has these types."""
    in_place = bool(xs) and len(rows) < params["length"]
    first = np.int32(min(rows[0], rows[-1]))
    scanned = [lax.add(lax.iota(np.int32, len(rows)), first)] if in_place else xs

    def body(*args: Any) -> Sequence[Any]:
        state, row = args[: len(carry)], args[len(carry) :]
        return step(state, [read_row(x, *row) for x in xs] if in_place else row)

    row_avals = [mapped_aval(len(rows), 0, jax.typeof(x)) for x in scanned]
    jaxpr = _jax.trace(body, [*avals, *row_avals], params["jaxpr"])
    return bind_scan(dict(params, length=len(rows)), jaxpr, [], carry, scanned)


class ScanSteps:
    """The steps of a scan on these operands, whose rows are read with `read`.

    A `state` is the carry, followed by the whole `ys` if they are wanted.
    """

    def __init__(self, params: Params, operands: Sequence[Any], read: Any = read_row) -> None:
        self.params, self._read = params, read
        self.consts, self.init, self.xs = scan_operands(params, operands)

    def row(self, step: Any) -> Any:
        return self.params["length"] - 1 - step if self.params["reverse"] else step

    def inputs(self, state: Sequence[Any], step: Any) -> list[Any]:
        """Those of the body, at a step that may be traced."""
        row = self.row(step)
        return [*self.consts, *state[: len(self.init)], *(self._read(x, row) for x in self.xs)]

    def parted(self, outs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The carry and the `ys`, among the results of the scan or of its body."""
        return outs[: len(self.init)], outs[len(self.init) :]

    def advance(self, state: Sequence[Any], step: Any, outs: Sequence[Any]) -> list[Any]:
        """The state after a step whose body had these results."""
        (carry, ys), row = self.parted(outs), self.row(step)
        written = (
            lax.dynamic_update_index_in_dim(stacked, y, row, 0, allow_negative_indices=False)
            for stacked, y in zip(self.parted(state)[1], ys, strict=False)
        )
        return [*carry, *written]

    def loop(self, state: Sequence[Any], start: Any, stop: Any, unroll: Any = None) -> list[Any]:
        """The state after the steps from `start` to `stop`, which may be traced."""

        def step(i: Any, state: list[Any]) -> list[Any]:
            outs = _jax.evaluate(self.params["jaxpr"], *self.inputs(state, i))
            return self.advance(state, i, outs)

        return lax.fori_loop(start, stop, step, list(state), unroll=unroll)

    def scan(self, carry: Sequence[Any], rows: range) -> tuple[Sequence[Any], Sequence[Any]]:
        """The carry after the steps for these rows, and their `ys`."""
        body = self.params["jaxpr"]

        def step(carry: Sequence[Any], row: Sequence[Any]) -> list[Any]:
            return _jax.evaluate(body, *self.consts, *carry, *row)

        avals = scan_operands(self.params, body.in_avals)[1]
        return self.parted(scan_rows(self.params, rows, step, avals, carry, self.xs))


def unrolled(params: Params, *operands: Any) -> list[Any]:
    """The results of a scan, from a Python loop."""
    steps, stacks = ScanSteps(params, operands), {}
    carry = steps.init
    for i, row in enumerate(rows_in_order(params)):
        carry, stacks[row] = steps.parted(_jax.evaluate(params["jaxpr"], *steps.inputs(carry, i)))
    return [*carry, *map(jnp.stack, zip(*(stacks[row] for row in sorted(stacks)), strict=True))]


def scan_at_once(step: Callable[..., Any], init: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
    """`lax.scan`. If the carry follows from each row alone, all steps run side by side."""
    first, rows, tree = jax.tree.leaves(init), jax.tree.leaves(xs), jax.tree.structure((init, xs))
    length, count, trees = len(rows[0]), len(first), []

    def flat(*args: Any) -> list[Any]:
        carry, ys = step(*jax.tree.unflatten(tree, args))
        trees.append(jax.tree.structure((carry, ys)))
        return jax.tree.leaves((carry, ys))

    avals = [*map(jax.typeof, first), *(mapped_aval(length, 0, jax.typeof(x)) for x in rows)]
    body, consts = _jax.closure_convert(_jax.trace(flat, avals))
    handed_on = _jax.prune(body, [i < count for i in range(len(body.out_avals))])
    inner, run = handed_on.jaxpr, functools.partial(_jax.evaluate, body, *consts)
    read = {id(v) for v in (*inner.outvars, *(v for eqn in inner.eqns for v in eqn.invars))}
    is_sequential = any(id(v) in read for v in inner.invars[len(consts) : len(consts) + count])
    if is_sequential or body.effects or not length:

        def traced(carry: Any, row: Any) -> Any:
            outs = run(*carry, *row)
            return outs[:count], outs[count:]

        last, ys = lax.scan(traced, first, rows, reverse=reverse)
    else:
        after = jax.vmap(functools.partial(_jax.evaluate, handed_on, *consts, *first))(*rows)
        pairs = zip((jnp.expand_dims(x, 0) for x in first), after, strict=True)
        before = [jnp.concatenate([b[1:], a] if reverse else [a, b[:-1]]) for a, b in pairs]
        last, ys = [x[0 if reverse else -1] for x in after], jax.vmap(run)(*before, *rows)[count:]
    return jax.tree.unflatten(trees[0], [*last, *ys])
