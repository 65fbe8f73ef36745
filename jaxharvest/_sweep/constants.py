"""Notices a write to a NumPy array that a `jit` inside the metric closes over.

Each program that JAX compiles from that `jit` keeps the values that the array had then, and nothing
tells which those were. So after a write, a sweep compares its unpatched run with the metric's call.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.extend.core import Jaxpr as OpenJaxpr

from .. import _jax
from .._base import UnsupportedError, caller
from .._jax import Jaxpr

# For each body that holds NumPy arrays, their checksums when a sweep last agreed with its metric.
_agreed: weakref.WeakKeyDictionary[Jaxpr, list[int]] = weakref.WeakKeyDictionary()


def checksums(jaxpr: Jaxpr) -> dict[Jaxpr, list[int]]:
    """Those of the NumPy arrays that each body closes over, as the arrays are now."""
    found, seen, pending = {}, set(), [jaxpr]
    while pending:
        for eqn in _jax.parts(pending.pop())[0].eqns:
            for value in eqn.params.values() if eqn.params else ():
                for body in value if type(value) is tuple else (value,):
                    if isinstance(body, ClosedJaxpr | OpenJaxpr) and body not in seen:
                        seen.add(body)
                        pending.append(body)
    for body in seen:
        arrays = [_jax.origin_of(x) for x in _jax.parts(body)[1] if isinstance(x, np.ndarray)]
        if arrays:
            found[body] = [zlib.crc32(array.tobytes()) for array in arrays]
    return found


def check_agreement(
    now: dict[Jaxpr, list[int]], called: Callable[[], Any], unpatched: Callable[[], Any]
) -> None:
    if all(_agreed.setdefault(body, sums) == sums for body, sums in list(now.items())):
        return
    if not _jax.is_untransformed():  # All of it is compiled together, the metric too.
        return
    if not all(map(_is_close, jax.tree.leaves(called()), jax.tree.leaves(unpatched()))):
        raise UnsupportedError(
            "A `jit` function in the metric of `sweep` closes over a NumPy array that has been "
            "written to, and JAX keeps the old values in what it has compiled. So the sweep would "
            "not see what a call of the metric does. Pass the array to that function as an "
            f"argument, or call `jax.clear_caches()` after the write. (Called at {caller()}.)"
        )
    _agreed.update(now)


def _is_close(a: Any, b: Any) -> bool:
    if not jnp.issubdtype(b.dtype, jnp.inexact):
        return bool(jnp.array_equal(a, b))
    tolerance = 16 * jnp.finfo(b.dtype).eps * jnp.abs(b).max(initial=0, where=jnp.isfinite(b))
    return bool(jnp.allclose(a, b, 1e-5, tolerance, equal_nan=True))
