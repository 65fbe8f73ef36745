"""The rules that take complex numbers apart, put them together, and Fourier transform them.

A complex element has one credit, and counts twice in a log-determinant. What these rules and those
of `scalars.py` cannot undo is tried again in real arithmetic (`lowering/complexes.py`).
"""

import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from ..execution.run import Binding, Run, conform
from ..graph.graph import Op, Var, is_complex
from ..graph.links import Axes, Link
from ..graph.masks import Mask
from ..graph.rule import InverseRule, Obstacle, State, Step, register, rule_of
from ..lowering.complexes import hartley
from .elementwise import Elementwise
from .linear import whole_vectors
from .movement import Identity, passing


class _RealLinearMap(Elementwise):
    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return True


class _Conjugate(_RealLinearMap):
    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        (x,), y = op.ins, op.out
        if not is_complex(x):
            yield Obstacle(op, False, "its operand is real, and its result is complex")
        elif mask := state.credit(y) - state.known(x):
            step = passing(op, [(x, y, mask)])
            step.solve = lambda run: run.write(
                x, Binding(jnp.conj(run.read(y)), run.terms(y)), mask
            )
            yield step


class _Joining(_RealLinearMap):
    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        z, (real, imag) = op.out, op.ins
        mask = state.credit(z) - state.known(real) - state.known(imag)
        if real is imag or not mask:
            yield Obstacle(op, False, "only one of its parts is unknown")
            return

        def solve(run: Run) -> None:
            terms = run.terms(z) / 2 if run.mode.per_element else None
            for var, part in ((real, jnp.real), (imag, jnp.imag)):
                run.write(var, Binding(part(run.read(z)), terms), mask)

        def measure(run: Run) -> None:
            run.evaluate(op)
            if run.mode.per_element:
                run.hand_on(z, run.terms(real) + run.terms(imag), mask)

        yield Step([op], [(z, mask)], [(real, mask), (imag, mask)], solve, measure)


class _Part(_RealLinearMap):
    """`real` and `imag` are undone together."""

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        (z,) = op.ins
        parts = {own.name: own for own in z.consumers if own.name in ("real", "imag")}
        ops, outs = (
            sorted(parts.values(), key=lambda own: own.index),
            [own.out for _, own in sorted(parts.items())][::-1],
        )
        mask = (state.credit(outs[0]) & state.credit(outs[-1])) - state.known(z)
        if len(parts) < 2 or not mask or _is_left_to_a_region(z):
            yield Obstacle(op, False, "only one part of its complex operand is known")
            return

        def solve(run: Run) -> None:
            value = lax.complex(*(conform(run.read(var), var) for var in outs))
            terms = sum(map(run.terms, outs)) if run.mode.per_element else None
            run.write(z, Binding(value, terms), mask)

        def measure(run: Run) -> None:
            for own in ops:
                run.evaluate(own)
                if run.mode.per_element:
                    run.hand_on(own.out, run.terms(z) / 2, mask)

        # Going forwards, terms reach the first part only once the second is computed.
        is_late = any(user.index < ops[1].index for user in ops[0].out.consumers)
        yield Step(ops, [(var, mask) for var in outs], [(z, mask)], solve, measure, mixes=is_late)


def _is_left_to_a_region(z: Var) -> bool:
    """An affine region can pass through any linear operation, if its own ends are real."""
    while (op := z.producer) and isinstance(rule_of(op), Identity):
        z = op.ins[op.outs.index(z)]
    return op is not None and op.name in ("triangular_solve", "scatter-add", "scatter-sub")


class _Fourier(InverseRule):
    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        rank = len(op.out.shape)
        mixed = range(rank - len(op.params["fft_lengths"]), rank)
        yield 0, 0, Axes.aligned(op.ins[0].shape, op.out.shape, mixed)

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        """A filter would make a dense region. In real arithmetic it has blocks of two."""
        return op.name == "hartley"

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        (x,), y, lengths = op.ins, op.out, op.params["fft_lengths"]
        solved, _ = whole_vectors(self.links(op)[0][2], x, y, state)
        if x.dtype != y.dtype or not solved:
            yield Obstacle.partly_known(op)
            return
        count, forwards = math.prod(lengths), op.params.get("fft_type") == lax.FftType.FFT
        log_slope = math.log(count) * (0.5 if op.name == "hartley" else 1 if forwards else -1)

        def record(run: Run) -> None:
            if run.mode.log_det:
                run.add(op, log_slope, x.shape, solved)

        def solve(run: Run) -> None:
            own = conform(run.read(y), y)
            other = lax.FftType.IFFT if forwards else lax.FftType.FFT
            own = (
                hartley(own, lengths) / count
                if op.name == "hartley"
                else lax.fft(own, other, lengths)
            )
            run.write(x, Binding(own), solved)
            record(run)

        def measure(run: Run) -> None:
            run.evaluate(op)
            record(run)

        yield Step([op], [(y, solved)], [(x, solved)], solve, measure, mixes=True)


register(_Conjugate(), "conj")
register(_Joining(), "complex")
register(_Part(), "real imag")
register(_Fourier(), "fft hartley")
