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
from .registry import higher_order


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
            args, outs = self.read(eqn.invars), None
            if higher_order(eqn.primitive) is None:
                outs = _jax.copy_into_trace(eqn, args, _source_here(eqn))
            if outs is None:
                with source_of(eqn), eqn.ctx.manager:
                    outs = bind(eqn.primitive, eqn.params, args)
            self.write(eqn.outvars, outs)


def bind(primitive: Primitive, params: Params, args: Sequence[Any]) -> Sequence[Any]:
    """Binds a primitive with the parameters of an equation, and always returns a sequence."""
    outs = primitive.bind(*args, **primitive.get_bind_params(params))
    return outs if primitive.multiple_results else [outs]


def source_of(eqn: Any) -> Any:
    """A context that gives what is bound in it the source line and scopes of an equation."""
    source = _source_here(eqn)
    return source_info_util.user_context(source.traceback, name_stack=source.name_stack)


def _source_here(eqn: Any) -> Any:
    source, outer = eqn.source_info, source_info_util.current_name_stack()
    return source.replace(name_stack=outer + source.name_stack) if outer.stack else source


def zeros_of(aval: Aval) -> Any:
    """Zeros of any type. JAX's own `zeros_like_aval` makes keys that cannot be compiled."""
    if not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return ad.zeros_like_aval(aval)
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return _jax.vary(jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding), _jax.varying(aval))
