"""The digits of a 64-bit host value that its 32-bit twin lacks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .proxies import plain

_MATERIAL = 1e-2  # A relative error that is no longer mere rounding.
_NOISE = 1e-14  # A relative difference that is only the rounding of 64 bits.


def is_rounded(x: Any) -> bool:
    """Whether it is a float of Python or NumPy that JAX would hold with fewer bits."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.type in (np.float64, np.complex128) and not jax.enable_x64.value
    return isinstance(x, float | complex) and not jax.enable_x64.value


def needs_64_bits(x: Any) -> bool:
    """Whether rounding loses what a host value is likely to be for.

    That is its size, its distance from 1, the units of a number such as a time, or the differences
    between the neighbours in an array.
    """
    if not is_rounded(x):
        return False
    values = np.asarray(plain(x)).ravel()
    parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
    with np.errstate(all="ignore"):
        return any(_loses_much(part[np.isfinite(part)]) for part in parts)


def _loses_much(exact: Any) -> bool:
    rounded = exact.astype(np.float32)
    errors = rounded - exact
    if not errors.any():
        return False
    error, size, from_one = (abs(x).max() for x in (errors, exact, abs(exact) - 1))
    if error > _MATERIAL * size or _NOISE < from_one < error / _MATERIAL:
        return True
    loses_units = error >= 1 and size < 2**53
    if exact.size == 1:  # A round number, such as 1e12, prints as it was.
        return bool(loses_units and float(str(rounded[0])) != exact[0])
    gaps, slips = abs(np.diff(exact)), abs(np.diff(errors))
    gaps, slips = (x[gaps > _NOISE * size] for x in (gaps, slips))
    if loses_units and 2 * np.sum(slips > _MATERIAL * gaps) > gaps.size:  # Times come in bursts.
        return True
    return bool(slips.sum() > _MATERIAL * gaps.sum())


def keeps_digits(exact: Any) -> Any:
    """The opposite of `needs_64_bits`, for a float64 JAX array that may be traced."""
    exact = jnp.where(jnp.isfinite(exact), exact, 0).ravel()
    # XLA may drop a cast to fewer bits and back.
    errors = jax.lax.reduce_precision(exact, exponent_bits=8, mantissa_bits=23) - exact
    error, size, from_one = (abs(x).max(initial=0) for x in (errors, exact, abs(exact) - 1))
    loses = (error > _MATERIAL * size) | ((from_one > _NOISE) & (from_one < error / _MATERIAL))
    loses_units = (error >= 1) & (size < 2.0**53)
    if exact.size == 1:
        return ~(loses | loses_units)
    gaps, slips = abs(jnp.diff(exact)), abs(jnp.diff(errors))
    gaps, slips = (jnp.where(gaps > _NOISE * size, x, 0) for x in (gaps, slips))
    loses |= loses_units & (2 * jnp.sum(slips > _MATERIAL * gaps) > jnp.sum(gaps > 0))
    return ~(loses | (slips.sum() > _MATERIAL * gaps.sum()))


def hiding_digits(x: Any) -> bytes:
    """The float32 values, as bytes, that stand for other numbers in a value that needs 64 bits."""
    if not needs_64_bits(x):
        return b""
    exact = np.ravel(plain(x))
    exact = np.concatenate([exact.real, exact.imag])
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    return bytes(np.unique(rounded[rounded != exact]).tobytes())
