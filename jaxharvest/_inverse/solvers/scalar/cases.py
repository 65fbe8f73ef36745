"""Splits a function of one number into the smooth pieces that its comparisons choose between.

A piece is what is left of the function once each comparison that it meets is decided. Each
comparison must be invertible itself, so that its outcome changes at one point at most: its *cut*.

A *flag* is a predicate that does not depend on the number. A piece keeps its flags if it can be
inverted with them, and is otherwise split into one piece for each value of a flag.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...execution.run import QUIET
from ...execution.schedule import Plan
from ...facts.bounds import bounds, declare, hull, may_be_singular
from ...facts.constants import evaluating, fixed
from ...graph.graph import Graph, Op, Var, is_float
from ...graph.masks import ALL, NONE, TangledError
from ...graph.rule import OR_CUSTOM, Obstacle, rule_of
from ...planner.plan import computable, plan
from ...rules.movement import Identity
from ..span import Span, graph_of, interior, precise_type, run_backwards, run_forwards

# Each piece is compiled. With `assume="monotone"`, a search is cheaper for more than a few.
MAX_PIECES, _FEW = 64, 8
ASSUME = 'If it is strictly monotone, pass `assume="monotone"`' + OR_CUSTOM
_ORDERS = ("lt", "le", "gt", "ge", "eq", "ne")
DECIDING = {*_ORDERS, "abs", "sign", "max", "min", "clamp"}

# An operation, and which of its comparisons.
Question = tuple[Op, int]
# The outcome of each comparison that is decided, and the value of each such flag.
Answers = dict[Question | Var, int]


class Comparison(NamedTuple):
    """The comparison `a < b`, or `a <= b` unless it is `strict`."""

    a: Any
    b: Any
    strict: bool

    @property
    def holds(self) -> Any:
        return self.a < self.b if self.strict else self.a <= self.b


class _UndecidedError(Exception):
    """The evaluation met a comparison that has no answer yet. It holds the `Question`."""


class NoPiecesError(Exception):
    """The function cannot be split into invertible pieces. It holds the `Obstacle`."""


class _PieceEvaluator:
    """Evaluates the function on scalars, with each comparison replaced by its answer."""

    def __init__(self, function: "ScalarFunction", answers: Answers, x: Any, values: Sequence[Any]):
        self._function, self._answers, self.tests = function, answers, dict[Question, Comparison]()
        # The value of each traced flag that was met, and how many it may have.
        self.flags: dict[Var, tuple[Any, int]] = {}
        self._made = function.inputs(x, values)

    def read(self, var: Var) -> Any:
        stack = [var]
        while stack:
            top = stack[-1]
            if top in self._made:
                stack.pop()
            elif missing := [v for v in self._operands(top) if v not in self._made]:
                stack.append(missing[0])
            else:
                self._made[top] = self._compute(top)
        return self._made[var]

    def agreements(self) -> list[Any]:
        """For each flag that is decided, whether it does have that value."""
        decided = ((own, self._answers.get(flag)) for flag, (own, _) in self.flags.items())
        return [own == answer for own, answer in decided if answer is not None]

    def _operands(self, var: Var) -> Sequence[Var]:
        op = var.producer
        assert op is not None
        if isinstance(rule_of(op), Identity):
            return [op.ins[op.outs.index(var)]]
        if op.name != "select_n":
            return op.ins
        flag, *choices = op.ins
        if (which := self._made.get(flag)) is None:
            return [flag]
        if isinstance(which, np.generic):
            return [choices[int(which)]]
        self.flags[flag] = which, len(choices)
        return [choices[self._answers[flag]]] if flag in self._answers else op.ins

    def _compute(self, var: Var) -> Any:
        op, args = var.producer, [self._made[v] for v in self._operands(var)]
        assert op is not None
        if len(args) < len(op.ins) or (
            isinstance(rule_of(op), Identity) and op.name != "convert_element_type"
        ):
            return args[0]
        if op.name in DECIDING and any(isinstance(x, jax.Array) and is_float(x) for x in args):
            return self._decide(op, *args)
        if not any(isinstance(x, jax.Array) for x in args):  # Logic on what has been decided.
            with evaluating():
                return np.asarray(self._function.span.apply(op, args)[0])[()]
        return self._function.span.apply(op, args)[0]

    def _ask(self, op: Op, index: int, a: Any, b: Any, strict: bool) -> bool:
        self.tests[op, index] = Comparison(a, b, strict)
        if (op, index) not in self._answers:
            raise _UndecidedError((op, index))
        return bool(self._answers[op, index])

    def _decide(self, op: Op, a: Any, b: Any = None, c: Any = None) -> Any:
        ask, zero = functools.partial(self._ask, op), a.dtype.type(0)
        match op.name:
            case "lt" | "le":
                return np.bool_(ask(0, a, b, op.name == "lt"))
            case "gt" | "ge":
                return np.bool_(ask(0, b, a, op.name == "gt"))
            case "eq" | "ne":  # They differ on both sides. The cut itself is looked at apart.
                if a is not b:
                    ask(0, a, b, True)
                return np.bool_((op.name == "ne") != (a is b))
            case "abs":
                return -a if ask(0, a, zero, True) else a
            case "sign":
                return a.dtype.type(-1 if ask(0, a, zero, True) else 1)
            case "max":
                return b if ask(0, a, b, isinstance(a, jax.Array)) else a
            case "min":
                return b if ask(0, b, a, isinstance(a, jax.Array)) else a
        above = a if ask(0, b, a, True) else b
        return c if ask(1, c, above, True) else above


@dataclasses.dataclass(frozen=True)
class Breakpoint:
    """A comparison, and the plan that finds where its sides meet. It has none if they never do."""

    question: Question
    plan: Plan | None


@dataclasses.dataclass(frozen=True)
class Piece:
    """The function on an interval.

    Attributes:
        low, high: The interval, as far as constants settle it.
        cuts: The comparisons that narrow it further, by traced values.
        plan: Its inverse. It has none if it is flat.
    """

    answers: Answers
    low: float
    high: float
    cuts: tuple[Breakpoint, ...] = ()
    plan: Plan | None = None


class ScalarFunction:
    """An aligned span, as a function of a scalar and of scalar coefficients."""

    def __init__(self, span: Span) -> None:
        self.span, self.dtype = span, precise_type(span.x.aval).dtype
        used = {var for op in span.ops for var in op.ins}
        known = [var for var in span.reads if var in used and var not in span.unknown]
        values = {var: fixed(var) for var in known}
        self.constants = {
            var: value.astype(var.dtype).astype(precise_type(var.aval).dtype).ravel()[0]
            for var, value in values.items()
            if value is not None and value.size == 1
        }
        self.coefficients = [var for var in known if var not in self.constants]

    def inputs(self, x: Any, values: Sequence[Any]) -> dict[Var, Any]:
        return dict(zip(self.coefficients, values, strict=True)) | self.constants | {self.span.x: x}

    def on(self, piece: Piece, x: Any, values: Sequence[Any]) -> Any:
        """The piece's formula, also outside its interval."""
        return jnp.asarray(
            _PieceEvaluator(self, piece.answers, x, values).read(self.span.y), self.dtype
        )

    def owns(self, piece: Piece, x: Any, values: Sequence[Any]) -> Any:
        """Whether the function's comparisons come out at `x` as the piece has them."""
        evaluator = self._read(piece.answers, x, values)
        agreed = [test.holds == piece.answers[q] for q, test in evaluator.tests.items()]
        agreed += evaluator.agreements()
        # These give the cut itself a value that neither side has.
        apart = [t for (op, _), t in evaluator.tests.items() if op.name in ("sign", "eq", "ne")]
        agreed += [test.a != test.b for test in apart]
        return functools.reduce(jnp.logical_and, agreed, jnp.array(True))

    def __call__(self, x: Any, values: Sequence[Any]) -> Any:
        made = self.inputs(x, values)
        for op in self.span.ops:
            # What is missing is a choice that a `where` never takes.
            args = [made.get(v, precise_type(v.aval).dtype.type(0)) for v in op.ins]
            made.update(zip(op.outs, self.span.apply(op, args), strict=False))
        return jnp.asarray(made[self.span.y], self.dtype)

    def _read(self, answers: Answers, x: Any, values: Sequence[Any]) -> _PieceEvaluator:
        """Evaluates the function as far as these answers lead."""
        evaluator = _PieceEvaluator(self, answers, x, values)
        with contextlib.suppress(_UndecidedError):
            evaluator.read(self.span.y)
        return evaluator

    def ends(self, piece: Piece, values: Sequence[Any]) -> tuple[Any, Any]:
        """The piece's interval, for these coefficients. It may be empty."""
        low, high = self._between_cuts(piece, values)
        if any(isinstance(key, Var) for key in piece.answers):
            for agrees in self._read(piece.answers, inside(low, high), values).agreements():
                high = jnp.where(agrees, high, low)
        return low, high

    def _between_cuts(self, piece: Piece, values: Sequence[Any]) -> tuple[Any, Any]:
        low, high = (jnp.asarray(end, self.dtype) for end in (piece.low, piece.high))
        for cut in piece.cuts:
            low, high = self._narrowed(piece.answers, cut, low, high, values)
        return low, high

    def _narrowed(self, answers: Answers, cut: Breakpoint, low: Any, high: Any, values: Any) -> Any:
        def agrees(low: Any, high: Any) -> Any:
            test = self._read(answers, inside(low, high), values).tests[cut.question]
            return test.holds == answers[cut.question]

        at = high
        if cut.plan:
            at, ok = solved(cut.plan, jnp.zeros((), self.dtype), values)
            at = jnp.where(ok & (at > low) & (at < high), at + 0.0, high)
        left, right = agrees(low, at), agrees(at, high) & (at < high)
        return jnp.where(left, low, at), jnp.where(right, high, at)

    def _graph(self, piece: Piece, f: Callable[..., Any]) -> Graph:
        x = Var(jax.core.ShapedArray((), self.dtype), live=True)
        declare(x, piece.low, piece.high, piece.low >= 0 or piece.high <= 0)
        inputs = [x]
        for var in self.coefficients:
            inputs.append(Var(jax.core.ShapedArray((), precise_type(var.aval).dtype)))
            declare(inputs[-1], *hull(var), bounds(var).nonzero.all())
        # `assume` speaks of the whole function, and says nothing of a piece outside its interval.
        changes = dict(assume=frozenset(), devices={}, checks_vma=False, widest=(self.dtype,))
        changes |= dict(by_case=True)
        return graph_of(lambda x, *values: [f(x, values)], inputs, self.span.last, **changes)

    def _plan(self, graph: Graph, what: str) -> Plan | None:
        """The inverse of a graph from `_graph`, or None if its result is constant."""
        known = [NONE] + [ALL] * len(self.coefficients)
        if computable(graph, known)[0] is ALL:
            return None
        found = plan(graph, known, [ALL])
        if not found.complete:
            inner = next(iter(found.obstacles), None)
            where = f", at `{inner.op.name}`: {inner.reason}" if inner else ""
            reason = f"{what} cannot be inverted{where}"
            raise NoPiecesError(Obstacle(self.span.last, False, reason, ASSUME))
        return found

    def pieces(self) -> list[Piece]:
        low, high = map(float, hull(self.span.x))
        found, pending = list[Piece](), [Piece({}, low, high)]
        limit = _FEW if "monotone" in self.span.last.setting.assume else MAX_PIECES
        while pending:
            piece = pending.pop()
            try:
                done, parts = self._planned_or_split(piece)
            except (NoPiecesError, TangledError):
                if not (parts := self._by_flag(piece)):
                    raise
                done = []
            found, pending = found + done, pending + parts
            if len(found) + len(pending) > limit:
                reason = f"it ends a function with more than {limit} pieces"
                raise NoPiecesError(Obstacle(self.span.last, False, reason, ASSUME))
        return found

    def _planned_or_split(self, piece: Piece) -> tuple[list[Piece], list[Piece]]:
        try:
            graph = self._graph(piece, functools.partial(self.on, piece))
        except _UndecidedError as undecided:
            return [], self._split(piece, undecided.args[0])
        return [dataclasses.replace(piece, plan=self._plan(graph, "one of its pieces"))], []

    def _by_flag(self, piece: Piece) -> list[Piece]:
        """A piece for each value of its first undecided flag, if it has one."""
        counts: dict[Var, int] = {}

        def note(x: Any, values: Sequence[Any]) -> Any:
            flags = self._read(piece.answers, x, values).flags
            counts.update({flag: n for flag, (_, n) in flags.items() if flag not in piece.answers})
            return x

        self._graph(piece, note)
        return [
            dataclasses.replace(piece, answers={**piece.answers, flag: value})
            for flag in list(counts)[:1]
            for value in range(counts[flag])
        ]

    def _split(self, piece: Piece, question: Question) -> list[Piece]:
        """The parts of a piece on either side of a comparison's cut."""

        def gap(x: Any, values: Sequence[Any]) -> Any:
            a, b, _ = self._read(piece.answers, x, values).tests[question]
            return jnp.asarray(a - b, self.dtype)

        graph = self._graph(piece, gap)
        if any(map(may_be_singular, graph.ops)):
            reason = f"the operand of {question[0]} may have a pole, or be undefined"
            remedy = "Pass a constant `domain=(low, high)` on which it is continuous" + OR_CUSTOM
            raise NoPiecesError(Obstacle(self.span.last, False, reason, remedy))
        cut = Breakpoint(question, self._plan(graph, f"the comparison in {question[0]}"))
        sides = [
            dataclasses.replace(piece, answers={**piece.answers, question: answer})
            for answer in (False, True)
        ]
        if any(var.consumers for var in graph.inputs[1:]):
            return [dataclasses.replace(side, cuts=(*side.cuts, cut)) for side in sides]
        cut = Breakpoint(question, cut.plan and cut.plan.detached())
        with evaluating():
            values = [jnp.zeros((), var.dtype) for var in graph.inputs[1:]]
            alone = (dataclasses.replace(side, cuts=(cut,)) for side in sides)
            ends = [self._between_cuts(side, values) for side in alone]
        return [
            dataclasses.replace(side, low=float(low), high=float(high))
            for side, (low, high) in zip(sides, ends, strict=True)
            if float(low) < float(high)
        ]


def inside(low: Any, high: Any) -> Any:
    return interior(low, high, jnp, low.dtype)


def solved(plan: Plan, y: Any, values: Sequence[Any]) -> tuple[Any, Any]:
    """The input of a scalar plan, and whether it is valid."""
    x, run = run_backwards(plan, QUIET, y, values)
    x = jnp.asarray(x, y.dtype)
    return x, run.ledger().ok & jnp.isfinite(x)


def measured_back(plan: Plan, y: Any, values: Sequence[Any]) -> Any:
    """The log-slope of a scalar plan, at the input that gives `y`."""
    mode = QUIET._replace(dtype=y.dtype, log_det=True)
    return run_backwards(plan, mode, y, values)[1].ledger().log_det


def measured(plan: Plan, x: Any, values: Sequence[Any]) -> tuple[Any, Any]:
    """The log-slope of a scalar plan, and whether it is valid."""
    return run_forwards(plan, QUIET._replace(dtype=x.dtype, log_det=True), x, values).ledger()
