"""Solves what no proof covers, if the user vouches that the function is one-to-one.

It takes the smallest region that has as many credited elements as unknown ones, and searches for a
root of each independent block: by iteration in a contraction (`iteration.py`), and else by Newton's
method (`newton.py`). Any root is then the only one, so it is enough to check the answer.
Derivatives and the log-determinant come from the region's Jacobian.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _jax
from ...._program import all_equations, inner_jaxprs
from ...execution import implicit, matrices
from ...execution.blocks import Blocks, flatten, pick, unflatten
from ...execution.rounding import as_solution, exact, explains, is_tracking, second_opinion, tracked
from ...execution.run import Binding, Run, conform, place
from ...facts.bounds import bounds, may_be_singular
from ...facts.constants import fixed
from ...facts.domain import traced_bounds
from ...facts.precision import epsilon, hidden_cast
from ...facts.propagation import coarsest
from ...graph.graph import GraphSetting, Op, Var, is_float, live_operands, memoised
from ...graph.masks import ALL, NONE, Mask, TangledError
from ...graph.rule import BATCH_AXES, OR_CUSTOM, Obstacle, State, Step, only_moves, rule_of
from ...planner.affine import Region
from ...planner.regions import first_group, growing
from ...rules import refinement
from ...rules.elementwise import Elementwise, is_lossy
from ..scalar.pointwise import steadily
from ..span import applied, interior, note_need, off_kinks, passed_on, safe_operands, shortest_spans
from . import iteration, newton
from .slopes import TrueSlopes, has_jax_rule, needs_its_rule, rewritten, trusts_a_rule

# A search takes the dense Jacobian of blocks up to this width, and otherwise only products with it.
_DENSE = 1024


def enabled(setting: GraphSetting) -> GraphSetting:
    """The setting in which the planner has this solver as its last resort."""
    assume = setting.assume | {"bijective"}
    return dataclasses.replace(setting, assume=assume, searches=True, seals=needs_its_rule)


def bijections(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    roots = [op for op in stuck if op.setting.searches and _may_end(op, state)]
    with contextlib.suppress(TangledError):
        if region := _smallest(roots, state):
            yield _System(region, state).step()


def contractions(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    """For a region of the form `x + g(x)`, where `x` may be several arrays."""
    if not (stuck and "contractive" in stuck[0].setting.assume):
        for root, span in shortest_spans(stuck, state):
            if span.is_residual and not span.is_aligned:
                reason = "it has the form `x + g(x)`, and `g` mixes elements"
                remedy = 'If `g` is a contraction, pass `assume="contractive"`' + OR_CUSTOM
                yield Obstacle(root, False, reason, remedy)
        return
    sums = [
        op for op in stuck if passed_on(op) and op.name != "custom_inverse" and not is_lossy(op)
    ]
    for roots in [sums, *([op] for op in sums if len(sums) > 1)]:
        with contextlib.suppress(TangledError):
            region = next(growing(roots, state, _is_local, splits_blocks=True), None)
            if region and (region := _in_pairs(first_group(region))):
                yield _Contraction(region, state).step()


def _in_pairs(region: Region) -> Region | None:
    """If each result is an unknown array plus something, the region with both in one order."""
    terms = {var: {var} for var in region.columns}
    for op, _, _ in region.ops:
        for operand, result in passed_on(op):
            terms[result] = terms.get(result, set()) | terms.get(operand, set())
    columns = {}
    for var, rows in region.rows.items():
        own = [
            x for x in terms.get(var, ()) if x.shape == var.shape and region.columns[x].same(rows)
        ]
        if len(own) != 1:
            return None
        columns[own[0]] = rows
    labels = dict(
        zip(region.columns, unflatten(region.blocks.columns, [*region.columns]), strict=True)
    )
    if columns.keys() != labels.keys() or len(columns) < len(region.rows):
        return None
    places = np.concatenate([labels[var].ravel() for var in columns])
    return region._replace(columns=columns, blocks=Blocks(region.blocks.rows, places))


def _may_end(op: Op, state: State) -> bool:
    """Not if its result is a step function. If a user's rule declines, its body is not tried."""
    rounds = op.name == "convert_element_type" or hidden_cast(op, state.known)
    is_flat = rounds or (is_lossy(op) and op.name != "rem")
    is_certain = all(state.credit(var).key is None for var in op.outs)
    return is_certain and not is_flat and op.name != "custom_inverse"


def _is_local(op: Op, unknown: Sequence[Mask]) -> bool:
    return op.is_local


