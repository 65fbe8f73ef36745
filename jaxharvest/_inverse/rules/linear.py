"""The rules of primitives that mix the elements of vectors: products, solves and running totals.

Each rule undoes whole vectors at a time. What is left over goes to the solver of affine regions.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._interpreter import gathered
from ..execution import matrices
from ..execution.matrices import Factor, Factors, precise
from ..execution.recipes import Recipe
from ..execution.rounding import as_solution
from ..execution.run import Binding, Run, conform, outside_range
from ..facts.bounds import zeros
from ..facts.constants import constant, evaluating
from ..graph.graph import Op, Var, is_complex, is_float
from ..graph.links import Axes, Link
from ..graph.masks import ALL, Mask, Shape, ranked
from ..graph.rule import OR_CUSTOM, InverseRule, Known, Obstacle, Part, State, Step, register
from .scalars import log_abs, not_onto

_MORE = "Return as many values as there are inputs."


def whole_vectors(link: Link, x: Var, y: Var, state: State) -> tuple[Mask, Mask]:
    """The vectors that are wholly unknown in `x` and credited in `y`, as a mask of each array."""
    solved = ~link.pull(~(state.credit(y) & link.push(~state.known(x))))
    return solved, link.push(solved)


class _Vectors(NamedTuple):
    """Lays an array out as `[matrix, element, vector]`: the vectors that each matrix multiplies.

    The fields say which of the array's axes merge into the first two.
    """

    shape: Shape
    matrix: Sequence[int]
    element: Sequence[int]
    groups: int = 1  # The elements fall into this many vectors, each with its own matrix.
    rest: Sequence[int] = ()  # The order of the other axes, if it is not their own.

    @property
    def _order(self) -> list[int]:
        first = [*self.matrix, *self.element, *self.rest]
        return first + [axis for axis in range(len(self.shape)) if axis not in first]

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.element) // self.groups

    def of(self, array: Any) -> Any:
        count = math.prod(self.shape[axis] for axis in self.matrix) * self.groups
        # Only the first axis of vectors can stay split over devices, once they are merged.
        vectors = self._order[len(self.matrix) + len(self.element) :]
        return gathered(array, vectors[:1]).transpose(self._order).reshape(count, self.length, -1)

    def back(self, stack: Any) -> Any:
        order = self._order
        return stack.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))


class _MatrixSystem(NamedTuple):
    """An operation as `y = A x`. `matrix` takes the value of its operand `a` to a stack of A's.

    `how` factors them. By default that depends on whether they are triangular.
    """

    op: Op
    x: Var
    a: Var
    xs: _Vectors
    ys: _Vectors
    matrix: Callable[[Any], Any]
    how: Factor | None = None

    def steps(self, link: Link, state: State) -> Iterator[Step | Obstacle]:
        op = self.op
        if is_complex(self.x) or is_complex(self.a):
            yield Obstacle(op, False, "its operands are complex")
        elif not is_float(self.x):
            yield not_onto(op)
        elif self.xs.length > self.ys.length:
            yield Obstacle(op, True, f"it maps {self.xs.length} numbers to {self.ys.length}", _MORE)
        elif self.xs.length == 1 or self.xs.length < self.ys.length:
            yield Obstacle.partly_known(op)
        else:
            solved, spent = whole_vectors(link, self.x, op.out, state)
            how = self.how or self._structure(state)
            yield self._step(solved, spent, how, state) if solved else Obstacle.partly_known(op)

    def _structure(self, state: State) -> Factor:
        zero = zeros(self.a, state.known).surely
        if zero:
            nonzero = ~self.matrix(zero.bits(self.a.shape))
            for lower, beyond in ((True, np.triu(nonzero, 1)), (False, np.tril(nonzero, -1))):
                if not beyond.any():
                    return functools.partial(matrices.triangular, lower=lower)
        return matrices.factor

    def _step(self, solved: Mask, spent: Mask, how: Factor, state: State) -> Step | Obstacle:
        op, recipe, settled = self.op, Recipe.of(self.a, state.known), None

        def errors(read: Callable[[Var], Any]) -> Any:
            own = recipe.errors(read)
            if own is None:
                return None
            # A solve puts ones on a unit diagonal, which have no error.
            return self._matrices(own) - self._matrices(jnp.zeros_like(own))

        if recipe.is_imported:
            op.setting.imported[op] = None
        elif solved is ALL and (value := constant(self.a)) is not None:
            with evaluating():
                settled = how(self._matrices(value), errors=errors(constant))
            if not np.all(np.asarray(settled.ok)):
                return Obstacle(op, True, "its matrix is singular", "Check the matrix.")

        def factors(run: Run) -> Factors:
            vectors: Any = self.x.size // self.xs.length
            active = None
            if solved is not ALL:
                vectors = self.xs.of(jnp.broadcast_to(solved.array(run.read), self.x.shape))
                vectors = vectors[:, 0].sum(-1)
                active = vectors > 0
            failure = f"The matrix of {op} is singular."
            found = settled or matrices.guarded(
                run, how, self._matrices(run.read(self.a)), active, failure, errors=errors(run.read)
            )
            if recipe.is_imported and run.mode.tracks:
                run.require(found.ok, failure, on_errors=True)
            if run.mode.log_det:
                each = vectors // len(found.log_det) if active is None else run.real(vectors)
                run.add(op, run.real(found.log_det) * each)
            return found

        def solve(run: Run) -> None:
            found, y = factors(run), self.ys.of(precise(run.read(op.out)))
            x = self.xs.back(found.solve_sharded(y.astype(found.log_det.dtype)))

            def correction(x: Any) -> Any:
                own = conform(run.where(solved, x, 0), self.x)
                (made,) = run.apply(op, [own if v is self.x else run.read(v) for v in op.ins])
                miss = run.where(spent, precise(run.read(op.out)) - made, 0)
                return self.xs.back(found.solve_errors(self.ys.of(miss).astype(x.dtype)))

            run.write(self.x, Binding(as_solution(x, correction)), solved)

        def measure(run: Run) -> None:
            run.evaluate(op)
            factors(run)

        parts: list[Part] = [(var, ALL) for var in (self.a, *recipe.leaves)]
        return Step([op], [(op.out, spent)], [(self.x, solved)], solve, measure, parts, mixes=True)

    def _matrices(self, a: Any) -> Any:
        dtype = jnp.promote_types(self.op.out.dtype, jnp.float32)
        return self.matrix(gathered(jnp.asarray(a, dtype)))


class _Bilinear(InverseRule):
    filler, refusal = None, (False, "both of its operands depend on the unknown value")

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return not all(unknown)


class _Dot(_Bilinear):
    def axes(self, op: Op) -> tuple[list[list[int]], list[int]]:
        """Numbers the axes of the operands and of the result, as `einsum` takes them."""
        summed, batch = op.params["dimension_numbers"]
        rank = len(op.out.shape)
        free = iter(range(len(batch[0]), rank))
        operands = []
        for var, own_summed, own_batch in zip(op.ins, summed, batch, strict=True):
            fixed = {axis: i for i, axis in enumerate(own_batch)}
            fixed |= {axis: rank + i for i, axis in enumerate(own_summed)}
            operands.append([fixed[a] if a in fixed else next(free) for a in range(len(var.shape))])
        return operands, list(range(rank))

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        operands, result = self.axes(op)
        for i, (var, axes) in enumerate(zip(op.ins, operands, strict=True)):
            yield i, 0, Axes(var.shape, op.out.shape, [a if a in result else None for a in axes])

    def _sparse(self, op: Op, known: Known) -> tuple[int, np.ndarray] | None:
        """If one operand is known and has zeros: the other one's index, and the nonzero places."""
        for i, var in enumerate(op.ins):
            if known(var) is ALL and (zero := zeros(var, known).surely):
                return 1 - i, _counts(~zero, var)
        return None

    def forward(self, op: Op, known: Known) -> list[Mask]:
        (result,) = super().forward(op, known)
        if sparse := self._sparse(op, known):
            (i, nonzero), (axes, out) = sparse, self.axes(op)
            unknown = _counts(~known(op.ins[i]), op.ins[i])
            result |= Mask.where(
                np.einsum(unknown, axes[i], nonzero, axes[1 - i], out, optimize=True) == 0
            )
        return [result]

    def needs(self, op: Op, wanted: Sequence[Mask], known: Known) -> list[Mask]:
        needs = super().needs(op, wanted, known)
        if sparse := self._sparse(op, known):
            (i, nonzero), (axes, out) = sparse, self.axes(op)
            used = np.einsum(
                _counts(wanted[0], op.out), out, nonzero, axes[1 - i], axes[i], optimize=True
            )
            needs[i] &= Mask.where(used > 0)
            needs[1 - i] = ALL
        return needs

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        unknown = [i for i, var in enumerate(op.ins) if state.known(var) is not ALL]
        if len(unknown) > 1:
            yield Obstacle(op, *self.refusal)
            return
        (i,), (summed, batch) = unknown, op.params["dimension_numbers"]
        x, a, (axes, out) = op.ins[i], op.ins[1 - i], self.axes(op)
        free = [axis for axis in range(len(a.shape)) if axis not in (*summed[1 - i], *batch[1 - i])]
        xs = _Vectors(x.shape, batch[i], summed[i])
        ys = _Vectors(op.out.shape, out[: len(batch[i])], [axes[1 - i][axis] for axis in free])
        order = [*batch[1 - i], *free, *summed[1 - i]]
        matrix = lambda a: a.transpose(order).reshape(-1, ys.length, xs.length)  # noqa: E731
        yield from _MatrixSystem(op, x, a, xs, ys, matrix).steps(self.links(op)[i][2], state)


