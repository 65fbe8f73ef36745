"""What `sow` and variables need to know of the harvests around them, on this thread.

The *gate* holds the tags that are being harvested, and `sow` binds nothing for any other tag. The
gate is part of JAX's cache keys, so a warm `jit` is traced again when a tag opens. For the same
reason it holds as little as it can: each new value retraces every function.
"""

import contextvars
import enum
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from .. import _jax
from .._base import Setting
from .site import Name


class GateLevel(enum.IntEnum):
    """How much a sow must let a harvest do."""

    CLOSED = 0
    READ = 1
    EDIT = 2
    PROBE = 3  # Take the gradient.


# Opens all tags to edits, for code that is traced before its harvests are known.
EVERY_TAG = object()

# The catcher of a check whose failure spoils the variables of the `state.pure` around it.
VARIABLES = object()


class Gate(NamedTuple):
    """The tags that are open, and whatever else decides what `sow` binds.

    Attributes:
        read: The tags that are harvested. `edit` and `probe` are those open to these levels too.
        thawed: Sites that an earlier trace froze, and that now have a plant. See `freezes`.
        state: Inside `state.pure`, it tells apart calls whose variables differ in type.
        prng: The default kind of key, which sows record and JAX leaves out of its own cache keys.
        in_rule: Not empty while a custom JVP rule is traced.
        by_lane: The tags and names of sites whose results each `vmap` must batch. See `_cut.lanes`.
        ahead: The tags of code that is traced before its plants are known.
        writes: It changes when a NumPy array that such a trace has copied is written to.
    """

    read: frozenset[Hashable] = frozenset()
    edit: frozenset[Hashable] = frozenset()
    probe: frozenset[Hashable] = frozenset()
    thawed: frozenset[Name] = frozenset()
    state: frozenset[Hashable] = frozenset()
    prng: frozenset[str] = frozenset()
    in_rule: frozenset[bool] = frozenset()
    by_lane: frozenset[tuple[Hashable, str]] = frozenset()
    ahead: frozenset[Hashable] = frozenset()
    writes: frozenset[int] = frozenset()

    @property
    def is_open(self) -> bool:
        """Whether equations with our effect may be bound."""
        return bool(self.read or self.state)

    def level(self, tag: Hashable) -> GateLevel:
        if EVERY_TAG in self.read:
            return GateLevel.PROBE if tag in self.probe else GateLevel.EDIT
        if tag not in self.read:
            return GateLevel.CLOSED
        return (
            GateLevel.PROBE
            if tag in self.probe
            else GateLevel.EDIT
            if tag in self.edit
            else GateLevel.READ
        )

    def opened(self, tag: Hashable, level: GateLevel) -> "Gate":
        read, edit, probe = (frozenset([tag] * (level >= least)) for least in list(GateLevel)[1:])
        prng = frozenset([jax.default_prng_impl.value])
        writes = self.writes or frozenset([_jax.count_writes()])
        return self.union(Gate(read, edit, probe, prng=prng, writes=writes))

    def opened_ahead(self, tag: Hashable) -> "Gate":
        """Open to edits by harvests that are not known yet."""
        return self.opened(tag, GateLevel.EDIT).union(Gate(ahead=frozenset([tag])))

    def is_ahead(self, tag: Hashable) -> bool:
        return tag in self.ahead or EVERY_TAG in self.read

    def union(self, other: "Gate") -> "Gate":
        return Gate._make(a | b for a, b in zip(self, other, strict=True))


# Made once, at import: making one is not thread-safe, and recompiles every warm `jit`.
gate: Any = jax.make_user_context(Gate())


class Place(NamedTuple):
    """Where the running Python code is. A variable needs that before its handler sees it.

    Attributes:
        scope: The scopes of the `nest`s around the code.
        listener: Is called with the scope and the survey of each equation that a `nest` renames.
        gradients: How many calls of `state.value_and_grad` are around the code.
        in_plant: Whether a harvest is calling the code, as a plant.
    """

    scope: tuple[str, ...] = ()
    listener: Callable[[tuple[str, ...], Any], None] | None = None
    gradients: int = 0
    in_plant: bool = False


place = contextvars.ContextVar("place", default=Place())  # noqa: B039


def placed(where: Place) -> Setting:
    return Setting(place, where)


# `sow` returns Python and NumPy leaves as they are unless they are planted, and we call such a site
# frozen. It must decide while it is traced, so it asks the plants around it. JAX caches that trace,
# which a later plant could not change. So we remember frozen sites, and a plant of one changes the
# gate, which makes JAX trace again.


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
    """A gate that differs from earlier ones if these plants match a site that was frozen."""
    return Gate(thawed=frozenset(filter(may_plant, list(_frozen.get(tag, ())))))
