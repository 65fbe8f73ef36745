"""Inverts a span whose unknowns are tied only by one number in each block, as in a planar flow.

Such a span sums its unknowns to a *total* `s`, computes a *shared* number `h` from that, and gives
`y = outer(x, h)`. For a known `h` the planner undoes `outer`, which makes the total a function of
`h`. If that has the form `c0 + c1 * b`, where `b` is a power of `h` or of `exp(h)`, what is left is

    s - c1 * b(s) = c0.

The span is one-to-one if this equation is, and its determinant is that of `outer` times the
equation's slope. Where `h` shifts the unknowns, the planner solves the equation. Where it scales
them, as in a softmax, `b` must be affine in `s`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution.run import QUIET, Binding, Mode, Run, conform, outside_range
from ...execution.schedule import Plan
from ...facts.bounds import hull
from ...facts.constants import exponent_of, fixed
from ...facts.precision import epsilon
from ...graph.graph import Op, Var, is_float
from ...graph.masks import ALL, NONE
from ...graph.primitives import ADDITIVE
from ...graph.rule import OR_CUSTOM, Obstacle, State, Step, rule_of
from ...rules.elementwise import Elementwise
from ...rules.movement import Identity
from ...rules.scalars import log_abs
from ..span import (
    Span,
    SpanSolver,
    graph_of,
    inputs_of,
    plan_backwards,
    precise_type,
    run_backwards,
    run_forwards,
    spans,
)
from .numerical import is_free

_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_TOTALS = ("reduce_sum", "dot_general", "sqrt")


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    for root in (op for op in stuck if op.name != "custom_inverse"):
        # With surplus outputs, the shortest spans of a softmax stop short of its maximum.
        for grown, span in enumerate(itertools.islice(spans(root, state), 3)):
            if span.is_aligned or any(m.key for m in (span.rows, *span.unknown.values())):
                break
            if span.rounds:
                break
            if shift := _idle_shift(span):
                yield from _without(span, shift)
                break
            for tie in () if grown else _ties(span):
                yield from _steps(tie)


# How values depend on one number


class _Form(NamedTuple):
    """Each element is `c * b`, where `c` does not depend on the number `h`.

    Attributes:
        power, of_exp: `b` is this power of `h`, or of `exp(h)`.
        slope: `c`, if it is one constant.
        offset: Whether a term that does not depend on `h` may be added.
        gaps: Whether some elements may not depend on `h` at all.
    """

    power: float = 1
    of_exp: bool = False
    slope: float | None = None
    offset: bool = False
    gaps: bool = False

    @property
    def is_pure(self) -> bool:
        return not (self.offset or self.gaps)


def _forms(ops: Sequence[Op], h: Var, is_positive: bool = False) -> dict[Var, _Form | None]:
    """The form of each variable that depends on `h`, or None if it has no such form."""
    forms: dict[Var, _Form | None] = {h: _Form(slope=1)}
    for op in ops:
        moving = {i: forms[var] for i, var in enumerate(op.ins) if var in forms}
        known = {i: form for i, form in moving.items() if form}
        if moving and h not in op.outs:
            form = _form(op, known, is_positive) if len(known) == len(moving) else None
            if form is None or (form.power and form.slope != 0):  # Or else `h` has cancelled.
                forms.update(dict.fromkeys(op.outs, form))
    return forms


def _form(op: Op, moving: dict[int, _Form], is_positive: bool) -> _Form | None:
    (place, a), b = next(iter(moving.items())), [*moving.values()][-1]
    rule, unknown = rule_of(op), [ALL if i in moving else NONE for i in range(len(op.ins))]
    if rule.is_affine(op, unknown) and len({form[:2] for form in moving.values()}) == 1:
        offset, gaps = (any(form[i] for form in moving.values()) for i in (3, 4))
        others = any(is_float(var) for i, var in enumerate(op.ins) if i not in moving)
        if rule.is_movement(op, unknown):
            slope = a.slope if len({form.slope for form in moving.values()}) == 1 else None
            return _Form(*a[:2], slope, offset, gaps or others)
        if op.name in ADDITIVE:
            signs = {"sub": (1, -1), "neg": (-1,)}.get(op.name, (1, 1))
            slopes = [signs[i] * form.slope for i, form in moving.items() if form.slope]
            is_alone = len(moving) == 1
            is_sure = len(slopes) == len(moving) and (is_alone or not gaps)
            slope = sum(slopes) if is_sure else None
            return _Form(*a[:2], slope, offset or others or (gaps and not is_alone), gaps)
        if op.name in ("mul", "div"):
            return a._replace(slope=None)
        return _Form(*a[:2], offset=offset or gaps or op.name not in ("reduce_sum", "dot_general"))
    if op.name == "exp" and a[:2] == (1, False) and a.slope:
        return _Form(a.slope, True, gaps=a.gaps)
    if a.offset or b.offset:
        return None
    if op.name == "log" and a.of_exp:
        return _Form(slope=a.power, offset=True, gaps=a.gaps)
    if op.name in ("mul", "div", "dot_general") and len(moving) == 2 and a.of_exp == b.of_exp:
        power = a.power + (-b.power if op.name == "div" else b.power)
        return _Form(power, a.of_exp) if a.is_pure and b.is_pure else None
    exponent = {"div": -place, "abs": 1}.get(op.name) or exponent_of(op)
    if len(moving) > 1 or not exponent or a.power * exponent % 1:
        return None
    if (op.name == "abs" or exponent % 1) and not (is_positive or a.of_exp):
        return None
    return _Form(a.power * exponent, a.of_exp, gaps=a.gaps)


def _one_for_each_block(span: Span, *variables: Var) -> bool:
    """Whether no block holds two elements of one, and those in one place are in one block."""
    components = span.components()
    first, *others = (components.labels({var: ALL}) for var in variables)
    return len(np.unique(first)) == len(first) and all((first == own).all() for own in others)


def _given(span: Span, var: Var, **changes: Any) -> Plan:
    """The plan of a span if one of its variables is known. That is its graph's last input."""

    def f(x: Any, *values: Any) -> list[Any]:
        return [span(x, values[:-1], lambda op, _: values[-1:] if op is var.producer else None)]

    inputs = [*inputs_of(span), Var(precise_type(var.aval), spread=var.spread)]
    graph = graph_of(f, inputs, span.last, **changes)
    return plan_backwards(graph, span.rows)


