"""Works out the formula that an elementwise function has just right of a point, and how far.

The function's graph is evaluated on ratios of polynomials in `u = x - centre`. An operation that
*decides*, as a comparison or a `floor` does, gives the outcome that it has just right of the point,
and notes where that next changes. What is computed from outcomes alone, such as the index of a bin
and what is looked up with it, is a plain array. So it does not matter how a spline is spelled.

Each value has its own *ends*, so a choice that a `where` does not take ends nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution.pieces import rearrangement
from ...execution.run import conform
from ...facts.bounds import hull
from ...facts.constants import cases, exponent_of, fixed
from ...facts.precision import epsilon
from ...graph.graph import Graph, Op, Var, is_float
from ...graph.masks import ALL, NONE, Shape, compress, ranked
from ...graph.rule import rule_of
from .entries import SHORT
from .ratios import NotRationalError, Ratio, chosen, combined, horner, padded, plus, roots, times

_ORDERS = {"lt": 1, "le": 1, "lt_to": 1, "le_to": 1, "gt": -1, "ge": -1}
_EQUALITIES = ("eq", "ne", "eq_to")
DECISIONS = {*_ORDERS, *_EQUALITIES, "abs", "sign", "max", "min", "clamp", "floor", "ceil"}
# Rounding may move the point where an outcome changes by this many times eps, relative to its size.
_BLUR = 4

_REDUCTIONS = {"reduce_sum": jnp.add, "reduce_or": jnp.bitwise_or, "reduce_and": jnp.bitwise_and}


def _reduced(f: Any, array: Any, axes: Sequence[int]) -> Any:
    """Short axes are written out, which XLA fuses. Its reductions over them are far slower."""
    for axis in sorted(axes, reverse=True):
        if (
            0 < (n := array.shape[axis]) <= SHORT
            and not jax.typeof(array).sharding.mesh.explicit_axes
        ):
            array = functools.reduce(f, (lax.index_in_dim(array, i, axis, False) for i in range(n)))
            array = lax.optimization_barrier(array) if n > 1 else array  # Or each use repeats it.
        else:
            array = f.reduce(array, axis).astype(array.dtype)
    return array


def _evaluated(op: Op, args: Sequence[Any]) -> Sequence[Any]:
    if op.name not in _REDUCTIONS:
        return op.evaluate(args)
    return [
        conform(_reduced(_REDUCTIONS[op.name], jnp.asarray(args[0]), op.params["axes"]), op.out)
    ]


class Relayout:
    """Moves arrays between the layouts of `x` and of a variable whose elements depend on one each.

    `owner` has the flat index of that element of `x`, or -1.
    """

    def __init__(self, owner: np.ndarray, shape: Shape, x: Var) -> None:
        owner = compress(ranked(owner, len(shape)))
        self._shape, self._along = shape, np.flatnonzero(np.less(owner.shape, shape)).tolist()
        self.spread = rearrangement(x.shape, owner)
        places = np.flatnonzero(owner >= 0)
        places = places[np.argsort(owner.ravel()[places], kind="stable")]
        counts = np.bincount(owner.ravel()[places], minlength=x.size)
        turns = np.minimum(np.arange(counts.max(initial=1)), counts[:, None] - 1)
        index = np.append(places, -1)[
            np.where(turns < 0, -1, (counts.cumsum() - counts)[:, None] + turns)
        ]
        self._collect = rearrangement(owner.shape, index.reshape(*x.shape, -1))
        self._owns = compress(counts.reshape(x.shape) > 0)
        self.is_paired = not self._along and counts.max() == 1

    def least(self, array: Any) -> Any:
        """For each element of `x`, the least of those that depend on it."""
        array = _reduced(jnp.minimum, jnp.broadcast_to(array, self._shape), self._along)
        array = self._collect(jnp.expand_dims(array, self._along))
        least = _reduced(jnp.minimum, array, [array.ndim - 1])
        return least if self._owns.all() else jnp.where(self._owns, least, np.inf)


class LocalFormula(NamedTuple):
    """A function's formula, which holds up to `end`. That is NaN if it has no formula there.

    Attributes:
        outcomes: What each decision came to.
        has_lone_points: Whether it tests for equality, so that an end may have a value of its own.
        may_fail: Whether `end` may be NaN although the function is monotone.
    """

    formula: Ratio
    end: Any
    outcomes: dict[Any, Any]
    has_lone_points: bool
    may_fail: bool


def stretch(
    graph: Graph,
    layout: Callable[[Var], Relayout],
    values: Sequence[Any],
    start: Any,
    centre: Any,
    outcomes: dict[Any, Any] | None = None,
) -> LocalFormula:
    """The stretch right of `start`. With `outcomes`, it is theirs, and its `end` means nothing."""
    return _Evaluator(layout, start, centre, outcomes).run(graph, values)


def between(low: Any, high: Any) -> Any:
    """A point between two ends, which may be infinite."""
    above, below = low + jnp.maximum(abs(low), 1), high - jnp.maximum(abs(high), 1)
    unbounded = jnp.where(low > -np.inf, above, jnp.where(high < np.inf, below, 0))
    return jnp.where((low > -np.inf) & (high < np.inf), low / 2 + high / 2, unbounded)


class _Evaluator:
    def __init__(self, layout: Any, start: Any, centre: Any, outcomes: Any) -> None:
        self._layout, self._start, self._centre = layout, start, centre
        self._outcomes = dict(outcomes or {})
        self._eps = epsilon(centre.dtype)
        self._made: dict[Var, Any] = {}
        # For each variable, arrays that are laid out like `x`, by identity.
        self._ends: dict[Var, dict[int, Any]] = {}
        # The variables that a mask may have made zero.
        self._masked: set[Var] = set()
        self._has_lone_points = self._may_fail = False

    def run(self, graph: Graph, values: Sequence[Any]) -> LocalFormula:
        self._made.update(zip(graph.inputs, [Ratio((self._centre, 1)), *values], strict=True))
        for op in _needed(graph):
            if var := _only_choice(op):
                self._pass_on(op, var)
                continue
            args = [self._made.get(var, var.value) for var in op.ins]
            self._own = self._inherited(op, args)
            moves = any(isinstance(x, Ratio) for x in args)
            outs = self._apply(op, args) if moves else _evaluated(op, args)
            self._made.update(zip(op.outs, outs, strict=True))
            self._ends.update(dict.fromkeys(op.outs, self._own))
            if not self._masked.isdisjoint(op.ins):
                self._masked.update(op.outs)
        (y,) = graph.outputs
        if not isinstance(self._made[y], Ratio):
            raise NotRationalError
        end = self._end(y)
        return LocalFormula(
            self._made[y], end, self._outcomes, self._has_lone_points, self._may_fail
        )

    def _pass_on(self, op: Op, var: Var) -> None:
        """Takes the usual choice of a `where`. Where a NaN takes the other, there is no formula."""
        self._own = dict(self._ends.get(var, {}))
        if tested := _tested_for_nan(op.ins[0]):
            self._own |= self._ends.get(tested, {})
            lost = _is_nan(self._made[tested])
            self._ends_at(op, jnp.where(lost, np.nan, np.inf).astype(self._centre.dtype))
        self._made[op.out], self._ends[op.out] = self._made[var], self._own
        self._masked.update(op.outs if var in self._masked else ())

    # Ends

    def _end(self, var: Var) -> Any:
        ends = list(self._ends.get(var, {}).values()) or [jnp.full_like(self._centre, np.inf)]
        return functools.reduce(jnp.minimum, ends)

    def _inherited(self, op: Op, args: Sequence[Any]) -> dict[int, Any]:
        ends = {key: end for var in op.ins for key, end in self._ends.get(var, {}).items()}
        is_logic = op.name in ("and", "or") and op.out.dtype == bool
        if not (ends and (is_logic or (op.name == "select_n" and op.ins[0].dtype == bool))):
            return ends
        if not (layout := self._layout(op.out)).is_paired:
            return ends
        own = [layout.spread(self._end(var)) for var in op.ins]
        if is_logic:  # An operand that settles the result does so for as long as it lasts.
            lasts = (
                jnp.where(x == (op.name == "or"), e, -np.inf)
                for x, e in zip(args, own, strict=True)
            )
            end = functools.reduce(jnp.fmax, lasts)
            end = jnp.where(end > -np.inf, end, jnp.minimum(*own))
        else:
            end = jnp.minimum(own[0], jnp.where(args[0], own[2], own[1]))
        least = layout.least(end)
        return {id(least): least}

    def _ends_at(self, op: Op, end: Any) -> None:
        least = self._layout(op.out).least(end)
        self._own[id(least)] = least

    def _point(self, op: Op) -> tuple[Any, Any]:
        """The centre, and the point up to which a change counts as past, laid out for `op`."""
        spread = self._layout(op.out).spread
        blur = _BLUR * self._eps * jnp.where(self._start > -np.inf, abs(self._start), 0)
        return spread(self._centre), spread(self._start + blur)

    # Decisions

    def _is_less(self, op: Op, a: Ratio, b: Ratio, ties: Any, index: int = 0) -> Any:
        """Whether `a < b`, or `ties` where they are equal throughout."""
        if (op, index) not in self._outcomes:
            is_affine = all(own.is_polynomial and len(own.top) < 3 for own in (a, b))
            decide = self._of_lines if is_affine else self._of_curves
            self._outcomes[op, index], end = decide(op, a, b, ties)
            self._ends_at(op, end)
        return self._outcomes[op, index]

    def _of_lines(self, op: Op, a: Ratio, b: Ratio, ties: bool) -> tuple[Any, Any]:
        (a0, a1), (b0, b1), (centre, start) = padded(a.top, 2), padded(b.top, 2), self._point(op)
        # From the values at 0, so that `x < knot` changes exactly at the knot.
        gap = plus(b0, -times(b1, centre)) - plus(a0, -times(a1, centre))
        slope = plus(b1, -a1)
        root = -gap * slope if type(slope) is int and abs(slope) == 1 else -gap / slope
        past = root <= start
        outcome = jnp.where(slope == 0, a0 <= b0 if ties else a0 < b0, past == (slope > 0))
        if op.name not in (*_ORDERS, *_EQUALITIES, "sign") and type(slope) is not int:
            # A kink gives way to a knot that only rounding parts it from.
            root += 2 * _BLUR * self._eps * (abs(root) + abs(centre))
        return outcome, jnp.where(~past & (root > start) & (slope != 0), root, np.inf)

    def _of_curves(self, op: Op, a: Ratio, b: Ratio, ties: bool) -> tuple[Any, Any]:
        """A curve that passes the other side only by rounding counts as equal to it."""
        centre, start = self._point(op)
        sizes = (jnp.nan_to_num(abs(own(0)), posinf=0) for own in (a, b))
        gap = b + -a + Ratio(((16 if ties else -16) * self._eps * sum(sizes),))
        points = [centre + u for p in (gap.numerator, gap.bottom) for u in roots(p)]
        end = functools.reduce(jnp.minimum, (jnp.where(x > start, x, np.inf) for x in points))
        u = between(start, end) - centre
        value = horner(gap.numerator, u) * jnp.sign(horner(gap.bottom, u))
        return value >= 0 if ties else value > 0, end

    def _compared(self, op: Op, left: tuple[Ratio, Var], right: tuple[Ratio, Var]) -> Any:
        """`left < right`. In `abs(x) < edge`, the kink at 0 changes nothing, and so is no end."""
        (a, var), (b, other), ties = left, right, op.name[1] == "e"
        if not (var.producer and var.producer.name == "abs" and not a.is_constant):
            return self._is_less(op, a, b, ties)
        (inner,) = var.producer.ins
        self._own = self._ends.get(inner, {}) | self._ends.get(other, {})
        a = self._made[inner]
        return self._is_less(op, a, b, ties) & self._is_less(op, -a, b, ties, 1)

    def _extreme(self, op: Op, a: Ratio, b: Ratio, sign: int, index: int = 0) -> Ratio:
        """The larger or the smaller. A tie goes to the one that is not constant."""
        a, b = (b, a) if a.is_constant else (a, b)
        left, right = (a, b)[::sign]
        return chosen(self._is_less(op, left, right, False, index), b, a)

    def _whole_part(self, op: Op, a: Ratio) -> Any:
        """What `floor`, `ceil` or a cast to integers gives."""
        if not a.is_polynomial or len(a.top) > 2:
            raise NotRationalError
        if (op, 0) not in self._outcomes:
            (value, slope), (centre, start) = a.top, self._point(op)
            low, high = _telling_range(op)
            at = value + slope * (start - centre)
            blur = _BLUR * self._eps * (abs(jnp.clip(at, low, high)) + abs(slope * centre))
            below = jnp.clip(jnp.floor(at + jnp.sign(slope) * (blur + self._eps)), low, high)
            following = below + (slope > 0)
            end = centre + (following - value) / slope
            stays = (slope == 0) | (following <= low) | (following > high)
            self._may_fail |= not np.isfinite([low, high]).all()
            self._ends_at(
                op, jnp.where(stays & (jnp.isfinite(below) | (slope == 0)), np.inf, end + 0 * end)
            )
            within = jnp.where(slope == 0, value, below + 0.5)
            (self._outcomes[op, 0],) = op.evaluate([conform(within, op.ins[0])])
        return self._outcomes[op, 0]

    # Operations

    def _apply(self, op: Op, args: list[Any]) -> Sequence[Any]:
        moving = [isinstance(x, Ratio) for x in args]
        if op.name == "convert_element_type" and is_float(op.out):
            return [combined(lambda a: jnp.asarray(a, op.out.dtype), args)]
        if rule_of(op).is_movement(op, [ALL if own else NONE for own in moving]):
            return self._moved(op, args)
        if op.name in ("reduce_sum", "cumsum", "dot_general") and sum(moving) == 1:
            return [self._summed(op, args, moving.index(True))]
        ratios = [
            x if own else Ratio((jnp.asarray(x),)) for x, own in zip(args, moving, strict=True)
        ]
        return [self._elementwise(op, *ratios)]

    def _elementwise(self, op: Op, a: Ratio, b: Any = None, c: Any = None, *_: Any) -> Any:
        zero = Ratio((0,))
        match op.name:
            case "add" | "add_any" | "sub":
                return self._sum(op, a, -b if op.name == "sub" else b)
            case "neg":
                return -a
            case "mul":
                self._masked.update(op.outs if any(map(_is_mask, op.ins)) else ())
                return a * b
            case "div":
                return a / b
            case "square" | "integer_pow" | "pow" if (n := exponent_of(op)) in (-2, -1, 1, 2):
                power = a * a if abs(n) == 2 else a
                return Ratio((1,)) / power if n < 0 else power
            case name if name in _ORDERS:
                return conform(
                    self._compared(op, *[*zip((a, b), op.ins, strict=True)][:: _ORDERS[name]]),
                    op.out,
                )
            case name if name in _EQUALITIES:
                equal = ~_is_nan(a)
                if op.ins[0] is not op.ins[1]:
                    self._has_lone_points = True
                    equal = self._is_less(op, a, b, True) & self._is_less(op, b, a, True, 1)
                return conform(jnp.asarray(equal != (name == "ne")), op.out)
            case "is_finite":
                return conform(jnp.isfinite(plus(a.base, a.top[0])), op.out)
            case "abs":
                return chosen(self._is_less(op, a, zero, False), -a, a)
            case "sign":
                above, below = (
                    self._is_less(op, zero, a, False),
                    self._is_less(op, a, zero, False, 1),
                )
                return conform(above * 1 - below, op.out)
            case "max" | "min":
                return self._extreme(op, a, b, 1 if op.name == "max" else -1)
            case "clamp":
                return self._extreme(op, self._extreme(op, b, a, 1), c, -1, 1)
            case "floor" | "ceil" | "convert_element_type" if op.out.dtype != bool:
                return self._whole_part(op, a)
        raise NotRationalError

    def _moved(self, op: Op, args: list[Any]) -> list[Ratio]:
        data = [i for i, var in enumerate(op.ins) if is_float(var)]
        if op.name == "scatter-add" or not all(map(is_float, op.outs)):
            raise NotRationalError
        if op.name == "select_n" and not all(isinstance(args[i], Ratio) for i in data):
            self._masked.add(op.out)

        def move(j: int, *coefficients: Any) -> Any:
            own = {
                i: conform(jnp.asarray(a), op.ins[i])
                for i, a in zip(data, coefficients, strict=True)
            }
            return op.evaluate([own.get(i, x) for i, x in enumerate(args)])[j]

        ratios = [args[i] if isinstance(args[i], Ratio) else Ratio((args[i],)) for i in data]
        return [combined(functools.partial(move, j), ratios) for j in range(len(op.outs))]

    def _sum(self, op: Op, a: Ratio, b: Ratio) -> Ratio:
        """Of two terms that masks choose between, only one may vary, so the degree stays."""
        simple = (a.is_polynomial and b.is_polynomial) or a.is_constant or b.is_constant
        if simple or not self._masked.issuperset(op.ins):
            return a + b
        (a, first), (b, second) = _varying(a), _varying(b)
        self._fails_if(op, first & second)
        top = (Ratio(a.top) + Ratio(b.top)).top
        return Ratio(top, chosen(first, Ratio(a.bottom), Ratio(b.bottom)).top, plus(a.base, b.base))

    def _summed(self, op: Op, args: list[Any], i: int) -> Ratio:
        def total(a: Any, weights: Callable[[Any], Any] = lambda w: w) -> Any:
            own = (a if j == i else weights(x) for j, x in enumerate(args))
            return op.evaluate(
                [conform(jnp.asarray(x), v) for x, v in zip(own, op.ins, strict=True)]
            )[0]

        if args[i].is_polynomial:
            return Ratio(tuple(map(total, args[i].top)))
        if not any(var in self._masked or _is_mask(var) for var in op.ins):
            raise NotRationalError
        a, varies = _varying(args[i])
        count, first, *bottom = (
            total(jnp.where(varies, x, 0), lambda w: w != 0) for x in (1, *a.bottom)
        )
        self._fails_if(op, count > 1)
        return Ratio(tuple(map(total, a.top)), (first + (count == 0), *bottom), total(a.base))

    def _fails_if(self, op: Op, condition: Any) -> None:
        self._may_fail = True
        self._ends_at(op, jnp.where(condition, np.nan, np.inf).astype(self._centre.dtype))


def _varying(a: Ratio) -> tuple[Ratio, Any]:
    """The same value with its constant part as its base, and where it has another part."""
    is_plain = functools.reduce(jnp.logical_and, (x == 0 for x in a.bottom[1:]), jnp.array(True))
    level = jnp.where(is_plain, a.top[0] / jnp.where(is_plain, a.bottom[0], 1), 0)
    top = (jnp.where(is_plain, 0, a.top[0]), *a.top[1:])
    varies = functools.reduce(jnp.logical_or, (x != 0 for x in top))
    return Ratio(top, a.bottom, plus(a.base, level)), varies


def _is_mask(var: Var) -> bool:
    table = cases(var)
    return table is not None and table.key is not None and bool((table.table == 0).any())


def _needed(graph: Graph) -> list[Op]:
    """The operations, but for those that only serve choices which make no difference."""
    needed, ops = set(graph.outputs), []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outs):
            var = _only_choice(op)
            needed.update([var, _tested_for_nan(op.ins[0]) or var] if var else op.ins)
            ops.append(op)
    return ops[::-1]


def _only_choice(op: Op) -> Var | None:
    """The operand that a `where` gives in any case. JAX has many such, for NaN and for -0."""
    if op.name != "select_n" or len(op.ins) != 3 or not op.ins[1].live:
        return None
    (which, usual, other), test = op.ins, op.ins[0].producer
    if usual is other or _tested_for_nan(which):
        return usual
    if test is None or test.name != "eq" or test.ins[0] is not usual:
        return None
    compared, given = fixed(test.ins[1]), fixed(other)  # As in `where(x == 0, 0, x)`.
    return usual if given is not None and np.all(compared == given) else None


def _tested_for_nan(var: Var) -> Var | None:
    """The variable that must be NaN for this one to be true, if there is one."""
    op = var.producer
    if op is None or not var.live:
        return None
    if op.name == "and":
        return next(filter(None, map(_tested_for_nan, op.ins)), None)
    return op.ins[0] if op.name == "ne" and op.ins[0] is op.ins[1] else None


def _is_nan(a: Any) -> Any:
    return jnp.isnan(plus(a.base, a.top[0]) if isinstance(a, Ratio) else a)


def _telling_range(op: Op) -> tuple[float, float]:
    """The whole parts beyond which the result is clipped anyway, or which it never reaches."""
    (low, high), var = hull(op.ins[0]), op.out
    while len(var.consumers) == 1:
        (user,) = var.consumers
        limits = [fixed(own) for own in user.ins if own is not var]
        if any(limit is None for limit in limits):
            break
        if user.name == "max" or (user.name == "clamp" and user.ins[1] is var):
            low = max(low, float(np.min(limits[0])) - 1)  # type: ignore[arg-type]
        if user.name == "min" or (user.name == "clamp" and user.ins[1] is var):
            high = min(high, float(np.max(limits[-1])) + 1)  # type: ignore[arg-type]
        if user.name not in ("max", "min", "clamp", "convert_element_type", "identity"):
            break
        var = user.out
    return float(np.floor(low)), float(np.floor(high))
