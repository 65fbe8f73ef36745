"""The rules of elementwise primitives, whose formulas are in `scalars.py`.

An element is solved for as soon as its result has credit and its other operands are known.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.nn import log_sigmoid

from ..execution.run import Binding, Run, outside_domain, outside_range
from ..facts.bounds import nonzero, zeros
from ..graph.graph import Op, Var, is_complex, is_float
from ..graph.links import Axes, Link
from ..graph.masks import ALL, NONE, Mask
from ..graph.primitives import ADDITIVE
from ..graph.rule import InverseRule, Known, Obstacle, Part, State, Step, register, rule_of
from .scalars import CHOOSERS, LN2, UNARY, Chooser, ScalarInverse, log_abs, not_onto, of_complex


class Elementwise(InverseRule):
    broadcasts = is_formula = True

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        for i, operand in enumerate(op.ins):
            yield i, 0, Axes.aligned(operand.shape, op.out.shape)

    def forward(self, op: Op, known: Known) -> list[Mask]:
        return [functools.reduce(Mask.__and__, map(known, op.ins))]

    def needs(self, op: Op, wanted: Sequence[Mask], known: Known) -> list[Mask]:
        return [wanted[0] if var.live else ALL for var in op.ins]


class Lossy(Elementwise):
    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        remedy = "Leave it out, or apply it only to values that a coupling is conditioned on."
        # Two unknown operands may hold the parts of one value, as they do in a rotation of bits.
        is_single = sum(var.live for var in op.ins) == 1
        yield Obstacle(op, is_single, "it maps many values to one", remedy)


def is_lossy(op: Op) -> bool:
    return isinstance(rule_of(op), Lossy)


class ScalarRule(Elementwise):
    """Undoes an elementwise primitive by formulas. A plain `ScalarInverse` is for operand 0."""

    def __init__(self, inverse: ScalarInverse | Chooser) -> None:
        self._inverse = inverse
        if isinstance(inverse, ScalarInverse) and inverse.source and inverse.point:
            x, _, *known = inverse.point
            self.filler = 0.5 if inverse.source(0.5, *known) else x

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return op.name == "neg" or (op.name == "integer_pow" and op.params["y"] == 1)

    def formulas(self, op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
        """How to solve for these elements of operand `i`."""
        if is_complex(op.ins[i]) and op.name not in ADDITIVE:
            return of_complex(op, i)
        if callable(self._inverse):
            return self._inverse(op, i, mask)
        if i:
            return Obstacle(op, False, "its rule solves only for its first operand")
        return self._inverse

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        for i, var in enumerate(op.ins):
            others = [state.known(v) for j, v in enumerate(op.ins) if j != i]
            mask = functools.reduce(Mask.__and__, others, state.credit(op.out) - state.known(var))
            if mask:
                yield _step(op, self.formulas(op, i, mask), i, mask, state)
        unknown = [state.credit(op.out) - state.known(var) for var in op.ins]
        if sum(map(bool, unknown)) > 1:
            reason = (
                "more than one of its operands is unknown, and they are not linear in one value"
            )
            yield Obstacle(op, False, reason)


class _Additive(ScalarRule):
    filler = None

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return True


class _Product(_Additive):
    """A factor of zero makes the other one irrelevant."""

    def forward(self, op: Op, known: Known) -> list[Mask]:
        (result,) = super().forward(op, known)
        for factor in op.ins:
            if known(factor) - result:
                result |= known(factor) & zeros(factor, known)
        return [result]

    def needs(self, op: Op, wanted: Sequence[Mask], known: Known) -> list[Mask]:
        cut = [known(factor) & zeros(factor, known) for factor in op.ins]
        # Where both are zero, the first one serves.
        spared = [cut[1] - cut[0], cut[0]]
        return [wanted[0] - s if v.live else ALL for v, s in zip(op.ins, spared, strict=True)]

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return not unknown[0] & unknown[1]


class _Quotient(ScalarRule):
    """A numerator of zero makes the denominator irrelevant."""

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return not unknown[1] and jnp.issubdtype(op.out.dtype, jnp.inexact)

    def _zero(self, op: Op, known: Known) -> Mask:
        top, bottom = map(known, op.ins)
        return top & zeros(op.ins[0], known) if is_float(op.out) and top - bottom else NONE

    def forward(self, op: Op, known: Known) -> list[Mask]:
        return [super().forward(op, known)[0] | self._zero(op, known)]

    def needs(self, op: Op, wanted: Sequence[Mask], known: Known) -> list[Mask]:
        top, bottom = super().needs(op, wanted, known)
        return [top, bottom - (self._zero(op, known) - known(op.ins[1]))]


# Each has a valid point with a slope of zero or infinity, which may make a gradient NaN.
_WITH_EDGES = "sqrt cbrt square integer_pow pow sin cos asin acos cosh acosh".split()  # noqa: SIM905


def _step(op: Op, f: ScalarInverse | Obstacle, i: int, mask: Mask, state: State) -> Step | Obstacle:
    x, y, known = op.ins[i], op.out, [var for j, var in enumerate(op.ins) if j != i]
    if isinstance(f, Obstacle):
        return f
    if not (is_float(x) or is_complex(x)) and f.point is not None:
        return not_onto(op)
    if op.name in _WITH_EDGES:
        op.setting.fragile.add(op)
    reads: list[Part] = [(var, mask if var.live else ALL) for var in known]
    log_scale = _log_abs(known[0], mask, state.known, reads) if f.scale else None
    solver = _ScalarStep(op, i, mask, f, log_scale)
    return Step([op], [(y, mask)], [(x, mask)], solver.solve, solver.measure, reads)


class _ScalarStep:
    """Solves for the `mask` of operand `i`, or measures its log-slopes going forwards."""

    def __init__(self, op: Op, i: int, mask: Mask, f: ScalarInverse, log_scale: Any) -> None:
        self._op, self._i, self._mask, self._f, self._log_scale = op, i, mask, f, log_scale
        self._known = [var for j, var in enumerate(op.ins) if j != i]

    def solve(self, run: Run) -> None:
        op, f = self._op, self._f
        y, *known = self._filled(run, [run.read(var) for var in (op.out, *self._known)], 1)
        if f.usable and known and is_float(op.out) and (axes := _copied_along(op.ins[self._i])):
            y, *known = self._filled(run, self._best_copy(run, axes, y, known), 1)
        ok = self._check(run, f.image, y, known, outside_range(op))
        if run.mode.mends and f.point:
            y, *known = _swapped(ok, [y, *known], f.point[1:])
            finite = jnp.isfinite(f.inverse(*lax.stop_gradient([y, *known])))
            run.require(finite, outside_range(op))
            y, *known = _swapped(finite, [y, *known], f.point[1:])
        x = f.inverse(y, *known)
        terms = self._record(run, x, y, known, op.out)
        run.write(op.ins[self._i], Binding(x, terms), self._mask)

    def _best_copy(self, run: Run, axes: tuple[int, ...], y: Any, known: list[Any]) -> list[Any]:
        """Of the copies that a broadcast made along `axes`, takes the one with the largest factor.

        Another copy's factor may be zero. Those are surplus outputs, which are checked in the end.
        """
        assert self._f.usable is not None
        merit = run.where(self._mask, jnp.where(self._f.usable(*known), jnp.abs(known[0]), -1), -2)
        merit = merit + jnp.zeros_like(y)
        best, picked = merit == merit.max(axes, keepdims=True), []
        for value in (*known, y):
            picked.append(jnp.where(best, value, -jnp.inf).max(axes, keepdims=True))
            best &= value == picked[-1]
        return [jnp.zeros_like(y) + value for value in (picked[-1], *picked[:-1])]

    def measure(self, run: Run) -> None:
        op, f, i = self._op, self._f, self._i
        args = [run.read(var) for var in (op.ins[i], *self._known)]
        x, *known = self._filled(run, args, 0)
        ok = self._check(run, f.source, x, known, outside_domain(op))
        if run.mode.mends and f.point and ok is not True:
            point = (f.point[0], *f.point[2:])
            args, (x, *known) = _swapped(ok, args, point), _swapped(ok, [x, *known], point)
        run.evaluate(op, [*args[1 : i + 1], args[0], *args[i + 1 :]])
        (y,) = self._filled(run, [run.read(op.out)], 1)
        terms = self._record(run, x, y, known, op.ins[i])
        if terms is not None:
            run.hand_on(op.out, terms, self._mask)

    def _filled(self, run: Run, values: list[Any], side: int) -> list[Any]:
        """x or y, and the known operands, with the rule's safe `point` outside the mask."""
        if (point := self._f.point) is None:
            return values
        pairs = zip(values, (point[side], *point[2:]), strict=False)
        dtype = jnp.promote_types(self._op.out.dtype, jnp.float32)  # An exponent may be an integer.
        return [run.where(self._mask, jnp.asarray(value, dtype), safe) for value, safe in pairs]

    def _check(self, run: Run, inside: Any, value: Any, known: list[Any], failure: str) -> Any:
        ok = True
        if self._f.usable:
            ok = self._f.usable(*known)
            cause = f"An operand of {self._op} is zero, or keeps it from being injective."
            run.require(ok, f"{cause} {self._f.advice}".rstrip())
        if inside:
            run.require(valid := inside(value, *known), failure)
            ok &= valid
        return ok

    def _record(self, run: Run, x: Any, y: Any, known: list[Any], source: Var) -> Any:
        """Adds the log-slopes to the ledger, or returns them if they travel with the elements."""
        f, terms = self._f, []
        if run.mode.log_det and f.log_slope:
            sizes = (jnp.abs(v) if jnp.iscomplexobj(v) else v for v in (x, y, *known))
            terms.append(f.log_slope(*map(run.real, sizes)))
        if run.mode.log_det and f.scale:
            log_scale = self._log_scale(run)
            terms.append(log_scale if f.scale > 0 else -log_scale)
        if run.mode.per_element:
            return sum((run.where(self._mask, t, 0) for t in terms), run.terms(source))
        for term in terms:
            run.add(self._op, term, self._op.out.shape, self._mask)
        return None


