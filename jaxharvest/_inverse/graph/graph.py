"""A program as the planner sees it: one flat list of operations, with calls inlined.

Unlike in a jaxpr, each variable knows its producer and its consumers, so the planner can walk in
either direction. The operations never change once a graph is built.
"""

import contextlib
import dataclasses
import heapq
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from ... import _jax
from ..._base import caller
from ..._jax import Aval, Params
from .masks import Shape

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Var:
    """An array in the program.

    Attributes:
        live: Whether it may depend on the inputs that are being solved for.
        value: The array or tracer, if the program closes over it.
        outer: For an input of a body, the operand that feeds it. The input is that whole operand if
            `is_copy`, and else one row or one device's block of it.
        shortcut: The call that this is a result of, if its body was inlined. Evaluating the call
            in place of the body keeps its custom derivative, or its remat.
        spread: The manual mesh axes along which devices hold different values.
        facts: A cache of what is known about its value, keyed by the function that works it out.
    """

    aval: Aval
    live: bool = False
    value: Any = None
    producer: "Op | None" = None
    outer: "Var | None" = None
    is_copy: bool = False
    shortcut: "Op | None" = None
    spread: frozenset[Hashable] = frozenset()
    consumers: list["Op"] = dataclasses.field(default_factory=list)
    facts: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"Var({self.aval})"


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_complex(x: Any) -> bool:
    return x.dtype is not None and jnp.issubdtype(x.dtype, jnp.complexfloating)


def live_operands(var: Var) -> list[Var]:
    """The live variables that this one is directly computed from."""
    return [own for own in var.producer.ins if own.live] if var.producer else []


@dataclasses.dataclass(frozen=True)
class GraphSetting:
    """The options under which a graph and its bodies are planned, and what planning notes.

    Attributes:
        solvers: What the planner tries, in order, on operations that are not affine together.
        assume: The user's `assume` option.
        widest: The dtype of the most precise input, if any is a float. A cast to it is no loss.
        hidden: The identities of arrays whose values the plan must not depend on.
        devices: The size of each manual mesh axis of the `shard_map`s around the graph.
        checks_vma: Whether the types of values say which of those axes they vary over.
        expanded: The `scan` and `cond` equations to unroll or to turn into selects, by identity.
        fragile: Collects the operations whose derivative may be infinite or NaN on a value that
            only a later step finds invalid.
        flats: Collects the operations that end a function with a flat piece, and if that is sure.
        imported: Collects the products in a body whose matrix is computed outside of it.
        in_parts: Whether complex arithmetic is rewritten as real arithmetic.
        by_case: Whether masks may depend on a traced predicate. If not, it is a mere coefficient.
        predicates: Collects the predicates that masks did depend on.
        affine_only: Whether to skip the `solvers`, whose guards would overrule a user's inverse.
        searches: Whether what no proof covers may be solved numerically.
        seals: From a call's primitive and parameters, whether to keep it as one operation.
    """

    solvers: tuple[Callable[..., Any], ...] = ()
    assume: frozenset[str] = frozenset()
    widest: tuple[Any, ...] = ()
    hidden: frozenset[int] = frozenset()
    devices: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    checks_vma: bool = False
    expanded: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    fragile: set["Op"] = dataclasses.field(default_factory=set)
    flats: dict["Op", bool | None] = dataclasses.field(default_factory=dict)
    imported: dict["Op", None] = dataclasses.field(default_factory=dict)
    in_parts: bool = False
    by_case: bool = True
    predicates: set[Var] = dataclasses.field(default_factory=set)
    affine_only: bool = False
    searches: bool = False
    seals: Callable[[Any, Params], bool] | None = None


