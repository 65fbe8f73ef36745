"""Which tags are being harvested on this thread. `sow` binds nothing for any other.

The gate is part of JAX's cache keys, so a warm `jit` is traced again when it opens. For the same
reason it holds as little as it can: each new value retraces every function.
"""

import contextvars
import enum
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from .._base import Setting
from .site import Name


class Level(enum.IntEnum):
    """How much a sow must let a harvest do."""

    CLOSED = 0
    READ = 1
    EDIT = 2
    PROBE = 3  # Take the gradient.


class Gate(NamedTuple):
    """The tags that are open to each level or higher, and the frozen sites to trace again.

    Inside `state.pure`, `state` tells apart calls whose variables differ in type. `prng` is the
    default kind of key, which sows remember and JAX leaves out of its own cache keys. `in_rule`
    holds something while a custom JVP rule is traced.
    """

    read: frozenset[Hashable] = frozenset()
    edit: frozenset[Hashable] = frozenset()
    probe: frozenset[Hashable] = frozenset()
    thawed: frozenset[Name] = frozenset()
    state: frozenset[Hashable] = frozenset()
    prng: frozenset[str] = frozenset()
    in_rule: frozenset[bool] = frozenset()

    @property
    def is_open(self) -> bool:
        """Whether equations with our effect may be bound."""
        return bool(self.read or self.state)

    def level(self, tag: Hashable) -> Level:
        if tag not in self.read:
            return Level.CLOSED
        return Level.PROBE if tag in self.probe else Level.EDIT if tag in self.edit else Level.READ

    def opened(self, tag: Hashable, level: Level) -> "Gate":
        read, edit, probe = (frozenset([tag] * (level >= least)) for least in list(Level)[1:])
        prng = frozenset([jax.default_prng_impl.value])
        return self.union(Gate(read, edit, probe, prng=prng))

    def union(self, other: "Gate") -> "Gate":
        return Gate._make(a | b for a, b in zip(self, other, strict=True))


# Made once, at import: making one is not thread-safe, and recompiles every warm `jit`.
gate: Any = jax.make_user_context(Gate())


class Place(NamedTuple):
    """Where the running Python code is, which `state` has to know before its handler does.

    Attributes:
        listener: Hears what each `nest` meets.
        gradients: How many calls of `state.value_and_grad` are around it.
        in_plant: Whether a harvest is calling it.
    """

    scope: tuple[str, ...] = ()
    listener: Callable[[tuple[str, ...], Any], None] | None = None
    gradients: int = 0
    in_plant: bool = False


place = contextvars.ContextVar("place", default=Place())  # noqa: B039


def placed(where: Place) -> Setting:
    return Setting(place, where)


# `sow` gives Python and NumPy leaves back as they are, unless they are planted. It has to decide
# while it is traced, so it asks the plants around it. A trace that froze a site is cached like any
# other, so the site is remembered, and a later plant of it changes the gate to get a new trace.


class _OpenPlants(NamedTuple):
    tag: Hashable
    may_plant: Callable[[Name], bool]
    scope: tuple[str, ...] = ()


_planters: contextvars.ContextVar[tuple[_OpenPlants, ...]] = contextvars.ContextVar("planters")
_frozen: dict[Hashable, dict[Name, None]] = {}


def planting(tag: Hashable, may_plant: Callable[[Name], bool]) -> Setting:
    """A context in which the sites that `may_plant` accepts do not freeze."""
    return Setting(_planters, (*_planters.get(()), _OpenPlants(tag, may_plant)))


def nesting(scope: tuple[str, ...], absolute: bool) -> Setting:
    moved = (p._replace(scope=scope if absolute else p.scope + scope) for p in _planters.get(()))
    return Setting(_planters, tuple(moved))


def freezes(tag: Hashable, name: str) -> bool:
    """Whether a site's Python and NumPy leaves may come back as they are."""
    planters = [planter for planter in _planters.get(()) if planter.tag == tag]
    if any(planter.may_plant(Name(planter.scope, name)) for planter in planters):
        return False
    for scope in [planter.scope for planter in planters] or [()]:
        _frozen.setdefault(tag, {})[Name(scope, name)] = None
    return True


def thawing(tag: Hashable, may_plant: Callable[[Name], bool]) -> Gate:
    return Gate(thawed=frozenset(filter(may_plant, list(_frozen.get(tag, ())))))
