"""The primitive behind every call of `jaxharvest.state`.

It has the same effect as a sow, so JAX's transformations neither drop, repeat nor hoist it, and a
`vmap` around it is deferred. JAX differentiates it as a constant: `mirror.py` adds the tangents.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .. import _jax
from .._base import StateError
from .._interpreter import computes_alike, defer, may_defer
from .._jax import Aval, Jaxpr
from .._runtime import SCOPED, Name, sow_effect
from .keys import check_not_in_jacfwd

Kind = Literal[
    "read",
    "assign",
    "initial",
    "create",
    "made",
    "reach",
    "reached",
    "key",
    "shared key",
    "root",
    "listed",
    "placed",
]


@dataclasses.dataclass(frozen=True, eq=False)
class Init:
    """A traced initialiser that needs nothing but keys, and so can run outside any loop."""

    jaxpr: Jaxpr

    def agrees(self, other: "Init | None") -> bool:
        """Whether both are sure to give the same value."""
        return other is self or (other is not None and computes_alike(self.jaxpr, other.jaxpr))


@dataclasses.dataclass(frozen=True)
class StateOp:
    """The parameter of one equation. JAX may cache it, so it records what its trace assumed.

    | kind            | operands     | results                                        |
    |-----------------|--------------|------------------------------------------------|
    | read            |              | the leaves                                     |
    | assign          | leaves       |                                                |
    | initial         | leaves       | the same, as the value that `create` will get  |
    | create          | when, leaves | (it sets a variable that has not been made)    |
    | made            |              | whether it has been                            |
    | reach           |              | (the program has made or set it by now)        |
    | reached         |              | whether a `reach` has run                      |
    | key, shared key |              | a key of the stream `name`                     |
    | root            |              | what the stream `assumed` starts from, in init |
    | listed          |              | (`assumed` holds patterns and all they match)  |
    | placed          |              | (`assumed` is the scope)                       |

    Attributes:
        avals: The types of the variable's leaves, or of the key.
        init: For `reach`, this call's own. Otherwise that which `pure` runs ahead of the program.
        overrides: Whether a `create` replaces what another initialiser made ahead of the program.
            The `reach` before it then also tells whether another has run.
        makes: Whether an `assign` makes a variable that is not made yet.
        replayed: Whether it is in a copy of code that has run already.
    """

    kind: Kind
    name: Name
    source: str
    tree: Any = None
    avals: tuple[Aval, ...] = ()
    absolute: bool = False
    init: Init | None = None
    assumed: Any = None
    overrides: bool = False
    makes: bool = True
    replayed: bool = False

    def __str__(self) -> str:
        what = "A key of the stream" if self.is_key else "Variable"
        return f"{what} {self.name.path!r} (at {self.source})"

    def __repr__(self) -> str:
        return f"{self.kind}[{self.name.path!r}]"

    @property
    def is_key(self) -> bool:
        return self.kind in ("key", "shared key")

    @property
    def results(self) -> list[Aval]:
        if self.kind in ("made", "reached") or (self.kind == "reach" and self.overrides):
            return [_jax.type_inside(jax.core.ShapedArray((), bool))]
        return list(self.avals) if self.is_key or self.kind in ("read", "initial", "root") else []

    def but(self, **changes: Any) -> "StateOp":
        return dataclasses.replace(self, **changes)

    def __call__(self, *operands: Any) -> list[Any]:
        return state_p.bind(*operands, operation=self)


def _escaped(*_: Any, operation: StateOp) -> Any:
    raise StateError(
        f"{operation} was traced inside `state.pure`, but runs outside it, or under "
        "`jax.ensure_compile_time_eval`. Put `pure` around the call that runs it."
    )


def _jvp(xs: Sequence[Any], dots: Sequence[Any], operation: StateOp) -> Any:
    outs = operation(*xs)
    if operation.kind == "initial":
        return outs, dots
    return outs, [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]


def _transpose(*_: Any, operation: StateOp) -> Any:
    raise StateError(
        f"{operation} gets a value that `jax.linear_transpose` never computes, since it runs only "
        "the transpose. Assign it outside the transposed function, or use `jax.vjp`."
    )


def _batch(axis_data: Any, args: Any, dims: Any, operation: StateOp) -> Any:
    if operation.kind == "key":  # With a cached trace, `next_key` did not run.
        check_not_in_jacfwd(operation.source)
    if may_defer():
        return defer(operation, axis_data, args, dims)
    # Only to learn which results have lanes. The handler runs the real `vmap`.
    if operation.kind == "initial":
        return args, dims
    outs = operation() if operation.results else []
    if operation.kind == "key":
        return [jnp.broadcast_to(x, (axis_data.size, *x.shape)) for x in outs], [0]
    return outs, [None] * len(outs)


def _types(*avals: Aval, operation: StateOp) -> Any:
    return list(avals) if operation.kind == "initial" else operation.results, {sow_effect}


state_p = Primitive("state")
_jax.define_by(state_p, _escaped)
state_p.def_effectful_abstract_eval(_types)
ad.primitive_jvps[state_p] = _jvp
ad.primitive_transposes[state_p] = _transpose
batching.fancy_primitive_batchers[state_p] = _batch
SCOPED[state_p] = "operation"
