"""Solves a region that is affine in its unknowns, `y = A x + b`.

The slopes are exact: the region holds only linear operations, and neither `stop_gradient` nor a
custom rule is evaluated in it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..execution import matrices
from ..execution.blocks import flatten, pick, unflatten
from ..execution.matrices import Factors
from ..execution.recipes import Recipe
from ..execution.rounding import as_solution
from ..execution.run import QUIET, Binding, Run, conform, place
from ..facts.constants import constant, evaluating
from ..facts.precision import epsilon
from ..graph.graph import Op, Var, is_float
from ..graph.masks import ALL, Mask
from ..graph.primitives import ADDITIVE, BILINEAR, SUMS
from ..graph.rule import BATCH_AXES, Obstacle, State, Step, rule_of

Apply = Callable[[Op, list[Any]], Sequence[Any]]


class Region(NamedTuple):
    """Operations between some unknown elements and some credited ones.

    Attributes:
        ops: Each with the elements of its operands that it needs, and the unknown ones of those.
        rows: The credited elements.
        inner: The unknown elements on the way.
        columns: The elements to solve for.
        blocks: The `Blocks` of its Jacobian, once it has stopped growing.
        recipes: How its known factors were computed.
    """

    ops: list[tuple[Op, list[Mask], list[Mask]]]
    rows: dict[Var, Mask]
    inner: dict[Var, Mask]
    columns: dict[Var, Mask]
    blocks: Any = None
    recipes: Sequence[Recipe] = ()

    @property
    def last(self) -> Op:
        return self.ops[-1][0]

    def function(self, run: Run, apply: Apply | None = None) -> Callable[[Any], Any]:
        """The region as a map from the flat columns to the flat rows."""

        def f(flat: Any) -> Any:
            values, made = dict[Var, Any](), dict[Var, Any]()

            def put(var: Var, mask: Mask, value: Any) -> None:
                value = conform(value, var)
                values[var] = value if mask is ALL else run.where(mask, value, run.read(var))

            for var, value in zip(self.columns, unflatten(flat, list(self.columns)), strict=True):
                put(var, self.columns[var], value)
            for op, _, _ in self.ops:
                args = [values[var] if var in values else run.read(var) for var in op.ins]
                outs = (apply or rule_of(op).linear)(op, args)
                made.update(zip(op.outs, outs, strict=True))
                for var in op.outs:
                    if var in self.inner:
                        put(var, self.inner[var], made[var])
            return matrices.precise(flatten([made[var] for var in self.rows]))

        return f

    def jacobians(self, run: Run) -> list[tuple[Any, Any]]:
        """Each group's matrices, and the sizes that their rounding errors are relative to."""
        errors = {own.var: own.errors(run.read) for own in self.recipes}
        slopes, sizes = (
            self.blocks.jacobians(self.function(run, apply), self.origin())
            for apply in (_precisely, functools.partial(_positive, errors))
        )
        dtypes = [v.dtype for op, _, _ in self.ops for v in op.outs if is_float(v)]
        # Half precision has too few digits to allow for more than one rounding.
        coarsest = max(epsilon(dtype) for dtype in dtypes)
        excess = max(1, coarsest / epsilon(slopes[0].dtype) / matrices.ROUNDINGS)
        return [(a, excess * abs(size)) for a, size in zip(slopes, sizes, strict=True)]

    def origin(self) -> Any:
        """The flat columns, all zero."""
        return matrices.precise(flatten([conform(0, var) for var in self.columns]))


def _precisely(op: Op, args: list[Any]) -> Sequence[Any]:
    """Multiplies at full precision. An accelerator's rounding would hide a singular matrix."""
    if "precision" in op.params:
        op = dataclasses.replace(
            op, params={**op.params, "precision": (lax.Precision.HIGHEST,) * 2}
        )
    return rule_of(op).linear(op, args)