def _copied_along(var: Var) -> tuple[int, ...]:
    op = var.producer
    if op is None or op.name != "broadcast_in_dim":
        return ()
    kept = dict(zip(op.params["broadcast_dimensions"], op.ins[0].shape, strict=True))
    return tuple(axis for axis, size in enumerate(var.shape) if kept.get(axis, 1) < size)


def _swapped(ok: Any, values: Sequence[Any], point: Sequence[Any]) -> list[Any]:
    safe = (jnp.asarray(p, jnp.result_type(v)) for v, p in zip(values, point, strict=True))
    return [jnp.where(ok, value, p) for value, p in zip(values, safe, strict=True)]


_LOGS: dict[str, Callable[[Any], Any]] = {
    "exp": lambda s: s,
    "exp2": lambda s: LN2 * s,
    "logistic": log_sigmoid,
}
_POWERS = {"mul": (1, 1), "div": (1, -1), "neg": (1,), "sqrt": (0.5,), "rsqrt": (-0.5,)}
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze", "pvary")


def _log_abs(var: Var, mask: Mask, known: Known, reads: list[Part], depth: int = 6) -> Any:
    """Returns a function from a run to log|var|, and adds what that reads to `reads`.

    For a scale `exp(s)` that is just `s`, which is cheaper and does not overflow.
    """
    op = var.producer if depth and var.shortcut is None else None
    if (
        op
        and op.name in _RESHAPES
        and known(op.ins[0]) is ALL
        and not var.aval.sharding.mesh.explicit_axes
    ):
        inner = _log_abs(op.ins[0], ALL, known, reads, depth - 1)
        return lambda run: run.apply(op, [jnp.broadcast_to(inner(run), op.ins[0].shape)])[0]
    if op and op.name in (*_LOGS, *_POWERS) and not any(mask - known(v) for v in op.ins):
        if op.name in _LOGS:
            reads.append((op.ins[0], mask if op.ins[0].live else ALL))
            return lambda run: _LOGS[op.name](run.real(run.read(op.ins[0])))
        parts = [_log_abs(v, mask, known, reads, depth - 1) for v in op.ins]
        return lambda run: sum(p * f(run) for p, f in zip(_POWERS[op.name], parts, strict=True))
    reads.append((var, mask if var.live else ALL))
    proved = mask is ALL and nonzero(var).all()

    def plain(run: Run) -> Any:
        # A zero is either outside the mask or caught by a guard, and must not spoil gradients.
        value = run.real(run.read(var))
        spared = proved or (mask is ALL and not run.mode.mends)
        return log_abs(value if spared else jnp.where(value == 0, 1, value))

    return plain


_KINDS = dict(add=_Additive, add_any=_Additive, sub=_Additive, mul=_Product, div=_Quotient)
for _name, _inverse in (UNARY | CHOOSERS).items():
    register(_KINDS.get(_name, ScalarRule)(_inverse), _name)
register(
    Lossy(),
    "floor ceil round sign reduce_precision is_finite eq ne lt le gt ge and or shift_left "
    "shift_right_logical shift_right_arithmetic population_count clz eq_to le_to lt_to bessel_i0e",
)
register(
    Elementwise(),
    "lgamma digamma polygamma igamma igammac zeta bessel_i1e regularized_incomplete_beta "
    "nextafter polynomial",
)
