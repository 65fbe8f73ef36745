"""Finds and evaluates *spans*, which are what the nonlinear solvers work on.

A span is the part of a graph that leads from one unknown array `x` to one credited array `y`, and
depends on no other unknown. So it is a function `y = span(x, values)` of known `values`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from ... import _jax
from ..._jax import Aval
from ..._program import ShardMap, While, higher_order
from ..execution.blocks import Components
from ..execution.matrices import precise
from ..execution.rounding import as_computed
from ..execution.run import Binding, Mode, Run, conform, place
from ..execution.schedule import Plan
from ..facts.bounds import bounds, may_be_singular
from ..facts.precision import epsilon, hidden_cast
from ..facts.propagation import coarsest
from ..graph.graph import Agenda, Graph, Op, Var, is_float
from ..graph.masks import ALL, NONE, Mask, TangledError
from ..graph.primitives import PRODUCTS
from ..graph.rule import State, Step, rule_of
from ..lowering.normalise import normalise
from ..planner.plan import plan
from ..rules.elementwise import Elementwise
from ..rules.movement import Copying, Identity

# Growing a span costs a visit to each operation, and most spans that are this long lead nowhere.
MAX_OPS = 2048
_KINKED = ("abs", "sign", "max", "min", "clamp", "sqrt", "select_n")
# The starts of the names of primitives that combine many elements into one.
_REDUCING = (*PRODUCTS, "reduce_", "cum")

# Gives other results for an operation and its operands, or None to evaluate it as usual.
Override = Callable[[Op, list[Any]], Sequence[Any] | None]


@dataclasses.dataclass(eq=False)
class Span:
    """Operations through which the elements `rows` of `y` depend on the `columns` of `x`.

    Attributes:
        needs: The elements of each operation's operands that the rows depend on.
        unknown: The needed elements of each variable that are not known.
        reads: The needed elements that are known. `values` has an array for each, in this order.
    """

    ops: list[Op]
    x: Var
    y: Var
    rows: Mask
    needs: dict[Op, list[Mask]]
    unknown: dict[Var, Mask]
    reads: dict[Var, Mask]

    @property
    def last(self) -> Op:
        return self.ops[-1]

    @property
    def columns(self) -> Mask:
        return self.unknown[self.x]

    @property
    def is_elementwise(self) -> bool:
        return all(isinstance(rule_of(op), Elementwise | Identity) for op in self.ops)

    @functools.cached_property
    def is_aligned(self) -> bool:
        """Whether it is elementwise, and moves no element."""
        return (
            self.is_elementwise
            and all(var.shape == self.x.shape for var in self.unknown)
            and all(mask.same(self.rows) for mask in self.unknown.values())
        )

    @property
    def rounds(self) -> bool:
        """Whether it casts an unknown value to a type that loses precision."""
        if any(hidden_cast(op, lambda var: ~self.unknown.get(var, NONE)) for op in self.ops):
            return True
        casts = (op for op in self.ops if op.name == "convert_element_type")
        floats = (op for op in casts if is_float(op.ins[0]) and is_float(op.out))
        return not all(rule_of(op).is_movement(op, [ALL]) for op in floats)

    @property
    def equations(self) -> list[Any]:
        return [op.origin.eqn for op in self.ops if op.origin.eqn]

    @functools.cached_property
    def is_residual(self) -> bool:
        """Whether it has the form `x + g(x)`."""
        carrying = {self.x}
        for op in self.ops:
            carrying.update(y for x, y in passed_on(op) if x in carrying)
        return self.y in carrying and len(self.ops) > 1 and self.rows.same(self.columns)

    def is_affine(self, op: Op) -> bool:
        """Whether one of its operations is affine in the unknown elements."""
        return rule_of(op).is_affine(op, [self.unknown.get(var, NONE) for var in op.ins])

    def components(self) -> Components:
        """Joins the elements that depend on each other."""
        components = Components()
        for op in self.ops:
            pairs = zip(op.ins, self.needs[op], strict=True)
            operands = [need & self.unknown.get(v, NONE) for v, need in pairs]
            results = [self.rows if v is self.y else self.unknown.get(v, NONE) for v in op.outs]
            components.join(op, operands, results)
        return components

    def within(self, mask: Mask, values: Sequence[Any], inside: Any, outside: Any) -> Any:
        """`Run.where`, with the mask's traced predicate taken from `values`."""
        return mask.choose(lambda key: values[list(self.reads).index(key)], inside, outside)

    def values(self, run: Run) -> list[Any]:
        return [run.read(var) for var in self.reads]

    def evaluate(
        self,
        x: Any,
        values: Sequence[Any],
        override: Override | None = None,
        ops: Sequence[Op] | None = None,
        as_written: bool = False,
    ) -> dict[Var, Any]:
        """Runs the span, or these of its `ops`, in at least single precision.

        Autodiff gives its true slopes, unless it runs `as_written`, with its custom derivatives.
        """
        known, made = dict(zip(self.reads, values, strict=True)), dict[Var, Any]()

        def put(var: Var, value: Any) -> None:
            partly = var in known
            made[var] = (
                self.within(self.unknown[var], values, value, known[var]) if partly else value
            )

        put(self.x, place(x, self.x))
        for op in self.ops if ops is None else ops:
            args = safe_operands(op, self.needs[op], made, known)
            outs = override and override(op, args)
            outs = (
                outs or (as_written and _by_rules(op, args, known | made)) or self.apply(op, args)
            )
            for var, value in zip(op.outs, outs, strict=False):
                if var in self.unknown:
                    put(var, value)
                elif var is self.y:
                    made[var] = value
        return made

    def __call__(self, x: Any, values: Sequence[Any], override: Override | None = None) -> Any:
        return self.evaluate(x, values, override)[self.y]

    def apply(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        return applied(op, args, widens=self.x.dtype.itemsize <= 2)

    def roundoff(self) -> Any:
        """The largest relative error of one rounding in it."""
        return coarsest(self.equations, self.x.dtype)

    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return bounds(self.x)[:2]

    def start(self, dtype: Any) -> np.ndarray:
        """A value of `x` within its bounds, at which the span is likely to be finite."""
        return interior(*self.limits(), np, dtype)


class SpanSolver:
    """Makes the step that undoes a span. Subclasses get arrays in at least single precision."""

    mixes = True

    def __init__(self, span: Span) -> None:
        self.span = span

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        """Returns `x`, with guards that it is the only one, and records the log-determinant."""
        raise NotImplementedError

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        """Records the log-determinant, going forwards."""
        raise NotImplementedError

    def step(self) -> Step:
        span = self.span

        def solve(run: Run) -> None:
            x = self.solve(run, precise(run.read(span.y)), span.values(run))
            run.write(span.x, x, span.columns)

        def measure(run: Run) -> None:
            run.evaluate(span.last)
            self.measure(run, precise(run.read(span.x)), span.values(run))

        span.last.setting.fragile.update(filter(may_be_singular, span.ops))
        spends, solves = [(span.y, span.rows)], [(span.x, span.columns)]
        reads = list(span.reads.items())
        return Step(span.ops, spends, solves, solve, measure, reads, mixes=self.mixes)


def passed_on(op: Op) -> list[tuple[Var, Var]]:
    """Each operand that is a term of a result as it is, with that result."""
    if isinstance(rule_of(op), Identity):
        return list(zip(op.ins, op.outs, strict=False))
    terms = {"add": op.ins, "add_any": op.ins, "sub": op.ins[:1]}.get(op.name, ())
    return [(x, op.out) for x in terms]


def safe_operands(
    op: Op, needs: Sequence[Mask], made: dict[Var, Any], known: dict[Var, Any]
) -> list[Any]:
    """An operation's operands. Elements that it does not need get a value that makes no NaN."""
    args = [made.get(var, known.get(var)) for var in op.ins]
    for i, (var, need) in enumerate(zip(op.ins, needs, strict=True)):
        if args[i] is None:
            args[i] = place(jnp.full(var.shape, 0.5, var.dtype), var)
        elif (filler := rule_of(op).filler) and is_float(var):
            args[i] = need.choose(known.__getitem__, args[i], filler)
    return args


def applied(op: Op, args: Sequence[Any], widens: bool) -> Sequence[Any]:
    """Evaluates one operation. `stop_gradient` and sows do nothing, and half types may widen."""
    rule, casts = rule_of(op), op.name == "convert_element_type"
    if isinstance(rule, Identity) and not casts:
        return [_jax.vary(x, _jax.varying(v.aval)) for x, v in zip(args, op.outs, strict=False)]
    if isinstance(rule, Elementwise):  # A scalar stands for a whole array in `cases`.
        axes = _jax.varying_axes(args)
        args = [_jax.vary(x, axes) for x in args]
    if not widens:
        return op.evaluate(args)
    if casts and is_float(op.out) and op.out.dtype.itemsize <= 2:
        return [as_computed(jnp.asarray(args[0], jnp.float32), op.out)]
    adapts = isinstance(rule, Elementwise | Copying) or op.name.startswith(_REDUCING)
    adapts &= not any(jaxprs_in_params(op.params))
    if adapts and op.params.get("preferred_element_type") and is_float(op.out):
        op = dataclasses.replace(op, params={**op.params, "preferred_element_type": None})
    args = [
        x if not is_float(var) else precise(x) if adapts else jnp.asarray(x, var.dtype)
        for x, var in zip(args, op.ins, strict=True)
    ]
    outs = zip(op.evaluate(args), op.outs, strict=True)
    return [as_computed(precise(x), var) if is_float(var) else x for x, var in outs]


def off_kinks(ops: Sequence[Op], x: Any, nested: Iterable[Any] = ()) -> Any:
    """A point next to `x`. On a kink, JAX's slopes may be those of no side, as for `sign`."""
    names = {op.name for op in ops} | {eqn.primitive.name for eqn in nested}
    if names.isdisjoint(_KINKED):
        return x
    eps = epsilon(x.dtype)
    shares = np.random.default_rng(0).uniform(4, 8, x.shape[-1:]).astype(x.dtype)
    # A tiny number keeps its size, as long as the square of the move does not underflow.
    least = jnp.where(x == 0, eps, float(jnp.finfo(x.dtype).tiny) ** 0.5 / eps).astype(x.dtype)
    return x + eps * shares * lax.stop_gradient(jnp.maximum(jnp.abs(x), least))


def _by_rules(op: Op, args: Sequence[Any], values: dict[Var, Any]) -> Sequence[Any] | None:
    """Evaluates a `stop_gradient`, or the call whose result this is, to keep its derivative."""
    if op.name == "stop_gradient":
        return lax.stop_gradient(args)
    call = op.out.shortcut
    if call is None or call.effects or any(var not in values for var in call.ins):
        return None
    outs = call.evaluate([conform(values[var], var) for var in call.ins])
    return [jnp.asarray(outs[call.outs.index(op.out)], jnp.result_type(args[0]))]


def spans(root: Op, state: State, whole: bool = False) -> Iterator[Span]:
    """The spans that end in an operation, from the shortest to the longest.

    With `whole`, a `where` with a known predicate needs each choice throughout, and not only where
    it shows. The predicate is then one more coefficient, and any number of them may be traced.
    """
    credited = [var for var in root.outs if state.credit(var)]
    if len(credited) != 1 or not is_float(y := credited[0]) or hidden_cast(root, state.known):
        return
    rows, pending = state.credit(y), Agenda(-1)
    pending.push([root])
    needs, unknown, frontier = dict[Op, list[Mask]](), dict[Var, Mask](), set[Var]()
    reads: dict[Var, Mask] = {}
    while (op := pending.pop()) and _may_cross(op) and len(needs) < MAX_OPS:
        wanted = [rows if var is y else unknown.get(var, NONE) for var in op.outs]
        try:
            needs[op] = _needs(op, wanted, state, whole)
            for var, need in zip(op.ins, needs[op], strict=True):
                if note_need(var, need, state.known(var), unknown, reads):
                    frontier.add(var)
                    pending.push_producer(var)
        except TangledError:
            yield from [] if whole else spans(root, state, whole=True)
            return
        frontier.difference_update(op.outs)
        if len(frontier) != 1 or not is_float(x := next(iter(frontier))):
            continue
        if unknown[x].count(x.shape) <= rows.count(y.shape):
            yield Span(list(needs)[::-1], x, y, rows, dict(needs), dict(unknown), dict(reads))


def shortest_spans(roots: Iterable[Op], state: State) -> Iterator[tuple[Op, Span]]:
    """Each of these operations that ends a span, with its shortest."""
    return ((root, span) for root in roots for span in itertools.islice(spans(root, state), 1))


def aligned_span(root: Op, state: State) -> Span | None:
    """The shortest span that ends in an operation, if that is a function of one number."""
    span = next(spans(root, state), None)
    if span and not span.is_aligned and any(op.name == "select_n" for op in span.ops):
        span = next(spans(root, state, whole=True), None)
    return span if span and span.is_aligned else None


def _needs(op: Op, wanted: list[Mask], state: State, whole: bool) -> list[Mask]:
    if whole and op.name == "select_n":
        shown = rule_of(op).needs(op, [ALL], state.known)
        needs = [wanted[0] if mask else NONE for mask in shown]
    else:
        needs = rule_of(op).needs(op, wanted, state.known)
    if op.name == "custom_inverse":  # Its rule reads the arguments, and not the body.
        needs[: op.params["count"]] = [ALL] * op.params["count"]
    needs = needs if op.setting.by_case else [need.possibly for need in needs]
    return [need if var.live else ALL for var, need in zip(op.ins, needs, strict=True)]


def note_need(
    var: Var, need: Mask, known: Mask, unknown: dict[Var, Mask], reads: dict[Var, Mask]
) -> bool:
    """Adds the needed elements of an operand to `unknown` or `reads`, and says if any is unknown.

    Traced predicates are read too.
    """
    if missing := need - known:
        unknown[var] = unknown.get(var, NONE) | missing
    if read := known if known is ALL else need & known:
        reads[var] = reads.get(var, NONE) | read
    reads.update((mask.key, ALL) for mask in (need, known) if mask.key)
    return bool(missing)


def _may_cross(op: Op) -> bool:
    """A span must be differentiable, and a pure function of values on one device."""
    how = op.origin.eqn and op.params and higher_order(op.origin.eqn.primitive)
    is_barrier = isinstance(how, While | ShardMap) or op.name == "pure_callback"
    return op.is_local and not (is_barrier or (op.effects and op.name != "sow"))


def precise_type(aval: Aval) -> Aval:
    dtype = jnp.promote_types(aval.dtype, jnp.float32) if is_float(aval) else aval.dtype
    return aval.update(dtype=dtype, weak_type=False)


def inputs_of(span: Span) -> list[Var]:
    """The inputs of a graph of the span alone: `x`, and then what it reads."""
    avals = [precise_type(span.x.aval), *(var.aval for var in span.reads)]
    return [
        Var(aval, live=i == 0, outer=var, is_copy=True, spread=var.spread)
        for i, (aval, var) in enumerate(zip(avals, [span.x, *span.reads], strict=True))
    ]


def graph_of(f: Callable[..., Sequence[Any]], inputs: list[Var], op: Op, **changes: Any) -> Graph:
    """The graph of a function that is made of a span's operations. Its errors point at `op`."""
    with op.retracing():
        jaxpr = _jax.trace(f, [var.aval for var in inputs])
    # The user vouches for the whole function, and not for its pieces or branches on their own.
    setting = dataclasses.replace(op.setting, searches=False, **changes)
    return normalise(jaxpr, inputs, setting, op, borrowed=True)


def plan_backwards(graph: Graph, rows: Mask = ALL) -> Plan:
    """Plans such a graph, from these elements of its result and its other inputs to the first."""
    return plan(graph, [NONE] + [ALL] * (len(graph.inputs) - 1), [rows])


def run_backwards(plan: Plan, mode: Mode, y: Any, values: Sequence[Any]) -> tuple[Any, Run]:
    """Runs the plan of such a graph, from its result and its known `values` to `x`."""
    run = plan.solve(mode, [None, *map(Binding, values)], [Binding(y)])
    return run.read(plan.graph.inputs[0]), run


def run_forwards(plan: Plan, mode: Mode, x: Any, values: Sequence[Any]) -> Run:
    return plan.measure(mode, list(map(Binding, [x, *values])))


def interior(low: Any, high: Any, xp: Any, dtype: Any) -> Any:
    """A point between two bounds, near the origin if there is room, and unlikely to be special."""
    largest = float(jnp.finfo(dtype).max)
    low, high = xp.clip(low, -largest, largest), xp.clip(high, -largest, largest)
    room = xp.minimum(high / 2 - low / 2, xp.maximum(1, xp.maximum(low, -high))) * 0.618
    return xp.clip(0.309, low + room, high - room).astype(dtype)
