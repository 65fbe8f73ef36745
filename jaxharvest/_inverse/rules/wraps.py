"""The rules of remainders, which are one-to-one while their operand stays within one period.

The operand's *window* is the interval that it lies in. For `(x + shift) % period` the window is as
wide as the bounds on `x`, which is known when the function is traced. Where it starts follows from
`shift`, when the program runs.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..execution.matrices import precise
from ..execution.run import Binding, Run, conform, outside_range
from ..facts.bounds import bounds, holds
from ..facts.constants import fixed
from ..facts.precision import epsilon
from ..graph.graph import Op, Var, is_float
from ..graph.links import Copies
from ..graph.masks import ALL, NONE, Mask, compress, ranked
from ..graph.primitives import ADDITIVE, SUMS
from ..graph.rule import OR_CUSTOM, Obstacle, Part, State, Step, register, rule_of
from .elementwise import Lossy
from .movement import Identity

# A window is followed back through so many operations.
_DEPTH = 12
_REMEDY = (
    "Pass a constant `domain=(low, high)` of one period at most, which is `(0, k - 1)` for integers"
    + OR_CUSTOM
)


class _Window:
    """The interval of each element of a variable. That of a known element is its value.

    Attributes:
        width: It is infinite where there is no bound, and leaves out the rounding of bounds.
        reads: The known elements that its ends are computed from.
    """

    width: np.ndarray

    def __init__(self, var: Var, state: State, depth: int = _DEPTH) -> None:
        self._var, self._known, self._bounds = var, state.known(var).surely, bounds(var)
        self.reads: list[Part] = [(var, self._known)] if self._known else []
        self._operands: list[_Window] = []
        low, high, _ = self._bounds
        eps = epsilon(var.dtype) if is_float(var) else 0
        with np.errstate(invalid="ignore"):
            width = np.where(
                high - low < np.inf, high - low - eps * (abs(low) + abs(high)) / 2, np.inf
            )
            if (
                depth
                and self._known is not ALL
                and (op := var.producer)
                and _is_followed(op, state)
            ):
                operands = [_Window(own, state, depth - 1) for own in op.ins]
                derived = _width(op, op.outs.index(var), [own.width for own in operands])
                self._is_derived = compress(np.asarray(derived < width * (1 - 4 * eps)))
                if self._is_derived.any():
                    self._operands, width = operands, np.where(self._is_derived, derived, width)
                    self.reads += [part for own in operands for part in own.reads]
        self.width = compress(np.where(self._known.table[..., 0], 0, width))

    def end(self, run: Run, side: int) -> Any:
        """One of its two ends. They need not be in order."""
        var = self._var
        if self._known is ALL:
            return run.read(var)
        bound = self._bounds[side]
        end = jnp.asarray(np.where(np.isfinite(bound), bound, 0).astype(var.dtype))
        if self._operands and (op := var.producer):
            args = [
                conform(own.end(run, side), v)
                for own, v in zip(self._operands, op.ins, strict=True)
            ]
            made = args if isinstance(rule_of(op), Identity) else op.evaluate(args)
            end = jnp.where(self._is_derived, conform(made[op.outs.index(var)], var), end)
        return run.where(self._known, run.read(var), end) if self._known else end


def _is_followed(op: Op, state: State) -> bool:
    unknown = [NONE if state.known(var) is ALL else ALL for var in op.ins]
    if op.name in ("mul", "div"):
        factors = op.ins[op.name == "div" :]
        return is_float(op.out) and any(fixed(var) is not None for var in factors)
    if op.name == "convert_element_type" and op.ins[0].dtype == op.out.dtype:
        return True
    if op.name == "convert_element_type" and not is_float(op.ins[0]):
        return False
    moves = rule_of(op).is_movement(op, unknown) and op.name != "scatter-add"
    return moves or op.name in ADDITIVE


def _width(op: Op, result: int, widths: Sequence[np.ndarray]) -> np.ndarray:
    if op.name in SUMS:
        return np.where(np.minimum(*widths) == 0, np.maximum(*widths), np.inf)
    if op.name in ("mul", "div"):
        i = int(fixed(op.ins[1]) is not None)
        factor = np.abs(np.asarray(fixed(op.ins[i]), float))
        with np.errstate(divide="ignore"):
            width = widths[1 - i] * (factor if op.name == "mul" else 1 / factor)
        return np.where(factor == 0, 0 if op.name == "mul" else np.inf, width)
    if op.name == "select_n":
        which, choices = fixed(op.ins[0]), np.broadcast_arrays(*widths[1:])
        return np.max(choices, 0) if which is None else np.choose(which.astype(int), choices)
    if op.name == "neg" or isinstance(rule_of(op), Identity):
        return widths[result]
    width = np.full((), -1.0)
    for i, j, link in rule_of(op).links(op):
        if j == result and isinstance(link, Copies):
            width = np.maximum(width, link.move(ranked(widths[i], len(link.source)), -1))
    return np.where(width < 0, np.inf, width)


class _Remainder(Lossy):
    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        x, *period = op.ins
        if period and state.known(period[0]) is not ALL:
            yield Obstacle(op, False, "its divisor depends on the value that is being solved for")
            return
        window, mask = _Window(x, state), state.credit(op.out) - state.known(x)
        size = fixed(period[0]) if period else np.array(2 * math.pi)
        fits = window.width < np.inf if size is None else _fits(x, window.width, size.astype(float))
        if solved := mask & Mask.where(fits):
            step = _Unwrapping(op, solved, window, size is None)
            reads = [*window.reads, *((var, ALL) for var in period)]
            yield Step([op], [(op.out, solved)], [(x, solved)], step.solve, step.measure, reads)
        if not holds(fits, mask):
            yield Obstacle(op, True, "its operand may range over more than one period", _REMEDY)


def retried(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    """A solver. A shift may become known while the operand does not, which wakes no rule."""
    for op in stuck:
        if isinstance(rule := rule_of(op), _Remainder):
            yield from itertools.islice(rule.backward(op, state), 1)


def _fits(x: Var, width: Any, period: Any) -> Any:
    """For floats a whole period fits, whose two ends count as one point."""
    if not is_float(x):
        return width < abs(period)
    return (width <= abs(period) * (1 + epsilon(x.dtype))) & (period != 0)


class _Unwrapping:
    """Finds the one number in the window that has the remainder."""

    def __init__(self, op: Op, mask: Mask, window: _Window, checks_period: bool) -> None:
        self._op, self._mask, self._window, self._checks_period = op, mask, window, checks_period

    def _require(self, run: Run, ok: Any, failure: str) -> None:
        run.require(run.where(self._mask, ok, True), failure)

    def _checked(self, run: Run) -> tuple[Any, Any, Any]:
        """The period, and the ends of the window."""
        op, (x, *own) = self._op, self._op.ins
        period = jnp.asarray(run.read(own[0]) if own else 2 * math.pi, x.dtype)
        ends = [lax.stop_gradient(self._window.end(run, side)) for side in (0, 1)]
        low, high, width = jnp.minimum(*ends), jnp.maximum(*ends), self._window.width
        width = np.where(width < np.inf, width, 0)
        if not is_float(x):
            width = width.astype(x.dtype)
            self._require(run, high - low == width, f"The operand of {op} may overflow.")
        if self._checks_period:
            failure = f"The operand of {op} ranges over more than one period."
            self._require(run, _fits(x, width, period), failure)
        return jnp.where(period == 0, 1, period), low, high

    def solve(self, run: Run) -> None:
        op = self._op
        unwrap = self._floats if is_float(op.out) else self._integers
        x, ok = unwrap(jnp.asarray(run.read(op.out)), *self._checked(run))
        self._require(run, ok, outside_range(op))
        run.write(op.ins[0], Binding(x, run.terms(op.out)), self._mask)

    def _integers(self, y: Any, period: Any, low: Any, high: Any) -> tuple[Any, Any]:
        size = abs(period)
        wanted, first = y % size, low % size
        offset = jnp.where(wanted >= first, wanted - first, wanted + (size - first))
        x = conform(low + offset, self._op.ins[0])
        (again,) = self._op.evaluate([x, conform(period, self._op.ins[1])])
        return x, (offset <= high - low) & (again == y)

    def _floats(self, *arrays: Any) -> tuple[Any, Any]:
        name, eps = self._op.name, epsilon(self._op.out.dtype)
        y, period, low, high = map(precise, arrays)
        size = abs(period)
        # Of the two ends of a whole period, the lower one is taken.
        blur = eps * (abs(low) + size) * (2 if eps < 1e-6 else 0.5)
        x = y + size * lax.stop_gradient(jnp.ceil((low - blur - y) / size))
        slack = min(256 * eps, max(eps, 1e-4)) * size + blur
        middle = 0 if name == "wrapped_angle" else period / 2
        if name == "rem":  # Its result has the sign of its operand.
            middle = jnp.sign(x) * size / 2
        ok = (x <= high + slack) & (abs(y - middle) <= size / 2 + slack)
        return lax.stop_gradient(jnp.clip(x, low, high)) + (x - lax.stop_gradient(x)), ok

    def measure(self, run: Run) -> None:
        op = self._op
        run.evaluate(op)
        if self._checks_period or not is_float(op.out):
            self._checked(run)
        if run.mode.per_element:
            run.hand_on(op.out, run.terms(op.ins[0]), self._mask)


register(_Remainder(), "rem remainder wrapped_angle")