def _smallest(roots: list[Op], state: State) -> Region | None:
    """The first region whose unknowns are not tied or confined by what computes them."""
    region = None
    for found in growing(roots, state, _is_local, by_case=False):
        region = first_group(found)
        if all(rule_of(op).is_affine(op, unknown) for op, _, unknown in region.ops):
            return None  # The exact solver has said why not.
        sources = frozenset().union(*(memoised(v, _sources, live_operands) for v in region.columns))
        freedoms = sum((~state.known(var)).count(var.shape) for var in sources)
        is_tied = region.blocks.groups[0].columns.size > freedoms
        if not is_tied and all(
            memoised(var, _fills_bounds, live_operands) for var in region.columns
        ):
            break
    return region if region and not any(state.known(v).key for v in region.columns) else None


def _sources(var: Var) -> frozenset[Var]:
    """The inputs that it may depend on."""
    earlier = [own.facts[_sources] for own in live_operands(var)]
    return frozenset().union(*earlier) if earlier else frozenset([var])


def is_free(var: Var) -> bool:
    """Whether it seems to take any value."""
    low, high, _ = bounds(var)
    is_unbounded = (((low == -np.inf) & (high == np.inf)) | (low == high)).all()
    return is_unbounded and not traced_bounds(var) and memoised(var, _fills_bounds, live_operands)


def _fills_bounds(var: Var) -> bool:
    """Whether it seems to take any value within its bounds. A wrong guess only makes a search fail.

    What follows it is one-to-one only on those values, so a search elsewhere may find a false root.
    """
    op, operands = var.producer, live_operands(var)
    if op is None or any(is_free(own) for own in operands if is_float(own)):
        return True
    keeps_bounds = (isinstance(rule_of(op), Elementwise) and len(operands) == 1) or only_moves(op)
    return keeps_bounds and all(
        own.facts[_fills_bounds] and not traced_bounds(own) if own.live else fixed(own) is not None
        for own in op.ins
    )