# A maximum that is subtracted only to keep `exp` from overflowing


def _idle_shift(span: Span) -> Var | None:
    """A variable that follows from a maximum, and whose value makes no difference."""
    candidates = list[Var]()
    for op in span.ops:
        follows = any(var in candidates and var.size == op.out.size for var in op.ins)
        if len(op.outs) == 1 and (follows or op.name == "reduce_max"):
            candidates.append(op.out)
    for var in candidates[:8]:
        if is_float(var) and span.y not in _forms(span.ops, var):
            return var if _one_for_each_block(span, var) else None
    return None


def _without(span: Span, shift: Var) -> Iterator[Step | Obstacle]:
    found = _given(span, shift, solvers=(solver,))  # An iteration could overflow without the shift.
    if found.solved[0].same(span.columns):
        yield dataclasses.replace(_Unshifted(span, shift, found).step(), wastes=found.surplus)
    else:
        yield from (own._replace(op=span.last) for own in found.obstacles if own.lossy)


class _Unshifted(SpanSolver):
    def __init__(self, span: Span, shift: Var, found: Plan) -> None:
        self.span, self._shift, self._plan = span, shift, found

    def _values(self, x: Any, values: Sequence[Any]) -> list[Any]:
        shift = lax.stop_gradient(self.span.evaluate(x, values)[self._shift])
        return [*values, conform(shift, self._plan.graph.inputs[-1])]

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        start = conform(self.span.start(y.dtype), self._plan.graph.inputs[0])
        x, inner = run_backwards(self._plan, run.mode, y, self._values(start, values))
        run.absorb_run(inner)
        return Binding(x)

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        run.absorb_run(run_forwards(self._plan, run.mode, x, self._values(x, values)))


# The equation


