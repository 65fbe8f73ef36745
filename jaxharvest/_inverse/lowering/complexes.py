"""Rewrites linear operations on complex numbers as operations on their real and imaginary parts.

The planner then knows the two parts of each element apart, and its affine regions apply.

A Fourier transform becomes Hartley transforms, `H x = Re F x - Im F x`, which are real and their
own inverses up to a factor. `Re F x` is the even part of `H x`, and `-Im F x` is its odd part. So a
filter between two transforms ties each frequency only to its negative, however long the signal is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from ..._program import bind
from ..facts.precision import epsilon
from ..graph.graph import Var, is_complex, live_operands, memoised
from ..graph.primitives import ADDITIVE, BILINEAR, COPIES

# The real and the imaginary part. None stands for zeros.
Pair = tuple[Any, Any]

# It only names the operation for the graph, which evaluates it by `hartley`.
hartley_p = Primitive("hartley")
hartley_p.def_abstract_eval(lambda x, fft_lengths: x)

_MOVING = COPIES - {"sow", "name", "stop_gradient", "optimization_barrier"}
_ON_EACH_PART = {*_MOVING, *ADDITIVE, "reduce_sum", "cumsum", "reduce_window_sum"}
_OTHERS = ("real", "imag", "conj", "convert_element_type", "div", "fft")


def hartley(x: Any, fft_lengths: Sequence[int]) -> Any:
    z = lax.fft(x, lax.FftType.FFT, fft_lengths)
    return z.real - z.imag


def in_parts(eqn: Any, ins: list[Var]) -> tuple[Callable[..., list[Any]], list[Var]] | None:
    """An equation in real arithmetic, as a function and its operands, if it has such a form."""
    name, outs = eqn.primitive.name, [v.aval for v in eqn.outvars]
    if name not in (*_ON_EACH_PART, *BILINEAR, *_OTHERS) or eqn.params.get("update_jaxpr"):
        return None
    if not any(map(is_complex, (*ins, *outs))):
        return _real_filter(name, ins)
    if name == "div" and not ins[0].live:
        return None
    fill = eqn.params.get("fill_value")  # It must serve for both parts.
    if outs[0].dtype == bool or not (fill is None or fill == 0 or np.isnan(fill)):
        return None
    sources = list(map(_sources, ins))
    operands = [var for own in sources for var in own]
    if name in ("real", "imag") and operands == ins:
        return None

    def rewritten(*args: Any) -> list[Any]:
        values = dict(zip(operands, args, strict=True))
        pairs = [
            _pair([values[var] for var in own], var) for own, var in zip(sources, ins, strict=True)
        ]
        made = zip(_apply(eqn, ins, pairs), outs, strict=True)
        return [
            lax.complex(*_filled(own, out)) if is_complex(out) else own[0].astype(out.dtype)
            for own, out in made
        ]

    return rewritten, operands


def _sources(var: Var) -> list[Var]:
    """The parts that a complex variable was made from, or else itself."""
    op = var.producer
    casts = op and op.name == "convert_element_type" and not is_complex(op.ins[0])
    return op.ins if op and is_complex(var) and (casts or op.name == "complex") else [var]


def _pair(values: list[Any], var: Var) -> Pair:
    if not is_complex(var):
        return values[0], None
    first, dtype = values[0], jnp.finfo(var.dtype).dtype
    if is_complex(first):
        return first.real, first.imag
    real, *imag = (jnp.broadcast_to(jnp.asarray(part, dtype), var.shape) for part in values)
    return real, imag[0] if imag else None


def _filled(pair: Pair, like: Any) -> list[Any]:
    dtype = jnp.finfo(like.dtype).dtype
    real = jnp.asarray(pair[0], dtype)
    return [real, jnp.zeros_like(real) if pair[1] is None else jnp.asarray(pair[1], dtype)]


def _apply(eqn: Any, ins: list[Var], pairs: list[Pair]) -> list[Pair]:
    name, params, (a, b) = eqn.primitive.name, dict(eqn.params), pairs[0]
    if params.get("preferred_element_type") is not None:
        params["preferred_element_type"] = jnp.finfo(params["preferred_element_type"]).dtype
    if params.get("fill_value") is not None:
        params["fill_value"] = np.real(params["fill_value"]).item()

    def real(*args: Any) -> Sequence[Any]:
        return bind(eqn.primitive, params, args)

    match name:
        case "real" | "convert_element_type":
            return [(a, b)]
        case "imag":
            return [(_filled((a, b), ins[0])[1], None)]
        case "conj":
            return [(a, None if b is None else -b)]
        case "fft":
            return [_fourier(a, b, params["fft_type"], params["fft_lengths"])]
        case "div":
            (c, d), over = pairs[1], jnp.divide
            if d is not None:
                inverse = 1 / lax.complex(c, d)
                (c, d), over = (inverse.real, inverse.imag), jnp.multiply
            return [_product(over, (a, b), (c, d))]
        case "mul":
            factors = map(_without_noise, pairs, ins, ins[::-1])
            return [_product(jnp.multiply, *factors)]
        case "dot_general" if ins[0].live != ins[1].live and all(
            own[1] is not None for own in pairs
        ):
            return [_as_one_matrix(pairs, int(ins[1].live), params, eqn.primitive)]
        case "dot_general" | "conv_general_dilated":
            return [_product(lambda *args: real(*args)[0], *pairs)]
    both = [
        _filled(own, var) if is_complex(var) else [own[0]] * 2
        for own, var in zip(pairs, ins, strict=True)
    ]
    return list(zip(*(real(*args) for args in zip(*both, strict=True)), strict=True))


def _product(times: Callable[..., Any], left: Pair, right: Pair) -> Pair:
    (a, b), (c, d) = left, right
    imag = [times(p, q) for p, q in ((a, d), (b, c)) if p is not None and q is not None]
    real = times(a, c) - times(b, d) if len(imag) == 2 else times(a, c)
    return real, functools.reduce(jnp.add, imag) if imag else None


def _as_one_matrix(pairs: list[Pair], i: int, params: Any, primitive: Primitive) -> Pair:
    """A product of operand `i` with one real matrix of twice the size, which has no size limit."""
    (a, b), (summed, batch) = pairs[1 - i], params["dimension_numbers"]
    matrix = jnp.stack([jnp.stack([a, b], -1), jnp.stack([-b, a], -1)], -2)
    operands = [matrix, jnp.stack(pairs[i], -1)][:: 2 * i - 1]
    summed = tuple((*axes, own[0].ndim) for axes, own in zip(summed, pairs, strict=True))
    changes = dict(dimension_numbers=(summed, batch), out_sharding=None)
    (out,) = bind(primitive, params | changes, operands)
    real, imag = jnp.unstack(out, axis=matrix.ndim - len(summed[0]) - 1 if i else -1)
    return real, imag


def _fourier(a: Any, b: Any, kind: Any, lengths: Sequence[int]) -> Pair:
    axes, count = tuple(range(-len(lengths), 0)), math.prod(lengths)
    half = lengths[-1] // 2 + 1
    # The frequencies that are their own negatives have no odd part.
    grid = np.meshgrid(*(2 * np.arange(n) % n != 0 for n in lengths), indexing="ij", sparse=True)
    is_paired = functools.reduce(np.logical_or, grid)

    def mirrored(x: Any) -> Any:
        return jnp.roll(jnp.flip(x, axes), (1,) * len(axes), axes)

    def parts(x: Any) -> Pair:
        """The even and the odd part."""
        return (x + mirrored(x)) / 2, jnp.where(is_paired, (x - mirrored(x)) / 2, 0)

    def transform(x: Any) -> Any:
        return hartley_p.bind(x, fft_lengths=tuple(lengths))

    if kind in (lax.FftType.FFT, lax.FftType.RFFT):
        even, odd = parts(transform(a))
        if kind == lax.FftType.RFFT:
            return even[..., :half], -odd[..., :half]
        other = None if b is None else parts(transform(b))
        return (even, -odd) if other is None else (even + other[1], other[0] - odd)
    a, b = _filled((a, b), a)
    if kind == lax.FftType.IRFFT:  # The frequencies that are left out count with their negatives.
        weights = (1 + (2 * np.arange(half) % lengths[-1] != 0)).astype(a.dtype)
        a, b = (
            lax.pad(
                x * jnp.broadcast_to(weights[: x.shape[-1]], x.shape),
                a.dtype.type(0),
                [(0, 0, 0)] * (x.ndim - 1) + [(0, lengths[-1] - half, 0)],
            )
            for x in (a, b)
        )
    (even, odd), other = parts(a), parts(b)
    return transform(even - other[1]) / count, transform(other[0] + odd) / count


def _real_filter(name: str, ins: list[Var]) -> tuple[Callable[..., list[Any]], list[Var]] | None:
    """One part of a spectrum times real gains, or over them, without the noise among those."""
    if name not in ("mul", "div"):
        return None
    signal, var = ins if name == "div" or ins[0].live else ins[::-1]
    last = var.producer and var.producer.name == "sub" and var.producer.ins[1].producer
    is_done = last and last.name == "stop_gradient"
    if is_done or not _filtered_axes(var, signal):
        return None

    def scaled(x: Any, gains: Any) -> list[Any]:
        gains = gains if name == "mul" else 1 / gains
        return [lax.mul(x, _without_noise((gains, None), var, signal)[0])]

    return scaled, [signal, var]


def _without_noise(pair: Pair, var: Var, signal: Var) -> Pair:
    """A filter's gains, with zero for those that the rounding of a transform would drown.

    So a filter is singular just where its matrix would be.
    """
    if not (rank := _filtered_axes(var, signal)):
        return pair
    squares: Any = lax.stop_gradient(sum(x**2 for x in pair if x is not None))
    mean = squares.mean(range(squares.ndim)[-rank:], keepdims=True)
    is_noise = squares < (4 * epsilon(var.dtype)) ** 2 * mean
    a, b = (x if x is None else x - lax.stop_gradient(jnp.where(is_noise, x, 0)) for x in pair)
    return a, b


def _filtered_axes(gains: Var, signal: Var) -> int:
    """On how many axes their product is a filter."""
    is_product = signal.live and not gains.live and gains.size > 1
    return memoised(signal, _transformed_axes, live_operands) if is_product else 0


def _transformed_axes(var: Var) -> int:
    """On how many axes it is a spectrum. The transform of a spectrum is none."""
    before = max((own.facts[_transformed_axes] for own in live_operands(var)), default=0)
    if (op := var.producer) and op.name == "hartley":
        return 0 if before else len(op.params["fft_lengths"])
    return before
