"""The equation that stands for one operation of Python or NumPy.

It gives the result that the host computed. Only if a plant has changed an operand does JAX compute.
It then does so in 64 bits, if the host did.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .. import _jax
from .._jax import Aval, Jaxpr
from .digits import needs_64_bits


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


class Wide(NamedTuple):
    """An operation with the host's own dtypes.

    Attributes:
        operands: The host's value of each operand that its twin rounds, and None for the others.
        result: The same for the result.
    """

    jaxpr: Jaxpr
    operands: Sequence[Any]
    result: Any

    @property
    def has_bits(self) -> bool:
        return self.result is not None and self.result.dtype in (np.float64, np.complex128)


def _bits(x: Any) -> Any:
    """A float64 or complex128 array as integers on a last axis, which any jaxpr can hold."""
    dtype = np.complex128 if np.iscomplexobj(x) else np.float64
    return np.array(x, dtype, order="C")[..., None].view(np.uint32)


def _bits_aval(shape: Sequence[int], dtype: Any) -> Aval:
    return jax.core.ShapedArray((*shape, 4 if dtype.kind == "c" else 2), np.uint32)


def _to_bits(x: Any) -> Any:
    if x.dtype.kind == "c":
        return jnp.concatenate([_to_bits(x.real), _to_bits(x.imag)], -1)
    return lax.bitcast_convert_type(lax.stop_gradient(x), np.uint32)


def _from_bits(bits: Any, dtype: Any) -> Any:
    if bits.shape[-1] == 4:
        return lax.complex(*(_from_bits(part, np.float64) for part in jnp.split(bits, 2, -1)))
    return lax.bitcast_convert_type(bits, dtype)


def as_bits(x: Any) -> Any:
    """The `_bits` of a host value, or None if it is no float of 64 bits."""
    is_wide = x is not None and np.result_type(x) in (np.float64, np.complex128)
    return _bits(x) if is_wide else None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HostStep:
    """One result of an operation on the host.

    Attributes:
        name: The primitive that JAX would have used.
        exact: What the host computed, rounded to JAX's dtype.
        whole: A copy of it, if that rounds it and a plant may reach it.
        in_jax: The operation in JAX, on the leading operands. None if no plant can reach them.
        operands: What those operands were when the host computed.
        wide: The operation in 64 bits, if the host had those and JAX does not.
        gives_bits: Whether the equation has a second result, the `_bits` of the first.
        takes_bits: The operands for which it takes those, after all others.
    """

    name: str
    exact: Any
    whole: Any = None
    in_jax: Jaxpr = None
    operands: Sequence[Any] = ()
    fate: Fate = dataclasses.field(default_factory=Fate)
    wide: Wide | None = None
    gives_bits: bool = False
    takes_bits: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return self.name

    @property
    def avals(self) -> list[Aval]:
        bits = _bits_aval(self.exact.shape, self.exact.dtype)
        return [jax.typeof(self.exact), *[bits] * self.gives_bits]

    def bits_among(self, xs: Sequence[Any]) -> dict[int, Any]:
        return dict(zip(self.takes_bits, xs[len(xs) - len(self.takes_bits) :], strict=True))

    def computed_in_32_bits(self, *xs: Any) -> list[Any]:
        return [self._as_twin(*_jax.evaluate(self.in_jax, *xs[: len(self.operands)]))]

    def computed_in_jax(self, *xs: Any) -> list[Any]:
        if self.wide is None:
            return self.computed_in_32_bits(*xs)
        bits, operands = self.bits_among(xs), []
        with jax.enable_x64(True):
            for i, aval in enumerate(self.wide.jaxpr.in_avals):
                whole = self.wide.operands[i]
                whole = _from_bits(bits[i], np.float64) if i in bits else whole
                operands.append(_with_digits(xs[i], whole, aval))
            (out,) = _jax.evaluate(self.wide.jaxpr, *operands)
            if not self.gives_bits:
                return [self._as_twin(out)]
            return [self._as_twin(out), _to_bits(_jax.convert(out, self.wide.result.dtype, False))]

    def _as_twin(self, x: Any) -> Any:
        aval = jax.typeof(self.exact)
        return _jax.convert(x, aval.dtype, aval.weak_type)


def _with_digits(twin: Any, whole: Any, aval: Aval) -> Any:
    """A twin in the host's dtype. Elements that no plant has changed get their digits back."""
    x = _jax.convert(twin, aval.dtype, False)
    if whole is not None:
        whole = jnp.asarray(whole)
        is_unchanged = whole.astype(twin.dtype) == twin
        # The twin may have overflowed, and the derivative has to be that of `x`.
        zero = jnp.where(jnp.isfinite(x), x - lax.stop_gradient(x), 0)
        x = jnp.where(is_unchanged, jnp.where(whole == x, x, whole + zero), x)
    return _jax.convert(x, aval.dtype, aval.weak_type)