class _Tie(NamedTuple):
    """A span, with the operations that lead from its `total` to its `shared` number.

    If it `checks_sign`, that number is taken to be positive, and a guard makes sure that it is.
    """

    span: Span
    total: Var
    shared: Var
    ops: list[Op]
    outer: Plan
    checks_sign: bool = False

    @property
    def is_positive(self) -> bool:
        return self.checks_sign or bool(hull(self.shared).low >= 0)

    def undone(self, mode: Mode, h: Any, y: Any, values: Sequence[Any]) -> tuple[Any, Run]:
        h = conform(h.reshape(self.shared.shape), self.outer.graph.inputs[-1])
        x, run = run_backwards(self.outer, mode, y, [*values, h])
        return conform(x, self.outer.graph.inputs[0]), run

    def total_at(self, h: Any, y: Any, values: Sequence[Any]) -> Any:
        return self.span.evaluate(self.undone(QUIET, h, y, values)[0], values)[self.total]

    def scalar(self) -> Var:
        """A new input with an element for each block."""
        return Var(precise_type(self.total.aval), spread=self.total.spread)

    def raised(self, form: _Form | None, s: Any, values: Sequence[Any]) -> Any:
        """The `b` of a form, with roots and logarithms cancelled. Without one, just `h`."""
        span, known = self.span, dict(zip(self.span.reads, values, strict=True))
        made = {var: op for op in self.ops for var in op.outs}

        def operand(f: Any, op: Op, i: int, *args: Any) -> Any:
            if (var := op.ins[i]) in made or var is self.total:
                return f(var, *args)
            own = jnp.broadcast_to(known[var], op.out.shape).reshape(s.shape)
            own = own.astype(s.dtype) if is_float(var) else own
            return jnp.exp(own) if f is exp else _raised(own, *args)

        @functools.cache
        def power(var: Var, n: int) -> Any:
            if (op := made.get(var)) is None:
                return _raised(s, n)
            if _only_copies(op):
                return operand(power, op, op.outs.index(var), n)
            if form and (exponent := exponent_of(op)) and n * exponent % 1 == 0:
                return operand(power, op, 0, int(n * exponent))
            if n != 1 and op.name in ("mul", "div"):
                other = operand(power, op, 1, n if op.name == "mul" else -n)
                return operand(power, op, 0, n) * other
            args = [operand(power, op, i, 1) for i in range(len(op.ins))]
            return _raised(span.apply(op, args)[0], n)

        def exp(var: Var) -> Any:
            if (op := made.get(var)) is None:
                return jnp.exp(s)
            if _only_copies(op):
                return operand(exp, op, op.outs.index(var))
            if op.name in ("add", "logaddexp"):
                a, b = (operand(exp, op, i) for i in (0, 1))
                return a * b if op.name == "add" else a + b
            if op.name not in ("log", "log1p"):
                return jnp.exp(power(var, 1))
            inner = made.get(op.ins[0])
            is_idle = inner and inner.name == "abs" and hull(inner.ins[0]).low >= 0
            own = operand(power, inner if inner and is_idle else op, 0, 1)
            return own if op.name == "log" else 1 + own

        n = int(form.power) if form else 1
        return _raised(exp(self.shared), n) if form and form.of_exp else power(self.shared, n)


def _raised(x: Any, n: int) -> Any:
    return x if n == 1 else lax.integer_pow(x, n)


def _only_copies(op: Op) -> bool:
    is_cast = op.name == "convert_element_type" and not (is_float(op.ins[0]) and is_float(op.out))
    return op.name in _RESHAPES or (isinstance(rule_of(op), Identity) and not is_cast)


def _ties(span: Span) -> Iterator[_Tie]:
    for first in (op for op in span.ops[:-1] if op.name in _TOTALS):
        total, ops, scalars, shared = first.out, list[Op](), {first.out}, dict[Var, None]()
        for op in span.ops if total.size < span.x.size and is_float(total) else ():
            if not (used := [var for var in op.ins if var in scalars]):
                continue
            keeps_places = isinstance(rule_of(op), Elementwise | Identity) or op.name in _RESHAPES
            is_alone = all(var in scalars for var in op.ins if var in span.unknown)
            if keeps_places and is_alone and [var.size for var in op.outs] == [total.size]:
                ops.append(op)
                scalars.add(op.out)
            else:
                shared.update(dict.fromkeys(used))
        if len(shared) != 1 or any(span.unknown.get(var) is not ALL for var in scalars):
            continue
        (h,) = shared
        if is_float(h) and _one_for_each_block(span, total, h):
            outer = _given(span, h, affine_only=True)
            if not outer.surplus and outer.solved[0].same(span.columns):
                yield _Tie(span, total, h, ops, outer)


