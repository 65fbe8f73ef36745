"""Carries a failed check out of loops and calls, to a handler that can show it in its results.

A NaN is lost in an `argmax`, a comparison or a slice. So code that fails deep in a program binds a
`require` that names a catcher. That handler gathers the flags in a cell, and treats them as checks
of its own. A `require` that nothing catches raises at run time, so no failure is lost.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Primitive

from .. import _jax
from .._jax import Aval, Jaxpr, Params
from .claims import Claim, Survey
from .failures import Check, require_p
from .handler import Context, Frame, Handler, Policy
from .survey import survey_jaxpr
from .trace import walk


@dataclasses.dataclass(frozen=True)
class Failure:
    """The key and the info of a claimed `require`. Its flag varies over the mesh axes `varying`."""

    message: str
    varying: frozenset[Hashable]

    avals = ()
    is_wide = False

    def __str__(self) -> str:
        return f"The check {self.message!r}"


def claim_failure(
    catcher: Hashable, primitive: Primitive, params: Params, avals: Sequence[Aval]
) -> Claim | None:
    if primitive is not require_p or params["catchers"] != (catcher,):
        return None
    failure = Failure(params["message"], _jax.varying(avals[0]))
    return Claim(failure, failure, may_hide=True)


def catch(frame: Frame, failure: Failure, params: Params, ok: Any, passes: bool = False) -> Any:
    """Runs a claimed `require`. If it `passes`, a catcher further out gets it too."""
    if failure in frame.cells:
        frame.cells[failure] = ok.all() & frame.cells[failure]
    return require_p.bind(ok, **params) if passes or failure not in frame.cells else []


@contextlib.contextmanager
def catching(frame: Frame, survey: Survey, checks: list[Check]) -> Iterator[None]:
    """Around an outermost equation: adds its failures to `checks`, but for those in a map."""
    failures = [
        key
        for key, tally in survey.items()
        if type(key) is Failure and not any(use.lanes or use.hidden_in for use in tally.uses)
    ]
    for failure in failures:
        frame.cells[failure] = _jax.vary(np.True_, failure.varying)
    yield
    checks += (Check(frame.cells.pop(failure), failure.message) for failure in failures)


def caught(
    jaxpr: Jaxpr, args: Sequence[Any], catcher: Hashable, passes: bool
) -> tuple[list[Any], list[Check]]:
    """The results of a jaxpr, and the checks that it has for this catcher."""
    frame, checks = Frame(Context(_Catcher(catcher, passes))), list[Check]()
    if not any(survey := survey_jaxpr(jaxpr, frame.handler)):
        return _jax.evaluate(jaxpr, *args), checks
    with catching(frame, survey, checks):
        outs = walk(frame, jaxpr, args)
    return outs, checks


@dataclasses.dataclass(frozen=True)
class _Catcher(Handler):
    catcher: Hashable
    passes: bool

    policy = Policy(stateless=False)

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        return claim_failure(self.catcher, primitive, params, avals)

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        return catch(frame, claim.info, params, args[0], self.passes)
