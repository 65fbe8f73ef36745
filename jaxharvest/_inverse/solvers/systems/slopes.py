"""Rewrites a region's operations so that autodiff gives their true slopes.

A numerical solver takes its log-determinant from the Jacobian, which a `stop_gradient` or a user's
custom derivative would falsify.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive

from .... import _jax
from ...._interpreter import Claim, Frame, Handler, Policy, transform
from ...._jax import Aval, Params
from ...._program import bind, has_custom_rule, inner_jaxprs
from ...graph.graph import Op
from ...lowering.effects import muted
from ...rules import searches


def needs_its_rule(primitive: Primitive, params: Params) -> bool:
    """Whether it is a call with a custom derivative, around a loop that autodiff would misread."""
    return has_custom_rule(primitive) and searches.iterates(params["call_jaxpr"])


def has_jax_rule(primitive: Primitive, params: Params) -> bool:
    """Whether JAX surely wrote its custom derivative, which is then true."""
    return has_custom_rule(primitive) and _jax.is_jax_rule(_jax.lazy_rule(params))


@dataclasses.dataclass(frozen=True)
class TrueSlopes(Handler):
    """Drops `stop_gradient` and the user's custom derivatives, but for those that are needed.

    Attributes:
        steering: A `stop_gradient` of up to so many numbers stays. Such as an adaptive step size,
            they steer a loop, and their slopes are mostly those of its rounding errors.
    """

    steering: int
    policy = Policy(enters_jax_functions=True)

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        is_rule = has_custom_rule(primitive) and not has_jax_rule(primitive, params)
        if is_rule or (primitive.name == "stop_gradient" and avals[0].size > self.steering):
            return Claim(None, primitive.name, may_hide=True)
        return None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        if not has_custom_rule(primitive):
            return args
        if needs_its_rule(primitive, params):
            return bind(primitive, params, args)
        return _jax.evaluate(transform(_jax.close(params["call_jaxpr"]), self), *args)


def rewritten(op: Op, slopes: TrueSlopes | None) -> Op:
    """The operation without the effects in its bodies, and with these true `slopes`."""
    if op.name == "sow" or not (op.origin.eqn and op.params and inner_jaxprs(op.origin.eqn)):
        return op
    with op.retracing():
        jaxpr = muted(_jax.trace(lambda *args: op.evaluate(args), [var.aval for var in op.ins]))
        jaxpr = transform(jaxpr, slopes) if slopes else jaxpr
    return dataclasses.replace(op, apply=lambda *args, **_: _jax.evaluate(jaxpr, *args))


def trusts_a_rule(eqn: Any) -> bool:
    return eqn.primitive.name == "while" or needs_its_rule(eqn.primitive, eqn.params)
