"""Gives a user's value the exact type of the site or variable that it stands for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._interpreter import per_lane_message, reshard, spec_of
from .._jax import Aval
from .site import Misfit


def can_hold(dtype: Any, integers: Any) -> bool:
    limits, known = jnp.iinfo(dtype), np.asarray(integers)
    return not known.size or limits.min <= int(known.min()) <= int(known.max()) <= limits.max


def number_fits(x: Any, dtype: Any) -> bool:
    """Whether a dtype has room for a Python number. Anything else passes."""
    if type(x) is int and jnp.issubdtype(dtype, np.integer):
        return can_hold(dtype, x)
    is_real = type(x) in (int, float) and jnp.issubdtype(dtype, np.floating)
    return not is_real or not float(jnp.finfo(dtype).max) < abs(x) < float("inf")


def conform(x: Any, aval: Aval) -> Any:
    """Gives an array that broadcasts to a site's type exactly that type."""
    if jax.typeof(x) == aval and isinstance(x, jax.Array):
        return x
    if not _jax.varying(x) <= _jax.varying(aval):
        raise Misfit(per_lane_message("it", "a `shard_map`"))
    x = jnp.asarray(x) if x.shape == aval.shape else jnp.broadcast_to(x, aval.shape)
    if jax.typeof(x).weak_type != aval.weak_type:
        x = _jax.convert(x, aval.dtype, aval.weak_type)
    return _jax.vary(reshard(x, spec_of(aval)), _jax.varying(aval))


def strong(x: Any) -> Any:
    """A JAX array whose dtype does not give way to others."""
    weak = not isinstance(x, jax.Array) or jax.typeof(x).weak_type
    return _jax.convert(x, jax.typeof(x).dtype, False) if weak else x