@dataclasses.dataclass(frozen=True)
class OpOrigin:
    """Where in the traced program an operation came from.

    Attributes:
        eqn: The equation that it stands for.
        blamed: The equation whose line errors name. For JAX's own code, that is the user's call.
        scopes: The name stack of the calls around it.
        remat: The origin of the outermost `checkpoint` around it.
    """

    eqn: Any = None
    blamed: Any = None
    scopes: Any = dataclasses.field(default_factory=source_info_util.new_name_stack)
    remat: Any = None

    @property
    def line(self) -> str:
        """If the function is wholly JAX's, the user's line is the one that inverts it."""
        return _jax.user_line(self.blamed) or caller()

    def blamed_for(self, body: Any, borrowed: bool) -> Any:
        """The equation to blame for all of a body, unless the user wrote that body."""
        is_ours = borrowed or self.blamed is not self.eqn or _jax.is_jax_code(body)
        return self.blamed if is_ours else None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Gives new equations the source line and the name stack of this one."""
        if self.eqn is None:
            yield
            return
        source = self.eqn.source_info
        scopes = source_info_util.current_name_stack() + self.scopes + source.name_stack
        line = source_info_util.user_context(source.traceback, name_stack=scopes)
        with line, self.eqn.ctx.manager:
            yield


@dataclasses.dataclass(eq=False)
class Op:
    """An equation of the graph. Its `name`, usually that of its primitive, picks its rule.

    Attributes:
        apply: Computes its results from its operands and its `params`.
        index: Its place in the program.
        effects: The operations with effects that run when this one does. Often, itself.
        covers: If it is a call whose body was inlined, the operations of that body.
        memo: A cache for its rule.
    """

    name: str
    apply: Callable[..., Sequence[Any]]
    ins: list[Var]
    outs: list[Var]
    params: Params
    origin: OpOrigin
    setting: GraphSetting
    index: int = 0
    effects: list["Op"] = dataclasses.field(default_factory=list)
    covers: list["Op"] = dataclasses.field(default_factory=list)
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def out(self) -> Var:
        return self.outs[0]

    @property
    def is_local(self) -> bool:
        """Whether it is a function of the values on one device, unlike a collective."""
        in_map = self.setting.devices and self.origin.eqn
        return not (in_map and _jax.named_axes(self.origin.eqn)) or self.name == "pvary"

    def cached(self, make: Callable[["Op"], T]) -> T:
        """`make(self)`, which is called only once for each operation."""
        if make not in self.memo:
            self.memo[make] = make(self)
        return self.memo[make]

    def evaluate(self, args: Sequence[Any]) -> Sequence[Any]:
        if jax.sharding.get_abstract_mesh().manual_axes:
            # Inside the caller's `shard_map`, what is solved for may vary more than it was typed.
            pairs = zip(args, self.ins, strict=True)
            more = frozenset().union(*(_jax.varying(x) - _jax.varying(v.aval) for x, v in pairs))
            if more and self.name == "pvary":
                return [_jax.vary(args[0], _jax.varying(self.out.aval))]
            args = [_jax.vary(x, more) for x in args]
        return self.apply(*args, **self.params)

    @contextlib.contextmanager
    def retracing(self) -> Iterator[None]:
        """Restores the mesh and the source line that it was traced under, to trace it again."""
        with (
            self.origin.entered(),
            _jax.on_devices(self.setting.devices, self.setting.checks_vma),
        ):
            yield

    def __str__(self) -> str:
        blamed = self.origin.blamed
        if blamed is None:
            return f"`{self.name}`"
        call = _jax.call_name(blamed) if blamed is not self.origin.eqn else None
        within = f" (in `{call.lstrip('_')}`)" if call and call != self.name else ""
        return f"`{self.name}`{within} at {self.origin.line}"

    def __repr__(self) -> str:
        return f"Op({self.name})"


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A program. Each output is a variable of its own, even if it repeats another or an input.

    Attributes:
        effects: The operations that must run exactly once, in program order. They need not be
            among `ops`, which holds only what computes something.
    """

    inputs: list[Var]
    ops: list[Op]
    outputs: list[Var]
    effects: list[Op]


class Agenda:
    """A queue of distinct operations: earliest first if `sign` is 1, and latest first if -1."""

    def __init__(self, sign: int, ranks: Mapping[Op, int] = {}) -> None:
        self._sign, self._ranks, self._heap = sign, ranks, list[int]()
        self._ops: dict[int, Op] = {}

    def push(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if (key := self._sign * self._ranks.get(op, op.index)) not in self._ops:
                self._ops[key] = op
                heapq.heappush(self._heap, key)

    def push_producer(self, var: Var) -> None:
        if var.producer:
            self.push([var.producer])

    def pop(self) -> Op | None:
        return self._ops.pop(heapq.heappop(self._heap)) if self._heap else None


def memoised(var: Var, fact: Callable[[Var], Any], needs: Callable[[Var], Sequence[Var]]) -> Any:
    """Caches `fact(var)`, after the facts that it `needs`. Recursion would overflow the stack."""
    stack = [var]
    while stack:
        top = stack[-1]
        if fact in top.facts:
            stack.pop()
        elif missing := [v for v in needs(top) if fact not in v.facts]:
            stack.extend(missing)
        else:
            top.facts[fact] = fact(top)
    return var.facts[fact]
