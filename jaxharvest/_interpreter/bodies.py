"""The bodies of an equation, for passes that read or edit a jaxpr without running it."""

from typing import Any, NamedTuple

import jax

from .. import _jax
from .._jax import Jaxpr, Params
from .rules.custom import FLAGS


class Body(NamedTuple):
    """A jaxpr that an equation runs.

    Attributes:
        param: The parameter that holds it. A high-level primitive has none: this is its expansion.
        operands: For each of its inputs, the index of the equation's operand that feeds it.
        kind: `"call"`, `"branch"`, `"step"` of a loop, or the `"test"` of a `while`.
        carry: The inputs that a loop carries. A step returns them first.
    """

    jaxpr: Jaxpr
    param: str
    operands: tuple[int, ...]
    kind: str = "call"
    carry: range = range(0)

    @property
    def repeats(self) -> bool:
        return self.kind in ("step", "test")


CALLS = {
    **dict.fromkeys(["jit", "remat2", "shard_map", "deferred_vmap"], "jaxpr"),
    **dict.fromkeys(["call", "closed_call", "eval_jaxpr"], "call_jaxpr"),
    **dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "remat_opt": "fwd_jaxpr",
}


def bodies_of(eqn: Any) -> list[Body]:
    """Those that the interpreter enters, in the order that they first run."""
    name, params, operands = eqn.primitive.name, eqn.params, tuple(range(len(eqn.invars)))
    if name in CALLS:
        jaxpr = params[CALLS[name]]
        skipped = has_rule(eqn) and _jax.is_jax_function(jaxpr, _jax.lazy_rule(params))
        return [] if skipped else [Body(jaxpr, CALLS[name], operands)]
    if eqn.primitive is _jax.hi_primitive_p:
        is_entered = _jax.hi_primitive_kind(params) not in (None, *FLAGS)
        is_flat = all(type(v.aval) is jax.core.ShapedArray for v in (*eqn.invars, *eqn.outvars))
        if is_entered and is_flat:
            return [Body(_jax.expansion(params["_prim"]), "", operands)]
    if name == "cond":
        return [Body(branch, "branches", operands[1:], "branch") for branch in params["branches"]]
    if name == "scan":
        consts, carry = _jax.scan_counts(params)
        return [Body(params["jaxpr"], "jaxpr", operands, "step", range(consts, consts + carry))]
    if name == "while":
        tests, consts = params["cond_nconsts"], params["body_nconsts"]
        tested, stepped = operands[:tests] + operands[tests + consts :], operands[tests:]
        return [
            Body(params["cond_jaxpr"], "cond_jaxpr", tested, "test", range(tests, len(tested))),
            Body(params["body_jaxpr"], "body_jaxpr", stepped, "step", range(consts, len(stepped))),
        ]
    return []


def has_rule(eqn: Any) -> bool:
    """Whether it calls a function with a custom derivative."""
    return eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")


def with_bodies(eqn: Any, jaxprs: list[Jaxpr]) -> Params:
    """The equation's parameters, with these in the place of its bodies."""
    if eqn.primitive.name == "cond":
        return dict(eqn.params, branches=tuple(jaxprs))
    return dict(eqn.params, **{b.param: j for b, j in zip(bodies_of(eqn), jaxprs, strict=True)})