def _positive(errors: dict[Var, Any], op: Op, args: list[Any]) -> Sequence[Any]:
    """Evaluates an operation without cancellation, with factors as large as `errors` imply."""

    def size(x: Any, var: Var) -> Any:
        if var not in errors or op.name not in BILINEAR:
            return jnp.abs(x)
        explains = errors[var] / (matrices.ROUNDINGS * epsilon(var.dtype))
        return jnp.maximum(jnp.abs(x), explains.astype(var.dtype))

    if op.name in _SIGNED and is_float(op.out):
        args = list(map(size, args, op.ins))
        if op.name in ("sub", "neg"):
            return [args[0] + args[1] if op.name == "sub" else args[0]]
    return rule_of(op).linear(op, args)


_SIGNED = (*ADDITIVE, "div", *BILINEAR)


def affine_step(region: Region, state: State) -> Step | Obstacle:
    """The step that solves a region, or the reason why there is none."""
    blocks, ops = region.blocks, [op for op, _, _ in region.ops]
    reads = [
        (var, need - unknown)
        for op, needs, operands in region.ops
        for var, need, unknown in zip(op.ins, needs, operands, strict=True)
    ]
    reads += [(mask.key, ALL) for mask in region.inner.values() if mask.key]
    factors = (var for op in ops if op.name in BILINEAR for var in op.ins)
    recipes = (Recipe.of(v, state.known) for v in dict.fromkeys(factors) if state.known(v) is ALL)
    region = region._replace(recipes=[own for own in recipes if own.ops and is_float(own.var)])
    reads += [(var, ALL) for own in region.recipes for var in own.leaves]
    moves = all(rule_of(op).is_movement(op, operands) for op, _, operands in region.ops)
    solver: _RegionSolver
    if moves and blocks.is_square:
        solver = _Permutation(region)
    elif excess := blocks.too_large(max(v.size for op in ops for v in op.ins + op.outs)):
        return Obstacle(region.last, False, f"it is linear, but {excess}", BATCH_AXES)
    else:
        solver = _Dense(region)
        if solver.is_singular():
            reason = "the linear map that ends there is singular"
            return Obstacle(region.last, True, reason, "Check its coefficients.")
    return Step(
        ops,
        list(region.rows.items()),
        list(region.columns.items()),
        solver.solve,
        solver.measure,
        reads,
        # Going forwards, terms reach the rows only once the last of them is computed.
        mixes=(blocks.width > 1 and not moves)
        or any(op.index < region.last.index for var in region.rows for op in var.consumers),
        wastes=not blocks.is_square,
    )


class _RegionSolver:
    """Runs an affine step in either direction."""

    def __init__(self, region: Region) -> None:
        self._region, self._blocks = region, region.blocks

    def _linear(self, run: Run) -> tuple[Callable[[Any, Any], Any], Callable[[Any], Any], Any]:
        """Records the log-determinant and the guards, and returns three functions.

        The first solves `f(x) == y`. The others move terms from rows to columns, and back.
        """
        raise NotImplementedError

    def solve(self, run: Run) -> None:
        rows, columns = self._region.rows, list(self._region.columns)
        solve, backwards, _ = self._linear(run)
        f, y = self._region.function(run), flatten([run.read(var) for var in rows])
        values = unflatten(solve(f, y), columns)
        terms: list[Any] = [None] * len(columns)
        if run.mode.per_element:
            terms = unflatten(backwards(flatten([run.terms(var) for var in rows])), columns)
        for var, binding in zip(columns, map(Binding, values, terms), strict=True):
            run.write(var, binding, self._region.columns[var])

    def measure(self, run: Run) -> None:
        region = self._region
        run.evaluate(region.last)
        _, _, forwards = self._linear(run)
        if run.mode.per_element:
            terms = forwards(flatten([run.terms(var) for var in region.columns]))
            for var, own in zip(region.rows, unflatten(terms, list(region.rows)), strict=True):
                run.hand_on(var, place(own, var), region.rows[var])

    def _in_play(self, run: Run, parts: dict[Var, Mask]) -> Any:
        """Flat booleans that say which elements are in these masks, in this run."""
        return flatten([jnp.broadcast_to(m.array(run.read), v.shape) for v, m in parts.items()])


