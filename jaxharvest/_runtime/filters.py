"""Handlers that rename or silence sows. None needs a channel."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend.core import Primitive

from .._interpreter import Claim, Frame, Handler, Policy
from .._jax import Aval, Params
from .primitives import SCOPED, UNHARVESTED, Value, blank_ticket, echo_p
from .site import REPLAYED, Name, Sown


@dataclasses.dataclass(frozen=True)
class _Ours(Handler):
    """The sieve of our handlers: it claims every equation of our own primitives."""

    policy = Policy(stateless=False)  # Or it would visit custom rules, which no eager call runs.

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        name = SCOPED.get(primitive)
        return Claim(None, params[name], may_hide=True) if name else None


OURS = _Ours()


class _Filter(Handler):
    policy = Policy(sieve=OURS)

    def wants(self, named: Any) -> bool:
        return True

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive in SCOPED and self.wants(named := params[SCOPED[primitive]]):
            return Claim(None, named)
        return None


@dataclasses.dataclass(frozen=True)
class Rename(_Filter):
    """Puts sites under a scope."""

    scope: tuple[str, ...]
    absolute: bool

    def wants(self, named: Any) -> bool:
        return not named.absolute

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        scope, name = claim.info.name
        named = claim.info.but(name=Name(self.scope + scope, name), absolute=self.absolute)
        return primitive.bind(*args, **{**params, SCOPED[primitive]: named})


@dataclasses.dataclass(frozen=True)
class Remove(_Filter):
    """Removes the sites of one tag if `own`, and those of every other if `others`."""

    tag: Hashable
    own: bool
    others: bool

    def wants(self, named: Any) -> bool:
        return isinstance(named, Sown) and (self.own if named.tag == self.tag else self.others)

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        return UNHARVESTED[primitive](*args, **params)


@dataclasses.dataclass(frozen=True)
class Replay(_Filter):
    """For code that runs again. Its sows become echoes, which are planted but not reaped."""

    policy: Policy = _Filter.policy

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        if not isinstance(sown := claim.info, Sown):  # Its own handler says if it may run again.
            return primitive.bind(*args, **{SCOPED[primitive]: sown.but(replayed=True)})
        if primitive is echo_p:
            return echo_p.bind(*args, **dict(params, lost=params["lost"] or REPLAYED))
        if not sown.editable:
            return []
        leaves = args[: sown.tree.num_leaves]
        ticket = blank_ticket(leaves)
        outs = echo_p.bind(ticket, *leaves, sown=sown, recipe=Value(), lost=REPLAYED)
        return [*outs, ticket] if sown.ticketed else outs