def _counts(mask: Mask, var: Var) -> np.ndarray:
    return ranked(mask.possibly.table[..., 0], len(var.shape)).astype(np.float32)


class _Convolution(_Bilinear):
    def _is_pointwise(self, op: Op) -> bool:
        params = op.params
        _, kernel, _ = params["dimension_numbers"]
        sizes = [*(op.ins[1].shape[axis] for axis in kernel[2:]), params["batch_group_count"]]
        steps = [*params["window_strides"], *params["lhs_dilation"]]
        return set(sizes + steps) == {1} and not np.any(params["padding"])

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        (x, kernel), (inner, _, outer) = op.ins, op.params["dimension_numbers"]
        kept = dict(zip(inner[2:], outer[2:], strict=True)) if self._is_pointwise(op) else {}
        if op.params["batch_group_count"] == 1:
            kept[inner[0]] = outer[0]
        if op.params["feature_group_count"] == x.shape[inner[1]] == op.out.shape[outer[1]]:
            kept[inner[1]] = outer[1]
        yield 0, 0, Axes(x.shape, op.out.shape, [kept.get(axis) for axis in range(len(x.shape))])
        yield 1, 0, Axes.dense(kernel.shape, op.out.shape)

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        (x, a), (inner, kernel, outer) = op.ins, op.params["dimension_numbers"]
        if state.known(a) is not ALL and state.known(x) is not ALL:
            yield Obstacle(op, *self.refusal)
        elif state.known(a) is not ALL or not self._is_pointwise(op):
            yield Obstacle(op, False, "its result has fewer known values than it has unknown")
        else:
            groups = op.params["feature_group_count"]
            xs = _Vectors(x.shape, [], [inner[1]], groups, [inner[0], *inner[2:]])
            ys = _Vectors(op.out.shape, [], [outer[1]], groups, [outer[0], *outer[2:]])
            matrix = lambda a: a.transpose(kernel).reshape(groups, ys.length, xs.length)  # noqa: E731
            yield from _MatrixSystem(op, x, a, xs, ys, matrix).steps(self.links(op)[0][2], state)