class _Permutation(_RegionSolver):
    """A region that only moves elements, by traced indices. Its inverse is its transpose."""

    def _linear(self, run: Run) -> Any:
        region = self._region
        offset, forwards = jax.linearize(region.function(run), origin := region.origin())
        rows, columns = self._in_play(run, region.rows), self._in_play(run, region.columns)
        transposed = jax.linear_transpose(forwards, origin)

        def backwards(y: Any) -> Any:
            return transposed(jnp.where(rows, y.astype(offset.dtype), jnp.zeros_like(offset)))[0]

        failure = f"The indices of {region.last} are not a permutation."
        run.require((backwards(jnp.ones_like(offset)) == 1) | ~columns, failure)
        run.require((forwards(jnp.ones_like(origin)) == 1) | ~rows, failure)
        return (
            lambda f, y: backwards(y - f(origin)),
            backwards,
            lambda terms: forwards(terms.astype(origin.dtype)),
        )


class _Dense(_RegionSolver):
    """Solves each block of the Jacobian with a factorisation."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._constant = _constant_factors(region)

    def is_singular(self) -> bool:
        return not all(np.all(np.asarray(factors.ok)) for factors in self._constant or ())

    def _factors(self, run: Run) -> list[Factors]:
        region, blocks = self._region, self._blocks
        failure = f"The linear map that ends in {region.last} is singular."
        traced = any(mask.key for mask in region.rows.values())
        rows = self._in_play(run, region.rows) if traced else None
        actives = [pick(rows, group.rows[:, 0]) if traced else None for group in blocks.groups]
        return [
            matrices.guarded(run, matrices.factor, a, active, failure, sizes=sizes)
            for (a, sizes), active in zip(region.jacobians(run), actives, strict=True)
        ]

    def _linear(self, run: Run) -> Any:
        blocks = self._blocks
        groups = list(zip(blocks.groups, self._constant or self._factors(run), strict=True))
        if run.mode.log_det:
            for group, factors in groups:
                run.add(self._region.last, factors.log_det, group.rows.shape[:1])

        def each(how: Any, y: Any) -> Any:
            return blocks.by_column([_solve(how, f, pick(y, group.rows)) for group, f in groups])

        def solve(f: Any, y: Any) -> Any:
            x = each(Factors.solve_sharded, y - f(self._region.origin()))
            return as_solution(x, lambda x: each(Factors.solve_errors, y - f(x)))

        def backwards(terms: Any) -> Any:
            return blocks.by_column([pick(terms, g.rows) + f.log_det[:, None] for g, f in groups])

        def forwards(terms: Any) -> Any:
            return blocks.by_row([pick(terms, g.columns) + f.log_det[:, None] for g, f in groups])

        return solve, backwards, forwards


def _solve(how: Any, factors: Factors, y: Any) -> Any:
    """`y` has a row for each block. The blocks may all share one matrix."""
    solve = functools.partial(how, factors)
    return solve(y.T[None])[0].T if len(factors.ok) == 1 else solve(y[..., None])


def _constant_factors(region: Region) -> list[Factors] | None:
    """If every coefficient is a constant, the matrix is factored once and for all."""
    run = Run(QUIET)
    for op, needs, operands in region.ops:
        if any(mask.key for mask in needs) or not all(v.aval.sharding.mesh.empty for v in op.outs):
            return None
        additive = op.name in SUMS or rule_of(op).is_movement(op, operands)
        if not additive and sum(map(bool, operands)) > 1:
            return None
        for var, unknown in zip(op.ins, operands, strict=True):
            if unknown or (additive and jnp.issubdtype(var.dtype, jnp.inexact)):
                if var not in run.pieces:  # An offset, which has no part in the slopes.
                    run.write(var, Binding(np.zeros(var.shape, var.dtype)))
            elif (value := constant(var)) is None:
                return None
            else:
                run.write(var, Binding(value))
    for var in (leaf for own in region.recipes for leaf in own.leaves):
        run.write(var, Binding(constant(var)))
    with evaluating():
        return [_factor_once(*pair) for pair in jax.device_get(region.jacobians(run))]


def _factor_once(a: np.ndarray, sizes: np.ndarray) -> Factors:
    if (a == a[:1]).all():
        a, sizes = a[:1], sizes.max(0, keepdims=True)
    return matrices.factor(jnp.asarray(a), sizes)
