"""What every rule is given, and the rewriting of bodies that several rules share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive

from ... import _jax
from ..._base import UnsupportedError
from ..._jax import Jaxpr, Params
from ..channels import Extents, Inputs, Outputs, extents_of
from ..claims import Survey
from ..handler import Context, Frame, Handler
from ..rewriting import RewrittenBody, in_avals, rewrite
from ..survey import first_claim

Walk = Callable[[Frame, Jaxpr, Sequence[Any]], list[Any]]


class Interpreter(NamedTuple):
    """The functions that rules call back. They are passed in, as `trace.py` imports the rules."""

    walk: Walk
    handled: Callable[..., Any]
    silenced: Callable[[Jaxpr, Handler | None], Jaxpr]
    is_concrete: Callable[[], bool]


class Visit(NamedTuple):
    """The interpreter at an equation whose bodies hold the claims of `survey`."""

    interpreter: Interpreter
    frame: Frame
    survey: Survey
    primitive: Primitive
    params: Params

    def altered(self) -> Survey:
        """The claims that change what the program computes."""
        alters, consts = self.frame.handler.policy.alters, self.frame.consts
        return {key: tally for key, tally in self.survey.items() if alters(consts.get(key))}

    def replayed(self, jaxpr: Jaxpr, where: str) -> Jaxpr:
        """A copy of a rewritten body that can run a second time, for its channels alone."""
        if effects := _jax.unrepeatable_effects(jaxpr):
            raise UnsupportedError(
                f"{first_claim(self.survey)} is in {where}, which has to run twice to be "
                f"harvested, but it has effects that must not ({', '.join(effects)}). Sow the "
                "value outside it."
            )
        return self.interpreter.silenced(jaxpr, self.frame.handler.policy.in_replay)


class ChannelCall:
    """Rewrites bodies so that the channels follow their own operands and results.

    Attributes:
        operands: The arrays of the channels.
    """

    def __init__(self, visit: Visit) -> None:
        self._walk, self._frame, self._survey = visit.interpreter.walk, visit.frame, visit.survey
        self._inputs = self._frame.inputs(self._survey)
        self.operands = jax.tree.leaves(self._inputs)

    def inputs(self, operands: Sequence[Any]) -> Inputs:
        """The channels, with other arrays in the place of `operands`."""
        return jax.tree.unflatten(jax.tree.structure(self._inputs), operands)

    def body(self, jaxpr: Jaxpr) -> RewrittenBody:
        static = (self._walk, self._frame.context, extents_of(self._survey))
        return rewrite(_with_channels, jaxpr, static, in_avals(jaxpr), self._inputs)

    def finish(self, body: RewrittenBody, outs: Sequence[Any]) -> list[Any]:
        """Hands the channels back to the frame, and returns the body's own results."""
        results, outputs = body.unflatten(outs)
        self._frame.absorb(self._survey, outputs)
        return results


def _with_channels(
    jaxpr: Jaxpr, static: tuple[Walk, Context, Extents], args: list[Any], inputs: Inputs
) -> tuple[list[Any], Outputs]:
    walk, context, extents = static
    frame = Frame(context, inputs)
    return walk(frame, jaxpr, args), frame.outputs(extents)
