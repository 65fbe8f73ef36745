"""Copies of code that run a second time, and so must have no effects."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Primitive

from .. import _jax
from .._base import UnsupportedError
from .._jax import Aval, Jaxpr, Params
from .claims import Claim, Survey
from .handler import Context, Frame, Handler, Policy
from .survey import survey_jaxpr
from .trace import handled
from .walking import in_avals, rewrite, walk


@dataclasses.dataclass(frozen=True)
class _Unprint(Handler):
    policy: Policy = Handler.policy

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        printing = primitive.name in ("debug_callback", "debug_print")
        return Claim(None, "A debug callback") if printing else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        return []


def transform(jaxpr: Jaxpr, handler: Handler | None) -> Jaxpr:
    """Rewrites a closed jaxpr with a stateless handler."""
    if handler is None or not survey_jaxpr(jaxpr, handler):
        return jaxpr
    return rewrite(_transform, jaxpr, handler, in_avals(jaxpr)).jaxpr


def _transform(jaxpr: Jaxpr, handler: Handler, args: list[Any]) -> list[Any]:
    return walk(Frame(Context(handler)), jaxpr, args)


def replay(handler: Handler, survey: Survey, jaxpr: Jaxpr, where: str) -> Jaxpr:
    """Returns a silent copy of `jaxpr`, which holds the claims of `survey`."""
    if effects := _jax.unrepeatable_effects(jaxpr):
        raise UnsupportedError(
            f"{first_claim(survey)} is in {where}, which has to run twice to be harvested, but it "
            f"has effects that must not ({', '.join(effects)}). Sow the value outside it."
        )
    return without_prints(transform(jaxpr, handler.policy.in_replay))


def without_prints(jaxpr: Jaxpr) -> Jaxpr:
    return transform(jaxpr, _Unprint())


def silently(silencer: Handler, f: Callable[..., Any], *args: Any) -> Any:
    """Calls `f` as `replay` would have rewritten it, given a handler's `in_replay`."""
    return handled(
        _Unprint(Policy(spares_backward=silencer.policy.spares_backward)),
        handled,
        silencer,
        f,
        *args,
    )


def first_claim(survey: Survey) -> Any:
    return next(use.info for tally in survey.values() for use in tally.uses)