def _form_of(
    tie: _Tie, f: Callable[..., Any], *others: Var, is_positive: bool = False
) -> _Form | None:
    """How `f(number, *others, values)` depends on the number."""
    inputs, count = [tie.scalar(), *others, *inputs_of(tie.span)[1:]], 1 + len(others)
    inputs[0].live = True
    graph = graph_of(lambda *args: [f(*args[:count], args[count:])], inputs, tie.span.last)
    return _forms(graph.ops, inputs[0], is_positive).get(graph.outputs[0])


def _steps(tie: _Tie) -> Iterator[Step | Obstacle]:
    span, assume = tie.span, tie.span.last.setting.assume
    y = Var(precise_type(span.y.aval), spread=span.y.spread)
    form = _form_of(tie, tie.total_at, y, is_positive=tie.is_positive)
    if form is None:
        is_traced = any(fixed(v) is None for op in tie.ops for v in op.ins if v in span.reads)
        if is_traced and not tie.is_positive and hull(tie.total).low >= 0:
            yield from _steps(tie._replace(checks_sign=True))
        return
    b = _form_of(tie, functools.partial(tie.raised, form))
    is_affine = b is not None and b[:2] == (1, False)
    if tie.checks_sign:  # With an odd power, `b` has the sign of `h`.
        if is_affine and form.power % 2 and not (form.of_exp or "bijective" in assume):
            span.last.setting.fragile.add(span.last)
            yield _Scaled(tie, form).step()
    elif all(span.is_affine(op) for op in span.ops if op not in tie.ops):
        yield from [] if is_affine else _shifting(tie)
    elif b and is_affine and form.is_pure and b.is_pure:
        reason = "it normalises, so that a whole line of values gives one result"
        remedy = "Fix one element, as `softmax(append(x, 0.0))[:-1]` does" + OR_CUSTOM
        yield Obstacle(span.last, True, reason, remedy)
    # A matrix in `outer` may be singular although the span is one-to-one.
    elif is_affine and not (tie.outer.mixes and "bijective" in assume):
        span.last.setting.fragile.add(span.last)
        yield _Scaled(tie, form).step()


