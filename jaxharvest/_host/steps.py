"""The equation that stands for one operation of Python or NumPy.

It gives the result that the host computed. Only if a plant has changed an operand does JAX compute.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .. import _jax
from .._jax import Jaxpr


def snapshot(value: Any) -> Any:
    """What JAX makes of a value now. Later writes to the value do not change it."""
    dtype = jax.typeof(value).dtype
    with np.errstate(over="ignore"):
        array = np.array(value, dtype)
    array.flags.writeable = False
    return _jax.as_constant(array, jax.typeof(value))


@dataclasses.dataclass
class Fate:
    """What Python did with a result later, when it was too late to add an equation for that.

    Attributes:
        used_up_in: The scopes in which Python went on to compute something that was not followed.
        has_escaped: Whether it was used after the `jit` or the loop that it was computed in.
    """

    used_up_in: Sequence[Any] = ()
    has_escaped: bool = False


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HostStep:
    """One result of an operation on the host.

    Attributes:
        name: The primitive that JAX would have used.
        exact: What the host computed, rounded to JAX's dtype.
        in_jax: The operation in JAX, on the leading operands. None if no plant can reach them.
        operands: What those operands were when the host computed.
    """

    name: str
    exact: Any
    in_jax: Jaxpr = None
    operands: Sequence[Any] = ()
    fate: Fate = dataclasses.field(default_factory=Fate)

    def __repr__(self) -> str:
        return self.name

    def computed_in_jax(self, *xs: Any) -> Any:
        aval = jax.typeof(self.exact)
        (out,) = _jax.evaluate(self.in_jax, *xs[: len(self.operands)])
        return _jax.convert(out, aval.dtype, aval.weak_type)


def _run(*xs: Any, step: HostStep) -> list[Any]:
    """The host's result, unless a plant has changed an operand."""
    exact = jax.lax.stage(step.exact)
    if step.in_jax is None:
        return [exact]
    pairs = list(zip(xs, step.operands, strict=False))
    if all(_is_known_to_be(x, old) for x, old in pairs):
        return [exact]
    is_same = jnp.stack([jnp.array_equal(x, old, equal_nan=True) for x, old in pairs]).all()
    out = step.computed_in_jax(*xs)
    # Where both versions give NaN or infinity, take JAX's: `first_nan` can trace that one back.
    is_inherited = (jnp.isnan(out) & jnp.isnan(exact)) | (jnp.isinf(out) & (out == exact))
    out = jax.lax.select(is_same & ~is_inherited, exact, out)
    return [_jax.convert(out, exact.dtype, jax.typeof(exact).weak_type)]


def _is_known_to_be(x: Any, old: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and np.asarray(x).tobytes() == old.tobytes()


def _jvp(xs: Sequence[Any], dots: Sequence[Any], step: HostStep) -> tuple[list[Any], list[Any]]:
    (out,) = host_p.bind(*xs, step=step)
    if step.in_jax is None or not jnp.issubdtype(out.dtype, jnp.inexact):
        return [out], [ad.Zero(jax.typeof(out).to_tangent_aval())]
    return [out], [
        jax.jvp(step.computed_in_jax, tuple(xs), tuple(map(ad.instantiate_zeros, dots)))[1]
    ]


def _batch(xs: Sequence[Any], dims: Sequence[Any], step: HostStep) -> tuple[list[Any], list[int]]:
    return jax.vmap(functools.partial(_run, step=step), tuple(dims))(*xs), [0]


host_p = Primitive("host")
_jax.define_by(host_p, _run)
host_p.def_abstract_eval(lambda *_, step: [jax.typeof(step.exact)])
ad.primitive_jvps[host_p] = _jvp
batching.primitive_batchers[host_p] = _batch