def _run(*xs: Any, step: HostStep) -> list[Any]:
    """The host's result, unless a plant has changed an operand."""
    exact = lax.stage(step.exact)
    if step.in_jax is None:
        return [exact]
    pairs, exact_bits = list(zip(xs, step.operands, strict=False)), []
    if wide := step.wide:
        pairs += [(x, _bits(wide.operands[i])) for i, x in step.bits_among(xs).items()]
        exact_bits = [jnp.asarray(_bits(wide.result))] if step.gives_bits else []
    if all(_is_known_to_be(x, old) for x, old in pairs):
        return [exact, *exact_bits]
    is_same = jnp.stack([jnp.array_equal(x, old, equal_nan=True) for x, old in pairs]).all()
    out, *bits = step.computed_in_jax(*xs)
    # Where both versions give NaN or infinity, take JAX's: `first_nan` can trace that one back.
    is_inherited = (jnp.isnan(out) & jnp.isnan(exact)) | (jnp.isinf(out) & (out == exact))
    out = lax.select(is_same & ~is_inherited, exact, out)
    bits = [lax.select(is_same, old, new) for old, new in zip(exact_bits, bits, strict=True)]
    return [_jax.convert(out, exact.dtype, jax.typeof(exact).weak_type), *bits]


def _is_known_to_be(x: Any, old: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and np.asarray(x).tobytes() == old.tobytes()


def _jvp(xs: Sequence[Any], dots: Sequence[Any], step: HostStep) -> tuple[list[Any], list[Any]]:
    outs = host_p.bind(*xs, step=step)
    zeros = [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    if step.in_jax is None or not jnp.issubdtype(outs[0].dtype, jnp.inexact):
        return outs, zeros
    # The derivative of one operation needs no more digits than its operands do.
    if step.wide is not None and any(map(needs_64_bits, step.wide.operands)):
        moving = tuple(i for i, dot in enumerate(dots) if type(dot) is not ad.Zero)
        (dot,) = _tangent_p.bind(*xs, *(dots[i] for i in moving), step=step, moving=moving)
    else:
        dots = tuple(map(ad.instantiate_zeros, dots))
        _, (dot,) = jax.jvp(step.computed_in_32_bits, tuple(xs), dots)
    return outs, [dot, *zeros[1:]]


def _batch(xs: Sequence[Any], dims: Sequence[Any], step: HostStep) -> tuple[list[Any], list[int]]:
    outs = jax.vmap(functools.partial(_run, step=step), tuple(dims))(*xs)
    return outs, [0] * len(outs)


host_p = Primitive("host")
_jax.define_by(host_p, _run)
host_p.def_abstract_eval(lambda *_, step: step.avals)
ad.primitive_jvps[host_p] = _jvp
batching.primitive_batchers[host_p] = _batch


# wide: (*operands, *bits of some) -> (result, its bits if it has 64)
#
# The same for the arrays of `shadows.py`, of which the host has computed nothing.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WideStep:
    """An operation in the host's dtypes. It also gets the bits of the operands in `takes_bits`."""

    jaxpr: Jaxpr
    takes_bits: tuple[int, ...]

    def __repr__(self) -> str:
        return str(self.jaxpr.eqns[-1].primitive) if self.jaxpr.eqns else "copy"

    @property
    def avals(self) -> list[Aval]:
        (aval,) = self.jaxpr.out_avals
        with jax.enable_x64(False):
            twin = aval.update(dtype=jax.dtypes.canonicalize_dtype(aval.dtype))
        return [twin] if twin.dtype == aval.dtype else [twin, _bits_aval(aval.shape, aval.dtype)]

    def computed_in_jax(self, *xs: Any) -> list[Any]:
        avals, (twin, *has_bits) = self.jaxpr.in_avals, self.avals
        bits, operands = dict(zip(self.takes_bits, xs[len(avals) :], strict=True)), []
        with jax.enable_x64(True):
            for i, aval in enumerate(avals):
                whole = _from_bits(bits[i], aval.dtype) if i in bits else None
                operands.append(_with_digits(xs[i], whole, aval))
            (out,) = _jax.evaluate(self.jaxpr, *operands)
            out = jnp.asarray(out)
            own = [_to_bits(out) for _ in has_bits]
            return [_jax.convert(out, twin.dtype, twin.weak_type), *own]


def _wide_jvp(xs: Sequence[Any], dots: Sequence[Any], step: WideStep) -> tuple[Any, list[Any]]:
    outs = wide_p.bind(*xs, step=step)
    zeros = [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    moving = tuple(
        i for i, dot in enumerate(dots) if type(dot) is not ad.Zero and dot.dtype != jax.float0
    )
    if not moving or not jnp.issubdtype(outs[0].dtype, jnp.inexact):
        return outs, zeros
    (dot,) = _tangent_p.bind(*xs, *(dots[i] for i in moving), step=step, moving=moving)
    return outs, [dot, *zeros[1:]]


def _wide_batch(xs: Sequence[Any], dims: Sequence[Any], step: WideStep) -> tuple[Any, list[int]]:
    """It stays one equation, or a derivative around the `vmap` would lose the 64-bit types."""
    size = next(x.shape[dim] for x, dim in zip(xs, dims, strict=True) if dim is not None)
    xs = [batching.bdim_at_front(x, dim, size) for x, dim in zip(xs, dims, strict=True)]
    with jax.enable_x64(True):
        own = zip(xs, step.jaxpr.in_avals, strict=False)
        avals = [jax.typeof(x).update(dtype=a.dtype, weak_type=a.weak_type) for x, a in own]
        jaxpr = _jax.trace(jax.vmap(functools.partial(_jax.evaluate, step.jaxpr)), avals)
    outs = wide_p.bind(*xs, step=WideStep(jaxpr, step.takes_bits))
    return outs, [0] * len(outs)


wide_p = Primitive("wide")
_jax.define_by(wide_p, lambda *xs, step: step.computed_in_jax(*xs))
wide_p.def_abstract_eval(lambda *_, step: step.avals)
ad.primitive_jvps[wide_p] = _wide_jvp
batching.primitive_batchers[wide_p] = _wide_batch


# host_tangent: (*operands, *tangents of those that are `moving`) -> the result's tangent
#
# It is one equation so that we transpose it. JAX would do that with 64-bit types switched off.


def _of_moving(xs: Sequence[Any], step: HostStep, moving: Sequence[int]) -> tuple[Any, Any]:
    def f(*own: Any) -> list[Any]:
        given = dict(zip(moving, own, strict=True))
        return step.computed_in_jax(*(given.get(i, x) for i, x in enumerate(xs)))[:1]

    return f, tuple(xs[i] for i in moving)


def _tangent(*args: Any, step: HostStep, moving: Sequence[int]) -> list[Any]:
    xs, dots = args[: -len(moving)], args[-len(moving) :]
    return jax.jvp(*_of_moving(xs, step, moving), dots)[1]


def _cotangents(cts: Any, *args: Any, step: HostStep, moving: Sequence[int]) -> list[Any]:
    xs, dots = args[: -len(moving)], args[-len(moving) :]
    f, own = _of_moving(xs, step, moving)
    with jax.enable_x64(True):
        outs = jax.vjp(f, *own)[1](list(map(ad.instantiate_zeros, cts)))
    pairs = zip(outs, dots, strict=True)
    return [None] * len(xs) + [ct if ad.is_undefined_primal(dot) else None for ct, dot in pairs]


def _tangent_jvp(args: Sequence[Any], dots: Sequence[Any], **params: Any) -> Any:
    f = functools.partial(_tangent, **params)
    return jax.jvp(f, tuple(args), tuple(map(ad.instantiate_zeros, dots)))


def _tangent_batch(args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    return jax.vmap(functools.partial(_tangent, **params), tuple(dims))(*args), [0]


_tangent_p = Primitive("host_tangent")
_jax.define_by(_tangent_p, _tangent)
_tangent_p.def_abstract_eval(lambda *_, step, moving: step.avals[:1])
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _cotangents
batching.primitive_batchers[_tangent_p] = _tangent_batch