class _TriangularSolve(InverseRule):
    def _axis(self, op: Op) -> int:
        return len(op.out.shape) - 1 - op.params["left_side"]

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        (a, b), rank = op.ins, len(op.out.shape)
        yield 0, 0, Axes.aligned(a.shape, b.shape, [rank - 2, rank - 1])
        yield 1, 0, Axes.aligned(b.shape, b.shape, [self._axis(op)])

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return not unknown[0]

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        (a, b), params, size = op.ins, op.params, op.ins[0].shape[-1]
        if state.known(a) is not ALL:
            yield Obstacle(op, False, "its matrix depends on the unknown value")
            return

        def matrix(a: Any) -> Any:
            a = (jnp.tril if params["lower"] else jnp.triu)(a.reshape(-1, size, size))
            a = jnp.where(np.eye(size, dtype=bool), 1, a) if params["unit_diagonal"] else a
            return a if params["transpose_a"] != params["left_side"] else a.mT

        stack = _Vectors(b.shape, range(len(b.shape) - 2), [self._axis(op)])
        system = _MatrixSystem(op, b, a, stack, stack, matrix, matrices.inverted)
        yield from system.steps(self.links(op)[1][2], state)


class _Reduction(InverseRule):
    refusal = (True, "it merges several unknown elements into one", _MORE)

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        kept = iter(range(len(op.out.shape)))
        shape = op.ins[0].shape
        axes = [None if axis in op.params["axes"] else next(kept) for axis in range(len(shape))]
        yield 0, 0, Axes(shape, op.out.shape, axes)

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return op.name == "reduce_sum"


class _Linear(InverseRule):
    """No step undoes it alone, but it may be a part of an affine region."""

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return True


class _Ordering(InverseRule):
    refusal = (True, "it forgets the order of its operand", "Leave it out" + OR_CUSTOM)


class _Batched(InverseRule):
    """No step undoes it, but it treats each matrix of a batch apart."""

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        shape = op.ins[0].shape
        for j, result in enumerate(op.outs):
            yield 0, j, Axes(shape, result.shape, [*range(len(shape) - 2), None, None])