class _System:
    """A region whose blocks have one shape, as a function of `[block, column]` arrays."""

    _by_case = False  # Whether a traced predicate may say which elements are unknown.
    _failure = (
        "The search found no input that gives the value at {}. Is it within the function's range?"
    )

    def __init__(self, region: Region, state: State) -> None:
        self._region, self._blocks = region, region.blocks
        (self._group,) = region.blocks.groups
        self._needs, self._unknown = dict[Op, list[Mask]](), dict[Var, Mask]()
        self._reads: dict[Var, Mask] = {}
        for op, _, _ in reversed(region.ops):
            wanted = [region.rows.get(v, NONE) | self._unknown.get(v, NONE) for v in op.outs]
            needs = rule_of(op).needs(op, wanted, state.known)
            needs = needs if self._by_case and op.setting.by_case else [n.possibly for n in needs]
            pairs = zip(op.ins, needs, strict=True)
            self._needs[op] = [need if var.live else ALL for var, need in pairs]
            for var, need in zip(op.ins, self._needs[op], strict=True):
                known = state.known(var) if self._by_case else state.known(var).surely
                note_need(var, need, known, self._unknown, self._reads)
        self._reads.update((mask.key, ALL) for mask in region.rows.values() if mask.key)
        self._ops = list(self._needs)[::-1]
        self._equations = [op.origin.eqn for op in self._ops if op.origin.eqn]
        self._dtypes = [var.dtype for var in (*region.rows, *region.columns)]
        self._dtype = jnp.result_type(np.float32, *(d for d in self._dtypes if d.itemsize > 2))
        self._excess = self._blocks.too_large(max(var.size for var in self._unknown))
        self._is_forward, self._is_doubted, self._runs = True, False, dict[Op, Op]()
        self._steering = 0

    def step(self) -> Step | Obstacle:
        region, last = self._region, self._region.last
        if reason := self._choose_derivative():
            return Obstacle(last, False, reason)
        height, width = self._group.rows.shape[1], self._blocks.width
        if self._excess and not self._is_wide:
            return Obstacle(last, False, f"a search is needed, but {self._excess}", BATCH_AXES)
        last.setting.fragile.update(filter(may_be_singular, self._ops))
        is_read_early = any(op.index < last.index for var in region.rows for op in var.consumers)
        spends, solves, reads = (
            list(parts.items()) for parts in (region.rows, region.columns, self._reads)
        )
        mixes, wastes = width > 1 or is_read_early, height > width
        return Step(
            self._ops, spends, solves, self.solve, self.measure, reads, mixes=mixes, wastes=wastes
        )

    def _choose_derivative(self) -> str | None:
        """Finds a way to differentiate the region, or says why there is none."""
        x = jax.core.ShapedArray(self._group.columns.shape, self._dtype)
        avals, reason = [x, *(var.aval for var in self._reads)], ""
        loops = [eqn for eqn in self._equations if inner_jaxprs(eqn)]
        trusts = any(map(trusts_a_rule, all_equations(loops)))
        self._steering = max(x.size // 2, 1) if trusts else 0
        for strips, self._is_forward in ((True, True), (True, False), (False, True)):
            slopes = TrueSlopes(self._steering) if strips else None
            self._runs = {op: rewritten(op, slopes) for op in self._ops}
            try:
                with self._region.last.retracing():
                    jaxpr = _jax.trace(lambda x, *values: self._linear(x, values), avals)
            except (TypeError, ValueError, RuntimeError) as error:
                reason = reason or str(error).partition("\n")[0].rstrip(".")
                continue
            if implicit.can_run(jaxpr):
                self._is_doubted = trusts or not strips
                return None
        return f"a search needs its derivative, which JAX cannot take ({reason})"

    def _f(self, x: Any, values: Sequence[Any]) -> Any:
        region, known, made = self._region, dict(zip(self._reads, values, strict=True)), {}

        def put(var: Var, value: Any) -> None:
            made[var] = self._unknown[var].choose(known.__getitem__, value, known.get(var, value))

        widens = any(dtype.itemsize <= 2 for dtype in self._dtypes)
        columns = unflatten(self._blocks.by_column([x]), list(region.columns))
        for var, value in zip(region.columns, columns, strict=True):
            put(var, place(value if widens else value.astype(var.dtype), var))
        results = {}
        for op in self._ops:
            args = safe_operands(op, self._needs[op], made, known)
            outs = None if widens else self._by_jax_rule(op, known, made)
            outs = outs or steadily(op, args) or applied(self._runs[op], args, widens)
            if op.name == "stop_gradient" and op.out.size <= self._steering:
                outs = lax.stop_gradient(outs)
            for var, value in zip(op.outs, outs, strict=False):
                results[var] = value
                if var in self._unknown:
                    put(var, value)
        return self._rows(results, columns, known)

    def _rows(self, results: dict[Var, Any], others: Sequence[Any], known: dict[Var, Any]) -> Any:
        """Where a traced predicate leaves a row out, its own column's `others` stand in."""
        arrays = [
            mask.choose(known.__getitem__, results[var], others[i]) if mask.key else results[var]
            for i, (var, mask) in enumerate(self._region.rows.items())
        ]
        return self._gathered(arrays, self._group.rows)

    def _by_jax_rule(self, op: Op, known: dict[Var, Any], made: dict[Var, Any]) -> Any:
        """Evaluates the function of JAX's that ends here. Its body's own slopes may overflow."""
        copies = [own.out for own in op.outs[0].consumers if own.name == "identity"]
        call = copies[0].shortcut if len(op.outs) == len(copies) == 1 else None
        if call is None or not has_jax_rule(call.origin.eqn.primitive, call.params):
            return None
        is_whole = all(
            self._unknown[var] is ALL if var in made else self._reads.get(var) is ALL
            for var in call.ins
        )
        starts_inside = any(var.producer in call.covers for var in self._region.columns)
        if starts_inside or not is_whole:
            return None
        outs = call.evaluate([made.get(var, known.get(var)) for var in call.ins])
        return [outs[call.outs.index(copies[0])]]

    def _gathered(self, arrays: Sequence[Any], places: np.ndarray) -> Any:
        return pick(flatten([jnp.asarray(x, self._dtype) for x in arrays]), places)

    def _linear(self, x: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        """The value, and the `[block, row, column]` derivatives. One probe serves all blocks."""
        f = functools.partial(self._f, values=values)
        x = _jax.vary(x, _jax.varying_axes(v.aval for v in self._region.rows))

        def probed(slopes: Callable[[Any], Any], like: Any, axes: Any) -> Any:
            probes = jnp.eye(like.shape[1], dtype=like.dtype)
            return jax.vmap(lambda e: slopes(jnp.zeros_like(like) + e), out_axes=axes)(probes)

        beside = off_kinks(self._ops, x, all_equations(self._equations))
        if self._is_forward:
            y, jacobians = probed(lambda probe: jax.jvp(f, (beside,), (probe,)), x, (None, 2))
        else:
            y, pull = jax.vjp(f, beside)
            jacobians = probed(lambda probe: pull(probe)[0], y, 1)
        return y if beside is x else f(x), jacobians

    @property
    def _is_wide(self) -> bool:
        can_iterate = self._blocks.is_square and self._is_forward and not self._is_doubted
        return can_iterate and bool(self._excess or self._blocks.width > _DENSE)

    def _limits(self) -> list[Any]:
        def side(var: Var, i: int) -> Any:
            with np.errstate(over="ignore"):
                fixed = bounds(var)[i].astype(self._dtype)
            own = traced_bounds(var).get(i, fixed)
            return jnp.broadcast_to(lax.stop_gradient(own), var.shape)

        columns, places = self._region.columns, self._group.columns
        return [self._gathered([side(var, i) for var in columns], places) for i in (0, 1)]

    def _search(self, y: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        """Each block's root if it is `found`, and else a point where the region is finite."""
        f, eps = functools.partial(self._f, values=values), epsilon(y.dtype)

        def linearised(x: Any) -> newton.Linearised:
            if self._is_wide:
                return newton.matrix_free(f, x)
            return newton.dense(*self._linear(x, values))

        roundoff = jnp.asarray(coarsest(self._equations, self._dtype), self._dtype)
        low, high = self._limits()
        root = newton.search(f, linearised, y, low, high, roundoff)
        if self._is_doubted:  # Errors cannot be followed through the steps of a `while_loop`.
            found = root.miss <= (2 * roundoff) ** (2 / 3)
        else:
            size = jnp.maximum(abs(y).max(-1, keepdims=True), 1)

            is_close, (move, gauge) = root.miss <= 64 * eps, root.drift

            def explained() -> Any:
                fits = explains(lambda: f(exact(root.x)) - y, size).all(-1, keepdims=True)
                # Where its terms cancel, the least slope may be nothing but their rounding. In
                # units of `gauge` it is 1, and it must be over half of its estimated error.
                _, errors = tracked(lambda: jax.jvp(f, (exact(root.x),), (move,))[1], False)
                noise = jnp.linalg.norm(gauge * errors, axis=-1, keepdims=True)
                is_flat = root.is_loose & (noise >= 2)
                return (is_close | fits) & ~is_flat & jnp.isfinite(root.miss)

            hopeless = ~jnp.isfinite(root.miss).all()
            found = second_opinion(is_close & ~root.is_loose, hopeless, explained)
        return jnp.where(found, root.x, root.safe), found

    def _undo(self, x: Any, given: Sequence[Any], change: Any) -> Any:
        """The change in `x` that makes this one in `y`. `given` holds `found`, `y` and values."""
        found, _, *values = given
        if not self._is_wide:
            factors = matrices.factor(_or_identity(found, self._linear(x, values)[1]))
            solve = factors.solve_errors if is_tracking() else factors.solve
            return solve(change[..., None])[..., 0]
        _, slopes = jax.linearize(lambda v: self._f(v.reshape(x.shape), values).ravel(), x.ravel())
        tolerance = (2 * coarsest(self._equations, self._dtype)) ** (2 / 3)
        solved = refinement.solve(
            lambda v: jnp.where(found.all(), slopes(v), v), lambda v: v, tolerance, change.ravel()
        )
        return solved.reshape(x.shape)

    def solve(self, run: Run) -> None:
        region, values = self._region, [run.read(var) for var in self._reads]
        results = {var: run.read(var) for var in region.rows}
        y = self._rows(results, [0.5] * len(results), dict(zip(self._reads, values, strict=True)))
        y = _jax.vary(y, _jax.varying_axes(values))
        x, found = self._search(*lax.stop_gradient((y, values)))
        run.require(found, self._failure.format(region.last))

        def residual(x: Any, given: Sequence[Any]) -> Any:
            return given[1] - self._f(x, given[2:])

        given = [found, y, *values]
        if is_tracking():
            x = as_solution(x, lambda x: self._undo(x, given, residual(x, given)))
        else:
            derived = implicit.implicit if self._is_forward else implicit.in_reverse
            x = jnp.where(found, derived(residual, self._undo, x, given), x)
        log_dets = self._log_dets(run, x, values, found)
        columns, terms = list(region.columns), [None] * len(region.columns)
        if run.mode.per_element:
            own = pick(flatten([run.terms(var) for var in region.rows]), self._group.rows)
            terms = unflatten(self._blocks.by_column([own + log_dets]), columns)
        for var, value, own in zip(
            columns, unflatten(self._blocks.by_column([x]), columns), terms, strict=True
        ):
            run.write(var, Binding(conform(value, var), own), region.columns[var])

    def measure(self, run: Run) -> None:
        region, values = self._region, [run.read(var) for var in self._reads]
        run.evaluate(region.last)
        x = self._gathered([run.read(var) for var in region.columns], self._group.columns)
        log_dets = self._log_dets(run, x, values, jnp.isfinite(x).all(-1, keepdims=True))
        if run.mode.per_element:
            own = pick(flatten([run.terms(var) for var in region.columns]), self._group.columns)
            terms = unflatten(self._blocks.by_row([own + log_dets]), list(region.rows))
            for var, own in zip(region.rows, terms, strict=True):
                run.hand_on(var, place(own, var), region.rows[var])

    def _log_dets(self, run: Run, x: Any, values: Sequence[Any], found: Any) -> Any:
        """Records the log-determinant, and returns that of each block."""
        last = self._region.last
        if not (run.mode.log_det or self._is_doubted):
            return None
        self._blocks.check_log_det(last, max(var.size for var in self._unknown))

        def measured(x: Any, given: Sequence[Any]) -> tuple[Any, Any]:
            y, jacobians = self._linear(x, given[1:])
            jacobians = _or_identity(given[0], jacobians)
            if not run.mode.mends:
                return matrices.log_abs_det(jacobians), (y, jacobians)
            still = matrices.log_abs_det(lax.stop_gradient(jacobians))
            regular = _or_identity(jnp.isfinite(still)[:, None], jacobians)
            log_dets = jnp.where(jnp.isfinite(still), matrices.log_abs_det(regular), still)
            return log_dets, (y, regular)

        if not (self._is_forward or run.mode.per_element):
            measured = implicit.log_det_in_reverse(measured, lambda x, given: self._f(x, given[1:]))
        log_dets, near = measured(x, [found, *values])
        if self._is_doubted:
            at, y, jacobians, still = lax.stop_gradient((x, *near, values))
            f = functools.partial(self._f, values=still)
            agrees = newton.has_slopes(f, at, y, jacobians, self._slope_tolerance())
            failure = (
                f"The derivative of a loop before {last} is not that of its results. Correct its "
                "custom rule, or tighten the tolerances of its solver."
            )
            run.require(agrees | ~found, failure)
        if run.mode.log_det:
            run.add(last, log_dets)
        return run.real(log_dets)[:, None]

    def _slope_tolerance(self) -> Any:
        """About half the digits, which is all that differences resolve.

        The slopes of an adaptive solver hold its steps fixed, and so are off by about its error.
        """
        stops = (e for e in all_equations(self._equations) if e.primitive.name == "stop_gradient")
        adapts = any(eqn.outvars[0].aval.size <= self._steering for eqn in stops)
        resolved = 2 * jnp.sqrt(2 * coarsest(self._equations, self._dtype))
        return jnp.clip(resolved, 4e-3 if adapts else 1e-4, 1 / 32)


class _Contraction(_System):
    """A system `x + g(x)`. It and its derivatives are solved by iteration, with no Jacobian."""

    _by_case = True
    _failure = "The iteration for {} did not converge. Is it a contraction?"

    @property
    def _is_wide(self) -> bool:
        return self._is_forward and not self._is_doubted

    def _iterate(self, f: newton.Rows, y: Any) -> tuple[Any, Any]:
        roundoff = coarsest(self._equations, self._dtype)
        return iteration.fixed_point(lambda x: x + (y - f(x)), y, roundoff, not self._is_doubted)

    def _search(self, y: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        x, found = self._iterate(functools.partial(self._f, values=values), y)
        low, high = self._limits()
        return jnp.where(found, x, interior(low, high, jnp, y.dtype)), found

    def _undo(self, x: Any, given: Sequence[Any], change: Any) -> Any:
        if not self._is_wide:
            return super()._undo(x, given, change)
        found, _, *values = given
        _, slopes = jax.linearize(functools.partial(self._f, values=values), x)

        def solve(matvec: newton.Rows, b: Any) -> Any:
            return jnp.where(*self._iterate(matvec, b)[::-1], jnp.nan)

        return lax.custom_linear_solve(
            lambda v: jnp.where(found, slopes(v), v), change, solve, solve
        )


def _or_identity(found: Any, jacobians: Any) -> Any:
    _, height, width = jacobians.shape
    return jnp.where(found[..., None], jacobians, np.eye(height, width, dtype=jacobians.dtype))