class _Scaled(SpanSolver):
    """Solves the equation in closed form, where `b = k0 + k1 * s` and is not zero."""

    def __init__(self, tie: _Tie, form: _Form) -> None:
        self.span, self._tie, self._form = tie.span, tie, form

    def _coefficients(self, run: Run, y: Any, values: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
        """`c0`, `c1`, `k1`, and the product of `b` with the equation's slope."""
        tie, (power, of_exp, *_) = self._tie, self._form
        zero = conform(0, tie.scalar())
        # The values of `h` at which `b` is 0 and 1.
        vanishing = -power * np.inf if of_exp else 0 if power > 0 else np.inf
        total_at = functools.partial(tie.total_at, y=y, values=values)
        c0 = total_at(zero + vanishing)
        c1 = jax.jvp(total_at, (zero + (not of_exp),), (zero + 1,))[1] / power
        k0, k1 = jax.jvp(lambda s: tie.raised(self._form, s, values), (zero,), (zero + 1,))
        rounding = 64 * epsilon(y.dtype) * (abs(k0) + abs(k1 * c0))
        run.require(abs(k0 + k1 * c0) > rounding, f"The ratio at {self.span.last} is singular.")
        if tie.checks_sign:
            failure = f"The scale before {self.span.last} is not positive for every input."
            run.require((k0 > 0) & (k1 >= 0), failure)
        return c0, c1, k1, k0 + k1 * c0

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        c0, c1, k1, product = self._coefficients(run, y, values)
        b = product / (slope := 1 - k1 * c1)
        h = self._tie.raised(None, c0 + c1 * b, values)
        has_sign = not (self._form.of_exp or self._tie.is_positive) and self._form.power % 2 == 1
        in_range = jnp.isfinite(h) & jnp.isfinite(b) & ((b > 0) | has_sign)
        run.require(in_range, outside_range(self.span.last))
        if run.mode.doubts:  # A NaN would fail later guards, and cast doubt on this one's verdict.
            h, slope = (jnp.where(in_range, x, 1) for x in (h, slope))
        if run.mode.log_det:
            run.add(self.span.last, log_abs(slope))
        x, inner = self._tie.undone(run.mode, h, y, values)
        run.absorb_run(inner)
        return Binding(x)

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        tie, made = self._tie, self.span.evaluate(x, values)
        # Near the edge of the range, `1 - k1 * c1` would cancel.
        *_, product = self._coefficients(run, made[self.span.y], values)
        b = tie.raised(self._form, made[tie.total], values)
        run.add(self.span.last, log_abs(product) - log_abs(b))
        run.absorb_run(run_forwards(tie.outer, run.mode, x, [*values, made[tie.shared]]))


def _shifting(tie: _Tie) -> Iterator[Step | Obstacle]:
    span, assume = tie.span, tie.span.last.setting.assume
    vouched = "bijective" in assume or ("contractive" in assume and span.is_residual)
    if "bijective" in assume and (tie.outer.mixes or not is_free(span.x)):
        return  # The span may be one-to-one although the equation, on all numbers, is not.
    # For one activation the bounds on the slope are exact, so the proof rejects nothing true.
    trusts = vouched and sum(not span.is_affine(op) for op in tie.ops) > 1
    graph = graph_of(lambda *values: [_slope(tie, values)], inputs_of(span)[1:], span.last)
    # Constants that are typed on a mesh cannot be folded, so there the proof runs with the program.
    slope = fixed(graph.outputs[0]) if span.x.aval.sharding.mesh.empty else None
    slopes = [None] if slope is None else [slope, slope * _slack(span)]
    for c1 in slopes:

        def equation(s: Any, traced: Any, *values: Any, c1: Any = c1) -> list[Any]:
            return [s - (traced if c1 is None else c1) * tie.raised(None, s, values)]

        inputs = [tie.scalar(), tie.scalar(), *inputs_of(span)[1:]]
        inputs[0].live = True
        graph = graph_of(equation, inputs, span.last, assume=frozenset(["monotone"] * trusts))
        found = plan_backwards(graph)
        if found.complete and not found.surplus:
            yield _Shifted(tie, found, is_traced=c1 is None).step()
            return
    reason = "one number ties its unknowns together, and may have several values for one result"
    remedy = "In a planar flow `x + u * tanh(w @ x + b)`, keep `w @ u` above -1" + OR_CUSTOM
    yield Obstacle(span.last, False, reason, remedy)


def _slope(tie: _Tie, values: Sequence[Any]) -> Any:
    """`c1`, which for a shift does not depend on `y`."""
    zero, y = conform(0, tie.scalar()), conform(0, tie.outer.graph.outputs[0])
    return jax.jvp(lambda h: tie.total_at(h, y, values), (zero,), (zero + 1,))[1]


def _slack(span: Span) -> float:
    """A factor for a `c1` that only rounding has carried past its limit, as a saturated softplus
    does to `w @ u` in a planar flow."""
    own, solved = (epsilon(a.dtype) for a in (span.x, precise_type(span.x.aval)))
    return 1 - max(128 * solved, 2 * own)


class _Shifted(SpanSolver):
    """Solves the equation by its own plan, which also shows that it has one root."""

    def __init__(self, tie: _Tie, equation: Plan, is_traced: bool) -> None:
        self.span, self._tie, self._equation, self._is_traced = tie.span, tie, equation, is_traced

    def _operands(self, values: Sequence[Any]) -> list[Any]:
        c1 = _slope(self._tie, values)
        if self._is_traced:
            still = lax.stop_gradient([c1, *values])
            trial = run_forwards(self._equation, QUIET, jnp.zeros_like(c1) + 0.5, still)
            c1 = jnp.where(trial.ledger().ok, c1, c1 * _slack(self.span))
        return [c1, *values]

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        tie = self._tie
        c0 = tie.total_at(conform(0, tie.scalar()), y, values)
        s, inner = run_backwards(self._equation, run.mode, c0, self._operands(values))
        run.absorb_run(inner)
        x, inner = tie.undone(run.mode, tie.raised(None, s, values), y, values)
        run.absorb_run(inner)
        return Binding(x)

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        tie, made = self._tie, self.span.evaluate(x, values)
        run.absorb_run(
            run_forwards(self._equation, run.mode, made[tie.total], self._operands(values))
        )
        run.absorb_run(run_forwards(tie.outer, run.mode, x, [*values, made[tie.shared]]))
