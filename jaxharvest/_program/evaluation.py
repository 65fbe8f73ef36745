"""Evaluates a jaxpr an equation at a time, for passes that treat some equations specially."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad

from .. import _jax
from .._jax import Aval, Jaxpr, Params


class Environment(dict[Any, Any]):
    """The value of each variable so far."""

    @classmethod
    def of(cls, jaxpr: Jaxpr, args: Sequence[Any]) -> "Environment":
        """That at the start of a jaxpr."""
        jaxpr, consts = _jax.parts(jaxpr)
        return cls(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if type(atom) is Literal else self[atom] for atom in atoms]

    def write(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        self.update(zip(variables, values, strict=True))

    def run(self, eqns: Sequence[Any]) -> None:
        for eqn in eqns:
            with source_of(eqn), eqn.ctx.manager:
                self.write(eqn.outvars, bind(eqn.primitive, eqn.params, self.read(eqn.invars)))


def bind(primitive: Primitive, params: Params, args: Sequence[Any]) -> Sequence[Any]:
    """Binds a primitive with the parameters of an equation, and always returns a sequence."""
    outs = primitive.bind(*args, **primitive.get_bind_params(params))
    return outs if primitive.multiple_results else [outs]


def source_of(eqn: Any) -> Any:
    """A context that gives what is bound in it the source line and scopes of an equation."""
    source, outer = eqn.source_info, source_info_util.current_name_stack()
    scopes = outer + source.name_stack if outer.stack else source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=scopes)


def zeros_of(aval: Aval) -> Any:
    """Zeros of any type. JAX's own `zeros_like_aval` makes keys that cannot be compiled."""
    if not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return ad.zeros_like_aval(aval)
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return _jax.vary(jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding), _jax.varying(aval))