class _RunningTotal(NamedTuple):
    """A running total, from which each element follows given the total before it.

    Attributes:
        element: An element, from its total and the one before.
        log_slope: log|d total / d element|, from the element and both totals.
        valid: Whether one total can follow the other.
    """

    start: float
    element: Callable[[Any, Any], Any]
    log_slope: Callable[[Any, Any, Any], Any] | None = None
    valid: Callable[[Any, Any], Any] | None = None


_TOTALS = {
    "cumsum": _RunningTotal(0, lambda y, before: y - before),
    "cumprod": _RunningTotal(
        1,
        lambda y, before: y / before,
        lambda x, y, before: log_abs(before),
        lambda y, before: before != 0,
    ),
    "cumlogsumexp": _RunningTotal(
        -np.inf,
        lambda y, before: y + jnp.log(-jnp.expm1(before - y)),
        lambda x, y, before: x - y,
        lambda y, before: y > before,
    ),
}


class _Cumulative(InverseRule):
    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        yield 0, 0, Axes.aligned(op.out.shape, op.out.shape, [op.params["axis"]])

    def _running(self, op: Op, how: np.ufunc, mask: Mask, backwards: bool) -> Mask:
        axis = op.params["axis"]
        flips = axis if backwards != op.params["reverse"] else ()
        bits = np.flip(ranked(mask.table[..., 0], len(op.out.shape)), flips)
        return Mask.where(np.flip(how.accumulate(bits, axis), flips))

    def forward(self, op: Op, known: Known) -> list[Mask]:
        prefix = self._running(op, np.logical_and, known(op.ins[0]).surely, False)
        return [super().forward(op, known)[0] | prefix]

    def needs(self, op: Op, wanted: Sequence[Mask], known: Known) -> list[Mask]:
        prefix = self._running(op, np.logical_or, wanted[0].possibly, True)
        return [super().needs(op, wanted, known)[0] & prefix]

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return op.name == "cumsum"

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        (x,), y, total = op.ins, op.out, _TOTALS.get(op.name)
        solved, _ = whole_vectors(self.links(op)[0][2], x, y, state)
        if total is None:
            yield Obstacle(op, True, "it forgets the elements that set no record")
        elif total.valid and is_complex(x):
            yield Obstacle(op, False, "its operand is complex")
        elif total.valid and not is_float(x):
            yield not_onto(op)
        elif not solved:
            yield Obstacle.partly_known(op)
        else:
            solve = functools.partial(_solve_total, op, total, solved)
            measure = functools.partial(_measure_total, op, solved)
            yield Step([op], [(y, solved)], [(x, solved)], solve, measure, mixes=True)


def _before(op: Op, totals: Any, start: float) -> Any:
    axis, step = op.params["axis"], -1 if op.params["reverse"] else 1
    shift = [(step, -step, 0) if a == axis else (0, 0, 0) for a in range(totals.ndim)]
    return lax.pad(totals, np.array(start, totals.dtype), shift)


def _solve_total(op: Op, total: _RunningTotal, mask: Mask, run: Run) -> None:
    (x,), y = op.ins, run.read(op.out)
    y = precise(y) if is_float(x) else y
    before = _before(op, y, total.start)
    if total.valid:
        y, before = run.where(mask, y, 2.0), run.where(mask, before, 1.0)
        run.require(ok := total.valid(y, before), outside_range(op))
        if run.mode.mends:
            y, before = jnp.where(ok, y, 2.0), jnp.where(ok, before, 1.0)
    element = total.element(y, before)
    if total.log_slope and run.mode.log_det:
        run.add(op, total.log_slope(*map(run.real, (element, y, before))), x.shape, mask)
    run.write(x, Binding(element), mask)


def _measure_total(op: Op, mask: Mask, run: Run) -> None:
    run.evaluate(op)
    if op.name == "cumprod":  # Its results may underflow, which their logarithms do not.
        factors = run.where(mask, _before(op, run.real(run.read(op.ins[0])), 1), 1)
        run.require(factors != 0, f"An operand of {op} is zero.")
        logs = log_abs(jnp.where(factors != 0, factors, 1))
        run.add(op, lax.cumsum(logs, op.params["axis"], op.params["reverse"]))
    elif op.name == "cumlogsumexp":
        run.add(op, run.real(run.read(op.ins[0])) - run.real(run.read(op.out)), mask=mask)


register(_Dot(), "dot_general")
register(_Convolution(), "conv_general_dilated")
register(_TriangularSolve(), "triangular_solve")
register(_Reduction(), "reduce_sum reduce_prod reduce_max reduce_min argmax argmin")
register(_Reduction(), "reduce_and reduce_or reduce_xor")
register(_Linear(), "reduce_window_sum")
register(_Ordering(), "sort top_k")
register(_Batched(), "cholesky eigh")
register(_Cumulative(), "cumsum cumprod cumlogsumexp cummax cummin")
